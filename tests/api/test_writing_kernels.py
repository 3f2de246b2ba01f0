"""Includes, macros and bindings without numbers, and errors that point at what the user wrote."""

import logging
import pickle
import shutil

import numpy as np
import pytest
import wgpu

import taskgraph as tg
from tests.api.support import evaluate, kernel, out, ramp, read
from tests.kernels import add_one

MAIN = """#import maths
var<storage, read_write> out: array<T>;
@compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {
#ifdef TWICE
    out[id.x] = 2 * wrapped(T(id.x) - 2);
#else
    out[id.x] = wrapped(T(id.x) - 2);
#endif
}"""


@pytest.fixture
def build(tmp_path):
    def build(maths="fn wrapped(x: T) -> T { return x % PERIOD; }", **options):
        (tmp_path / "lib").mkdir(exist_ok=True)
        (tmp_path / "lib" / "maths.wgsl").write_text(f'#include "period.wgsl"\n{maths}')
        (tmp_path / "lib" / "period.wgsl").write_text("#define PERIOD \\\n 3")
        (tmp_path / "main.wgsl").write_text(MAIN)
        options.setdefault("defines", {"T": "i32"})
        return tg.Kernel(tmp_path / "main.wgsl", include=[tmp_path / "lib"], **options)

    return build


@pytest.mark.parametrize(("type", "dtype", "twice"), [("i32", "i4", False), ("f32", "f4", True)])
def test_includes_and_macros(scheduler, build, type, dtype, twice):
    result = evaluate(scheduler, build(defines={"T": type, "TWICE": twice}), 6, dtype)
    assert result == [(1 + twice) * each for each in (-2, -1, 0, 1, 2, 0)]


def test_a_pickled_kernel_needs_no_files_and_still_names_them(scheduler, build, tmp_path):
    stored = pickle.dumps(build("fn wrapped(x: T) -> T { return array(5, PERIOD)[x + 2]; }", checked=True))
    shutil.rmtree(tmp_path)
    assert evaluate(scheduler, pickle.loads(stored), 2, "i4") == [5, 3]
    with pytest.raises(tg.NodeError, match=r"maths\.wgsl:2:49: index 2 .* 'array\(5, 3\)'"):
        evaluate(scheduler, pickle.loads(stored), 3, "i4")


@pytest.mark.parametrize(
    ("line", "column", "words"),
    [
        ("fn wrapped(x: T) -> T { return x % PERIOD + missing; }", 45, "missing"),
        ("fn wrapped(x: T) -> T { /* é */ return 1 + (x % PERIOD + 1u); }", 45, "Add"),
        ("fn wrapped(x: T) -> T { return x % PERIOD % 1u; }", 32, "Modulo"),
        (
            "fn wrapped(x: T) -> T { return half(x); }\nfn half(x: T) -> T {\n\t/* 半 */ return x / 2u;\n}",
            17,
            "Div",
        ),
        ("fn wrapped(x: T) -> T { return T(PERIOD + exp(f64(x))); }", 43, "'exp' for f64.*convert"),
        ("fn wrapped(x: T) -> T { return PERIOD x; }", 39, "expected ';'"),
    ],
)
def test_an_error_points_into_the_included_file(scheduler, build, line, column, words):
    with pytest.raises(tg.ShaderError, match=words) as caught:
        evaluate(scheduler, build(line), 1, "i4")
    number, written = next(each for each in enumerate(line.split("\n"), 2) if "half(x" not in each[1])
    assert f"maths.wgsl:{number}:{column}" in str(caught.value)
    assert f"\n    {written}\n" in str(caught.value)


@pytest.mark.parametrize("text", ["#import maths::noise", "const n = {size};", "alias T = ${type};"])
def test_another_dialect_is_told_what_is_supported(text):
    with pytest.raises(tg.ShaderError, match=r"#define"):
        tg.Kernel(f"{text}\n@compute @workgroup_size(1) fn main() {{}}")


def test_bindings_without_numbers_take_the_free_ones(scheduler):
    mixed = tg.Kernel("""
        var<storage> unused: array<f32>;
        var<storage> a: array<f32>;
        @binding(0) var<uniform> b: f32;
        @group(1) var<uniform> c: f32;
        @group(0) @binding(2) var<storage, read_write> out: array<f32>;
        var<uniform> d: f32;
        @compute @workgroup_size(1) fn main() { out[0] = a[1] + b + c + d; }""")
    assert evaluate(scheduler, mixed, 1, "f4", a=scheduler.upload(ramp(2)), b=20, c=300, d=4000) == [4321]
    slots = {name: (each.group, each.binding) for name, each in mixed.bindings.items()}
    assert slots == {"unused": (0, 4), "a": (0, 1), "b": (0, 0), "c": (1, 0), "out": (0, 2), "d": (0, 3)}


def test_a_histogram_through_workgroup_bins(gpu):
    histogram = tg.Kernel("""
        var<storage> values: array<u32>;
        var<storage, read_write> counts: array<atomic<u32>>;
        var<workgroup> bins: array<atomic<u32>, 100>;
        @compute @workgroup_size(32)
        fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) local: u32) {
            atomicAdd(&bins[values[id.x]], 1);
            workgroupBarrier();
            for (var bin = local; bin < 100; bin += 32) { atomicAdd(&counts[bin], atomicLoad(&bins[bin])); }
        }""")
    values, counts = np.random.default_rng(0).integers(0, 100, 600 * 32, "u4"), gpu.buffer(100, "u4")
    gpu.compute(histogram(values=gpu.upload(values), counts=counts), threads=values.size)
    assert read(gpu, counts).tolist() == np.bincount(values).tolist()


def test_names_of_wgsls_own_do_not_reach_the_mends(scheduler):
    hiding = tg.Kernel(
        """
        override select = 1; alias u32 = f32; var<workgroup> tg_0_index: array<i32, 2>;
        const_assert vec3u == 4;
        const vec3u = 4; fn workgroupBarrier() -> i32 { return vec3u; }
        var<storage, read_write> out: array<i32>;
        @compute @workgroup_size(1) fn min() { out[0] = (tg_0_index[1] - select) % workgroupBarrier(); }""",
        constants={"select": 7},
        checked=True,
    )
    assert evaluate(scheduler, hiding, 1, "i4") == [-3]


def test_a_device_with_only_the_minimum_and_maximum_of_wide_atomics():
    features = ["shader-int64", "shader-int64-atomic-min-max"]
    device = wgpu.gpu.request_adapter_sync().request_device_sync(required_features=features)
    variables = out("atomic<u64>"), "<storage, read_write> calls: atomic<u32>"
    highest = kernel("atomicMax(&out[0], u64(i) << 40); atomicAdd(&calls, 1);", *variables)
    with tg.Scheduler(device) as gpu:
        assert evaluate(gpu, highest, 1, "u8", calls=gpu.buffer((), "u4")) == [63 << 40]
        for statement in ("atomicAdd(&out[0], 1);", "_ = atomicMax(&out[0], 1);"):
            with pytest.raises(tg.ShaderError, match="needs the feature shader-int64-atomic-all-ops"):
                evaluate(gpu, kernel(statement, variables[0]), 1, "u8")


def test_a_nest_of_loops_is_right_or_warned_of(scheduler, caplog):
    body = "for (var a = 0u; a < n; a++) { for (var b = 0u; b < n; b++) { out[0] += 1; } }"
    with caplog.at_level(logging.WARNING, "taskgraph"):
        scheduler.compute(add_one(data=scheduler.buffer(1, "f4")), threads=1)
        tg.ops.cast(scheduler, scheduler.buffer(1, "f4"), "u1")  # its loop is the library's own
        assert not caplog.records
        for name in ("first", "second"):
            nest = kernel(f"{body} // {name}\n", out(), "<uniform> n: u32", size=1, name=name)
            passes = evaluate(scheduler, nest, n=300)
    warnings = [record.getMessage() for record in caplog.records]
    assert (passes, warnings) == ([90_000], []) or (len(warnings) == 1 and "65,535" in warnings[0])
