"""Memory limits, spilling, and a device that runs out. A `Meter` counts the bytes for itself."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from tests.api.support import (
    PATIENCE,
    Blocker,
    KiB,
    Meter,
    MiB,
    bump,
    doubled,
    explode,
    next_line,
    noise,
    plain_device,
    ramp,
    read,
)

RESERVE = 256 * KiB
both_routes = pytest.mark.parametrize("waves", [False, True], ids=["commands", "waves"])


def metered(waves=False, budget=float("inf")):
    return Meter(plain_device(required_features=["mappable-primary-buffers"] if waves else []), budget)


def stream_chunks(gpu, data, chunks):
    for chunk in np.array_split(data, chunks):
        gpu.copy_out(doubled(gpu, gpu.upload(chunk)), chunk)
    gpu.wait_sync(PATIENCE)


def revisit(gpu, count, nbytes):
    """Keeps `count` buffers alive, and changes each twice."""
    buffers = [gpu.upload(ramp(nbytes // 4, n)) for n in range(count)]
    for x in 2 * buffers:
        bump(gpu, x)
    results = [gpu.copy_out(x) for x in buffers]
    for n, result in enumerate(results):
        assert np.array_equal(result.result(PATIENCE), ramp(nbytes // 4, n + 2))


@both_routes
@pytest.mark.parametrize("limit", [MiB, 3 * MiB + 1, 8 * MiB])
def test_the_limit_holds_at_every_moment(waves, limit):
    meter, data = metered(waves), ramp(limit)
    with tg.Scheduler(meter.device, memory_limit=limit, waves=waves) as gpu:
        stream_chunks(gpu, data, 13)
    assert np.array_equal(data, 2 * ramp(limit))
    stats = gpu.stats()
    assert meter.peak <= stats.peak_device_bytes <= limit
    assert (meter.held, stats.device_bytes, stats.spilled_bytes) == (0, 0, 0)


@pytest.mark.parametrize("limit", ["2MiB", "2 mib", "2048KiB", "2.097152MB", np.int64(2 * MiB)], ids=str)
def test_a_limit_in_any_spelling(limit):
    with tg.Scheduler(memory_limit=limit) as gpu:
        gpu.fill(gpu.buffer(2 * MiB - RESERVE, "u1"), 0)
        with pytest.raises(tg.MemoryLimitError, match="2 MiB"):
            gpu.fill(gpu.buffer(2 * MiB - RESERVE + 1, "u1"), 0)


@both_routes
@pytest.mark.parametrize("spill", [True, False])
def test_a_program_that_just_fits_never_spills(waves, spill):
    count = (MiB - RESERVE) // 8
    data = ramp(5 * count)
    with tg.Scheduler(memory_limit=MiB, spill=spill, waves=waves) as gpu:
        stream_chunks(gpu, data, 5)
    assert np.array_equal(data, 2 * ramp(5 * count))
    assert gpu.stats().spilled_bytes == 0


def test_with_no_limit_look_ahead_and_pool_are_bounded(scheduler):
    gate = scheduler.event()
    for _ in range(512):
        x = scheduler.buffer(8 * MiB, "u1")
        scheduler.fill(x, 0, after=gate)
    gate.set()
    scheduler.wait_sync()
    assert scheduler.stats().peak_device_bytes < 1024 * MiB


def test_a_node_that_can_never_fit_raises_at_the_call():
    with tg.Scheduler(memory_limit="1MiB") as gpu:
        x = gpu.upload(ramp(MiB // 8), name="half")
        with pytest.raises(tg.MemoryLimitError, match=r"(?s)'double'.*needs 1 MiB.*'half'"):
            doubled(gpu, x)
        assert_array_equal(read(gpu, x), ramp(MiB // 8))


def test_with_spilling_off_the_error_names_the_node_its_need_and_the_holders():
    with tg.Scheduler(memory_limit="1MiB", spill=False) as gpu:
        line = next_line()
        hog = gpu.upload(noise(0, 600 * KiB), name="hog")
        x = gpu.buffer(300 * KiB, "u1")
        with pytest.raises(
            tg.MemoryLimitError, match=f"'late'.*needs 300 KiB.*'hog'.*600 KiB.*{line}.*spill=True"
        ):
            gpu.fill(x, 1, name="late").result(PATIENCE)
        assert_array_equal(read(gpu, hog), noise(0, 600 * KiB))
        gpu.free(hog)
        gpu.fill(x, 2)
        assert set(read(gpu, x)) == {2}


@both_routes
def test_buffers_beyond_the_limit_spill_and_return(waves):
    meter = metered(waves)
    with tg.Scheduler(meter.device, memory_limit=MiB, waves=waves) as gpu:
        revisit(gpu, 8, 300 * KiB)
    stats = gpu.stats()
    assert meter.peak <= MiB and stats.spilled_bytes > 0
    assert stats.total_data_transferred == 2 * 8 * 300 * KiB


def test_an_unchanged_buffer_is_spilled_once():
    with tg.Scheduler(memory_limit=MiB) as gpu:
        buffers = [gpu.upload(noise(n, 500 * KiB + 1)) for n in range(3)]
        for _ in range(4):
            for n, x in enumerate(buffers):
                assert np.array_equal(read(gpu, x), noise(n, 500 * KiB + 1))
        assert sum(each.devices == () for each in gpu.memory()) == 2
    assert gpu.stats().spilled_bytes == 3 * (500 * KiB + 1)


def test_spilling_keeps_a_buffer_spoiled_and_a_partial_write_keeps_the_rest():
    with tg.Scheduler(memory_limit=MiB) as gpu:
        good, bad = gpu.upload(noise(0, 500 * KiB)), gpu.buffer(500 * KiB, "u1")
        with pytest.raises(tg.NodeError):
            gpu.copy_in(bad, explode).result()
        gpu.fill(good[1:], 0)
        assert np.flatnonzero(read(gpu, good)).tolist() == [0]
        with pytest.raises(tg.NodeError, match="boom"):
            read(gpu, bad)


def test_a_node_that_waits_for_an_event_reserves_nothing():
    with tg.Scheduler(memory_limit=MiB, spill=False) as gpu, gpu.scope() as waiting:
        gate = gpu.event()
        waiting.fill(waiting.buffer(700 * KiB, "u1"), 1, after=gate)
        with gpu.scope() as other:
            assert np.array_equal(read(other, other.upload(noise(0, 700 * KiB))), noise(0, 700 * KiB))
        gate.set()


def test_a_scope_that_holds_memory_and_waits_is_spilled_for_another():
    with tg.Scheduler(memory_limit=MiB) as gpu, gpu.scope() as waiting:
        blocker, x = Blocker(), waiting.upload(noise(0, 700 * KiB))
        result = waiting.copy_out(x, after=waiting.host(blocker, waiting.copy_out(x[:1])))
        assert blocker.entered.wait(PATIENCE)
        with gpu.scope() as other:
            assert np.array_equal(read(other, other.upload(noise(1, 700 * KiB))), noise(1, 700 * KiB))
        blocker.released.set()
    assert np.array_equal(result.result(), noise(0, 700 * KiB))


@pytest.mark.parametrize("spill", [True, False])
def test_a_map_whose_items_fit_only_one_at_a_time(spill):
    def largest(scope, number):
        return scope.copy_out(doubled(scope, scope.upload(ramp(80 * KiB, number))), np.max)

    with tg.Scheduler(memory_limit=MiB, spill=spill) as gpu:
        assert list(gpu.map(largest, range(12))) == [2 * (80 * KiB - 1 + n) for n in range(12)]
    assert gpu.stats().spilled_bytes == 0


@pytest.mark.parametrize("spill", [True, False])
def test_the_same_if_an_upload_ends_before_its_kernel_is_declared(spill):
    def largest(scope, number):
        x = scope.upload(ramp(80 * KiB, number))
        if number == 0:
            scope.wait_sync(PATIENCE)
        return scope.copy_out(doubled(scope, x), np.max)

    with tg.Scheduler(memory_limit=MiB, spill=spill) as gpu:
        assert list(gpu.map(largest, range(4))) == [2 * (80 * KiB - 1 + n) for n in range(4)]
    assert gpu.stats().spilled_bytes == 0


def test_a_kept_view_does_not_shrink_the_room_for_ever():
    with tg.Scheduler(memory_limit=MiB) as gpu:
        kept = []
        gpu.copy_out(gpu.upload(ramp(4)), kept.append).result(PATIENCE)
        with pytest.raises(tg.MemoryLimitError, match="views kept by transfer functions"):
            gpu.fill(gpu.buffer(MiB - RESERVE, "u1"), 1).result(PATIENCE)
        kept.clear()
        gpu.fill(gpu.buffer(MiB - RESERVE, "u1"), 1).result(PATIENCE)


@both_routes
@pytest.mark.parametrize("limit", [None, "64MiB"])
def test_a_device_that_runs_out_slows_the_stream_down(waves, limit):
    meter, data = metered(waves, budget=3 * MiB), ramp(3 * MiB)
    with tg.Scheduler(meter.device, memory_limit=limit, waves=waves) as gpu:
        stream_chunks(gpu, data, 12)
    assert np.array_equal(data, 2 * ramp(3 * MiB))
    assert meter.refusals > 0 and meter.held == 0


@pytest.mark.parametrize("seed", range(6))
def test_a_device_that_runs_out_is_survived_by_spilling(seed):
    rng = random.Random(seed)
    meter = metered(seed % 2, budget=rng.randint(MiB, 2 * MiB))
    with tg.Scheduler(meter.device, waves=bool(seed % 2)) as gpu:
        revisit(gpu, 8, rng.randint(300, 600) * KiB)
    assert gpu.stats().spilled_bytes > 0 and meter.held == 0


@pytest.mark.parametrize("spill", [True, False])
def test_a_buffer_that_the_device_refuses_fails_only_its_nodes(spill):
    meter = metered(budget=2 * MiB)
    with tg.Scheduler(meter.device, spill=spill) as gpu:
        small, large = gpu.upload(ramp(100)), gpu.buffer(4 * MiB, "u1")
        with pytest.raises(tg.MemoryLimitError, match=r"'large'.*needs 4 MiB.*device has run out"):
            gpu.fill(large, 1, name="large").result(PATIENCE)
        assert_array_equal(read(gpu, doubled(gpu, small)), 2 * ramp(100))
        meter.budget = float("inf")
        gpu.fill(large, 2)
        assert set(read(gpu, large)[::1000]) == {2}


def test_spilling_ends_once_the_device_has_room_again():
    meter = metered(budget=2 * MiB)
    with tg.Scheduler(meter.device) as gpu:
        buffers = [gpu.upload(ramp(MiB // 8)) for _ in range(8)]
        gpu.wait_sync()
        meter.budget = float("inf")

        def a_round_spills_nothing():
            before = gpu.stats().spilled_bytes
            for x in buffers:
                bump(gpu, x)
            gpu.wait_sync()
            return gpu.stats().spilled_bytes == before

        assert meter.refusals and any(a_round_spills_nothing() for _ in range(100))


@pytest.mark.parametrize("budget", [0, 70 * KiB, 100 * KiB])
def test_a_device_that_is_full_from_the_start_says_so(budget):
    meter = metered(budget=budget)
    with pytest.raises(tg.TaskGraphError, match="memory") as caught, tg.Scheduler(meter.device) as gpu:
        read(gpu, gpu.upload(ramp(4)))
    assert not isinstance(caught.value, tg.DeviceLostError)
    assert meter.held == 0
