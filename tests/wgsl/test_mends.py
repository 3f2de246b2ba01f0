"""Each mend gives the right answer, and wgpu still needs it. One that it does not need can go."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import taskgraph as tg
from taskgraph.backends.webgpu.adapters import shader_target
from taskgraph.wgsl import mends, read_interface
from tests.wgsl.mend_cases import CASES, run
from tests.wgsl.shaders import code_of

MENDS = {each.__name__: each for each_pass in (mends.FIRST_PASS, *mends.LATER_PASSES) for each in each_pass}
FEATURES = {"check_indices", "unfold_grid"}


@pytest.fixture(scope="module", params=[None, pytest.param("opengl", marks=pytest.mark.mesa)])
def scheduler(request):
    with tg.Scheduler(request.param) as gpu:
        yield gpu


def test_each_mend_has_a_case():
    assert CASES.keys() == MENDS.keys() - FEATURES


@pytest.mark.parametrize("name", CASES)
def test_the_mended_shader_is_right(scheduler, name):
    case = CASES[name]
    lacking = tg.Kernel(case.source)._interface.features - scheduler.devices[0].features
    assert run(scheduler, case) == ("refused" if lacking else case.expected)


@pytest.fixture(scope="module")
def unmended():
    """What each case gives without its mend. A process runs them until one of them ends it."""
    results = {}
    while left := [name for name in CASES if name not in results]:
        command = [sys.executable, "-m", "tests.wgsl.mend_cases", *left]
        child = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
        assert child.returncode <= 0, child.stderr
        results.update(zip(left, [*map(json.loads, child.stdout.splitlines()), "aborted"], strict=False))
    return results


@pytest.mark.mesa
@pytest.mark.parametrize("name", CASES)
def test_wgpu_still_needs_it(unmended, name):
    is_needed = unmended[name] != CASES[name].expected
    if mends.ONLY_FOR.get(MENDS[name]) == "old Mesa":
        with tg.Scheduler(CASES[name].adapter) as gpu:
            assert is_needed == ("old Mesa" in shader_target(gpu.wgpu_device()))
    else:
        assert is_needed


ORDINARY = """
    struct Sizes { n: u32, scale: f32 }
    override WIDTH = 64u;
    @group(0) @binding(0) var<storage, read_write> data: array<f32>;
    @group(0) @binding(1) var<uniform> sizes: Sizes;
    fn step(x: ptr<function, f32>) { *x = abs(*x) * sizes.scale; } // hides a built-in function
    @compute @workgroup_size(WIDTH) fn main(@builtin(global_invocation_id) id: vec3u) {
        var sum: f32;
        for (var i = id.x % 4; i < sizes.n / 2; i += WIDTH * 2) { sum += data[i]; step(&sum); }
        data[id.x] = f32(u32(sum)) % 3;
    }"""


def test_a_shader_that_needs_no_mend_reaches_wgpu_unchanged():
    assert code_of(read_interface(ORDINARY)) == ORDINARY
