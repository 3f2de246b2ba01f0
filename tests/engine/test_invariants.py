"""The design's invariants, over random programs, on the simulator and on real wgpu."""

import contextlib
import dataclasses
import os

import numpy as np
import pytest

import taskgraph as tg
from taskgraph.units import RESERVE, MiB
from tests.engine.programs import (
    MIX,
    ROW,
    assert_matches,
    declare,
    new_host,
    random_limit,
    random_program,
    run_in_order,
)
from tests.engine.simulated import Checked, check_a_program_with_failures

SEEDS = range(int(os.environ.get("TASKGRAPH_SEEDS", "30")))


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("seed", SEEDS)
def test_results_equal_a_sequential_run(seed, devices):
    program, host = random_program(seed, devices=devices), new_host()
    simulation = Checked(seed, random_limit(seed), devices)
    with simulation.scope.scope() as scope:
        events, _ = declare(program, scope, host, simulation.now_and_then)
    assert_matches(program, events, host)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_with_views_that_have_gaps_or_are_unaligned(seed, monkeypatch):
    is_aligned, devices = seed % 2, 1 + seed % 3 // 2
    monkeypatch.setattr("tests.engine.programs.ROW", 64 if is_aligned else 63)
    program, host = random_program(seed, devices=devices, gaps=True), new_host()
    simulation = Checked(seed, random_limit(seed) if is_aligned else 2 * MiB, devices)
    for device in simulation.devices:
        device.limits.alignments["storage"] = 256
    with simulation.scope.scope() as scope:
        events, _ = declare(program, scope, host, simulation.now_and_then)
    assert_matches(program, events, host)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_failure_reaches_exactly_its_dependents(seed):
    check_a_program_with_failures(seed, devices=1 + seed % 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_with_kernels_that_wait_for_their_reports(seed, monkeypatch):
    monkeypatch.setattr("tests.engine.programs.mix", tg.Kernel(MIX, name="mix", checked=True))
    check_a_program_with_failures(seed, devices=1 + seed % 3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_that_fits_never_spills(seed):
    program, host = random_program(seed, steps=False), new_host()
    simulation = Checked(seed, max(program.peak_bytes() + RESERVE, MiB), spill=bool(seed % 2))
    with simulation.scope.scope() as scope:
        events, _ = declare(program, scope, host, simulation.now_and_then)
    assert_matches(program, events, host)
    assert simulation.stats().spilled_bytes == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_without_spilling_a_program_ends_right_or_with_a_memory_error(seed):
    program, host = random_program(seed), new_host()
    simulation = Checked(seed, MiB, spill=False)
    with simulation.scope.scope() as scope:
        events, _ = declare(program, scope, host, simulation.now_and_then)
        check_failures(program, events, tg.MemoryLimitError, from_the_first_that_overflows(program, MiB))
    assert simulation.stats().spilled_bytes == 0
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_card_that_is_smaller_than_promised_is_survived(seed):
    program, host = random_program(seed), new_host()
    simulation = Checked(seed, None if seed % 2 else 8 * MiB)
    simulation.devices[0].room = MiB + seed % 5 * 100_000
    with simulation.scope.scope() as scope:
        events, _ = declare(program, scope, host, simulation.now_and_then)
    assert_matches(program, events, host)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_card_too_small_for_some_nodes_fails_only_those(seed):
    program, host = random_program(seed), new_host()
    spill, room = bool(seed % 2), 600_000
    simulation = Checked(seed, spill=spill)
    simulation.devices[0].room = room
    excused = (too_large if spill else from_the_first_that_overflows)(program, room)
    with simulation.scope.scope() as scope:
        events, _ = declare(program, scope, host, simulation.now_and_then)
        failed = check_failures(program, events, tg.MemoryLimitError, excused)
    assert failed >= too_large(program, room + RESERVE)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_scopes_share_a_limit(seed):
    simulation = Checked(seed, random_limit(seed), 1 + seed % 2)
    with contextlib.ExitStack() as scopes:
        runs = []
        for index in range(4):
            program, host = random_program(seed * 4 + index, calls=20), new_host()
            scope = scopes.enter_context(simulation.scope.scope())
            runs.append((program, host, declare(program, scope, host, simulation.now_and_then)))
    for program, host, (events, _) in runs:
        assert_matches(program, events, host)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_plan_gives_the_declared_results(seed):
    devices = 1 + seed % 3 // 2
    simulation = Checked(seed, random_limit(seed), devices)
    check_plan(simulation.scope, seed, devices)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS[10::10])
@pytest.mark.parametrize("fault", ["cancel", "lose the device"])
def test_a_fault_at_every_step(seed, fault):
    program, other = random_program(seed, calls=10, devices=2), random_program(seed + 1, calls=5)
    lost, steps, more, ever_failed = seed // 10 % 2, 0, True, set()
    if fault == "lose the device":
        other.homes = [1 - lost] * len(other.homes)
    while more:
        simulation, host, other_host = Checked(seed, MiB, devices=2), new_host(), new_host()
        with simulation.scope.scope() as bystander:
            with contextlib.suppress(InterruptedError), simulation.scope.scope() as scope:
                events, _buffers = declare(program, scope, host)
                other_events, _others = declare(other, bystander, other_host)
                more, steps = simulation.steps(steps), steps + 1
                unfinished = {number for number, event in enumerate(events) if not event.done()}
                if fault == "cancel":
                    raise InterruptedError
                simulation.devices[lost].lose(RuntimeError("unplugged"))
                ever_failed |= check_failures(program, events, tg.DeviceLostError, unfinished)
            on_leaving = host.copy()
        assert_matches(other, other_events, other_host)
        if fault == "cancel":
            ever_failed |= check_failures(program, events, tg.Cancelled, unfinished)
        simulation.assert_at_rest()
        np.testing.assert_array_equal(host, on_leaving)
    assert ever_failed


@pytest.mark.parametrize("seed", SEEDS)
def test_a_lost_device_leaves_the_others_working(seed):
    simulation, lost = Checked(seed, random_limit(seed), devices=3), seed % 3
    with simulation.scope.scope() as scope:
        runs = []
        for device in range(3):
            program, host = random_program(seed * 3 + device, calls=15), new_host()
            program.homes = [device] * len(program.homes)
            runs.append((program, host, *declare(program, scope, host)))
        simulation.steps(simulation.chance.randrange(80))
        simulation.devices[lost].lose(RuntimeError("unplugged"))
        program, _, events, _ = runs.pop(lost)
        check_failures(program, events, tg.DeviceLostError, range(len(events)))
        with pytest.raises(tg.DeviceLostError, match="unplugged"):
            scope.copy_out(scope.buffer(4, np.uint32, device=lost)).result()
        program, host = random_program(seed, calls=15), new_host()
        program.homes = [None] * len(program.homes)
        runs.append((program, host, *declare(program, scope, host)))
        for program, host, events, _ in runs:
            assert_matches(program, events, host)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_on_real_wgpu(seed):
    devices, limit = 1 + seed % 3 // 2, random_limit(seed)
    with tg.Scheduler([None] * devices, memory_limit=limit, waves=bool(seed % 2)) as gpu:
        for failures in (False, True):
            program, host = random_program(seed, calls=100, devices=devices, failures=failures), new_host()
            with gpu.scope() as scope:
                events, _ = declare(program, scope, host)
                assert_matches(program, events, host)
        check_plan(gpu, seed, devices)
    assert all(limit is None or each.peak_device_bytes <= limit for each in gpu.stats().devices)
    assert gpu.stats().device_bytes == 0


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_a_program_that_fits_never_spills_on_real_wgpu(seed):
    program, host = random_program(seed, calls=100, steps=False), new_host()
    with tg.Scheduler(memory_limit=max(program.peak_bytes() + RESERVE, MiB)) as gpu:
        events, _ = declare(program, gpu, host)
    assert_matches(program, events, host)
    assert gpu.stats().spilled_bytes == 0


def check_failures(program, events, kind, excused):
    """Only the excused calls and their dependents may fail. Returns the calls that did."""
    expected, failed = run_in_order(program).results, set()
    for number, event in enumerate(events):
        try:
            result = event.result()
        except kind:
            failed.add(number)
        else:
            if number in expected:
                np.testing.assert_array_equal(result, expected[number])
    calls = [dataclasses.replace(call, fails=number in excused) for number, call in enumerate(program.calls)]
    assert failed <= run_in_order(dataclasses.replace(program, calls=calls)).failed
    return failed


def too_large(program, room):
    """The calls whose own buffers do not fit."""
    return {
        number
        for number, call in enumerate(program.calls)
        if call.verb != "free"
        and sum(program.rows[index] for index in {each[0] for each in call.buffers}) * ROW * 4 + RESERVE
        > room
    }


def from_the_first_that_overflows(program, room):
    """The calls from the one at which the live buffers first do not fit."""
    return {
        number
        for number in range(len(program.calls))
        if dataclasses.replace(program, calls=program.calls[: number + 1]).peak_bytes() + RESERVE > room
    }


def check_plan(gpu, seed, devices):
    program, host, graph = random_program(seed, devices=devices, steps=seed % 2), new_host(), tg.Graph()
    declare(program, graph, host)
    plan = graph.compile(
        memory_limit=random_limit(seed), devices=[tg.Profile()] * devices if seed % 4 else None
    )
    expected = run_in_order(program)
    for _ in range(2):
        host[:] = new_host()
        for name, result in gpu.run(plan).result().items():
            np.testing.assert_array_equal(result, expected.results[int(name)])
        np.testing.assert_array_equal(host, expected.host)
