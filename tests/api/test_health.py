"""`ping`, and the counters that a service reports."""

import dataclasses

import pytest

import taskgraph as tg
from tests.api.support import (
    PATIENCE,
    Blocker,
    KiB,
    bump,
    eventually,
    explode,
    kernel,
    noise,
    out,
    plain_device,
    ramp,
    read,
)

churn = kernel("for (var n = 0; n < 4000; n++) { out[i] = out[i] * 1664525u + 1013904223u; }", out())


@pytest.mark.anyio
async def test_a_ping_is_a_submission_that_takes_no_memory(gpu):
    before = gpu.stats()
    async with gpu.scope() as scope:
        assert await scope.ping() is None
    after = gpu.stats()
    assert after.submissions == before.submissions + 1
    assert (after.device_bytes, after.kernels_executed) == (before.device_bytes, 0)


def test_many_pings_at_once(scheduler):
    assert scheduler.gather([scheduler.ping() for _ in range(200)]).result(PATIENCE) == [None] * 200


@pytest.mark.parametrize("priority", [0, 9])
def test_it_passes_a_long_queue_even_of_its_own_scope(scheduler, priority):
    with scheduler.scope(priority=priority) as bulk:
        x = bulk.buffer(KiB, "u4")
        for _ in range(2):
            bulk.compute(churn(out=x), threads=KiB).result(PATIENCE)
        queued = [bulk.compute(churn(out=x), threads=KiB) for _ in range(3000)]
        queued[0].result(PATIENCE)
        bulk.gather([bulk.ping(), scheduler.ping()]).result(PATIENCE)
        is_ahead = not queued[len(queued) // 2].done()
        bulk.cancel()
    assert is_ahead


def test_it_passes_stuck_and_failed_nodes(scheduler):
    scheduler.copy_in(scheduler.buffer(4, "f4"), blocker := Blocker())
    failed = scheduler.host(explode)
    assert blocker.entered.wait(PATIENCE)
    assert scheduler.ping().result(PATIENCE) is None
    blocker.released.set()
    with pytest.raises(tg.NodeError):
        failed.result(PATIENCE)


def test_it_answers_while_nodes_wait_for_memory_and_that_wait_is_counted():
    with tg.Scheduler(memory_limit="1MiB", spill=False) as gpu, gpu.scope() as holder, gpu.scope() as starved:
        held = holder.upload(noise(0, 700 * KiB))
        holder.wait_sync(PATIENCE)
        assert gpu.stats().memory_wait_time == 0
        holder.free(held, after=holder.host(blocker := Blocker()))
        assert blocker.entered.wait(PATIENCE)
        waiting = starved.copy_out(starved.upload(noise(1, 700 * KiB)))
        starved.ping().result(PATIENCE)
        assert not waiting.done()
        assert 0 < gpu.stats().memory_wait_time < gpu.stats().memory_wait_time
        blocker.released.set()
        assert (waiting.result(PATIENCE) == noise(1, 700 * KiB)).all()
        assert 0 < gpu.stats().memory_wait_time == gpu.stats().memory_wait_time


def test_it_goes_to_each_device():
    with tg.Scheduler([None, None]) as gpu:
        before = [each.submissions for each in gpu.stats().devices]
        assert gpu.ping().result(PATIENCE) is None
        assert [each.submissions - 1 for each in gpu.stats().devices] == before


@pytest.mark.parametrize("is_used", [False, True], ids=["new", "used"])
@pytest.mark.parametrize(
    "lost",
    [
        [True],
        [True, False],
        [False, True],
        [True, True],
    ],
    ids=str,
)
def test_it_finds_that_an_idle_device_is_lost(lost, is_used):
    devices = [plain_device() for _ in lost]
    with tg.Scheduler(devices) as gpu:
        if is_used:
            read(gpu, gpu.upload(ramp(4)))
            gpu.ping().result(PATIENCE)
        for device, is_lost in zip(devices, lost, strict=True):
            if is_lost:
                device.destroy()
        for _ in range(2):
            with pytest.raises(tg.DeviceLostError, match="lost"):
                gpu.ping().result(PATIENCE)


def test_it_is_refused_once_closed():
    with tg.Scheduler() as gpu:
        last = gpu.ping()
    assert last.result() is None
    with pytest.raises(tg.UsageError, match="closed"):
        gpu.ping()


def counts(gpu):
    stats = gpu.stats()
    return stats.pending_nodes, stats.failed_nodes, stats.cancelled_nodes


@pytest.mark.parametrize("devices", [1, 2])
def test_pending_failed_and_cancelled_nodes_are_counted_once(devices):
    with tg.Scheduler([None] * devices) as gpu:
        assert counts(gpu) == (0, 0, 0)
        with gpu.scope() as scope:
            x, gate = gpu.buffer(4, "f4"), scope.event()
            failed = scope.host(int, scope.host(explode, after=gate))
            for _ in range(3):
                bump(scope, x, after=scope.event())
            assert counts(gpu) == (5, 0, 0)
            gate.set()
            with pytest.raises(tg.NodeError):
                failed.result(PATIENCE)
            assert counts(gpu) == (3, 2, 0)
            scope.cancel()
            scope.cancel()
            assert counts(gpu) == (0, 2, 3)
    assert counts(gpu) == (0, 2, 3)


def test_a_run_that_succeeds_and_a_wait_that_times_out_count_as_neither(scheduler):
    graph, gate = tg.Graph(), scheduler.event()
    bump(graph, graph.input("x", 4, "f4"))
    scheduler.run(graph, {"x": ramp(4)}, after=gate)
    with pytest.raises(tg.WaitTimeoutError):
        scheduler.wait_sync(0)
    gate.set()
    scheduler.map_tiles(lambda tile, x: x, ramp(8), chunks=2)
    list(scheduler.map(graph, [{"x": ramp(4)}] * 3))
    scheduler.wait_sync(PATIENCE)
    assert eventually(lambda: counts(scheduler) == (0, 0, 0))


@pytest.mark.parametrize("host_limit", [0, "1Gi"])
def test_restored_and_disk_bytes(tmp_path, host_limit):
    with tg.Scheduler(memory_limit="1MiB", host_limit=host_limit, spill_dir=tmp_path) as gpu:
        buffers = [gpu.buffer(500 * KiB, "u1") for _ in range(2)]
        for value, buffer in enumerate(buffers, 1):
            gpu.fill(buffer, value).result(PATIENCE)
        assert (gpu.stats().spilled_bytes, gpu.stats().restored_bytes) == (500 * KiB, 0)
        assert (read(gpu, buffers[0]) == 1).all()
        stats = gpu.stats()
    assert stats.restored_bytes == 500 * KiB
    assert stats.disk_bytes == (0 if host_limit else stats.spilled_bytes)


def test_stats_name_the_executor_and_show_every_counter(scheduler):
    stats = scheduler.stats()
    assert stats.executor == stats.devices[0].executor in ("native", "python")
    shown = {field.name for field in dataclasses.fields(stats) if field.name in stats._repr_html_()}
    assert shown >= {"pending_nodes", "disk_bytes", "memory_wait_time", "executor"}
