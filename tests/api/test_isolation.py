"""One request's failure, timeout or data reaches another only through something shared that is written."""

import threading
from contextlib import suppress

import anyio
import numpy as np
import pytest

import taskgraph as tg
from tests.api.support import PATIENCE, Blocker, KiB, bump, doubled, explode, kernel, noise, out, ramp, read
from tests.kernels import double

NAMES_THE_ARRAY = r"(?s)writable array of float32 \(8,\).*writeable = False"


def frozen(array):
    array.flags.writeable = False
    return array


def total(table):
    (table,) = (
        table.values() if isinstance(table, dict) else table if type(table) in (list, tuple) else [table]
    )
    return float(np.frombuffer(table, "f4").sum() if isinstance(table, memoryview) else table.sum())


def mapped(folder):
    np.save(folder / "table.npy", ramp(8))
    return np.load(folder / "table.npy", mmap_mode="r")


READ_ONLY = {
    "array": lambda _: frozen(ramp(8)),
    "in a list": lambda _: [frozen(ramp(8))],
    "in a tuple": lambda _: (frozen(ramp(8)),),
    "in a dict": lambda _: {"table": frozen(ramp(8))},
    "with gaps": lambda _: frozen(ramp(8).repeat(2))[::2],
    "broadcast": lambda _: np.broadcast_to(np.float32(3.5), 8),
    "masked": lambda _: np.ma.masked_array(frozen(ramp(8))),
    "from bytes": lambda _: np.frombuffer(ramp(8).tobytes(), "f4"),
    "memoryview": lambda _: memoryview(ramp(8).tobytes()),
    "memmap": mapped,
}


@pytest.fixture(params=READ_ONLY)
def table(request, tmp_path):
    """Its total is 28."""
    return READ_ONLY[request.param](tmp_path)


def test_a_failure_does_not_spread_through_a_read_only_table(scheduler, table):
    with scheduler.scope() as bad, scheduler.scope() as good:
        failed = bad.host(explode, table, after=(gate := bad.event()))
        pending = good.host(total, table)
        gate.set()
        scheduler.room(0).result(PATIENCE)
        assert pending.result(PATIENCE) == good.host(total, table).result(PATIENCE) == 28
        with pytest.raises(tg.NodeError, match="boom"):
            failed.result()


def test_steps_that_share_a_read_only_table_run_at_once(scheduler, table):
    barrier = threading.Barrier(3)
    steps = [scheduler.host(lambda _: barrier.wait(PATIENCE), table) for _ in range(3)]
    assert sorted(step.result(PATIENCE) for step in steps) == [0, 1, 2]


@pytest.mark.parametrize("is_known", [False, True], ids=["pending", "known"])
@pytest.mark.parametrize("source", ["step", "user event", "gather", "download function"])
def test_nor_through_a_read_only_table_that_is_a_result(scheduler, source, is_known):
    gate = scheduler.event()
    if source == "user event":
        loaded = gate
    elif source == "download function":
        loaded = scheduler.copy_out(scheduler.upload(ramp(8)), lambda view: frozen(view.copy()), after=gate)
    else:
        loaded = scheduler.host(frozen, ramp(8), after=gate)
        loaded = scheduler.gather([loaded]) if source == "gather" else loaded
    if is_known:
        gate.set(frozen(ramp(8)))
        loaded.result(PATIENCE)
    with scheduler.scope() as bad, scheduler.scope() as good:
        failed, fine = bad.host(explode, loaded), good.host(total, loaded)
        if not is_known:
            gate.set(frozen(ramp(8)))
        assert fine.result(PATIENCE) == 28
        with pytest.raises(tg.NodeError, match="boom"):
            failed.result(PATIENCE)


def look_up(table, index):
    return table[index : index + 1].item()


@pytest.mark.parametrize("as_input", [False, True], ids=["constant", "input"])
def test_nor_through_a_read_only_table_of_a_plan(scheduler, as_input):
    table, graph, found = frozen(ramp(8)), tg.Graph(), {}
    graph.host(
        lambda table, index: found.update({index: look_up(table, index)}),
        graph.input("table") if as_input else table,
        graph.input("index"),
    )
    plan, shared = graph.compile(), {"table": table} if as_input else {}
    with scheduler.scope() as bad, scheduler.scope() as good:
        failed = bad.run(plan, {"index": 99, **shared}, after=(gate := bad.event()))
        good.run(plan, {"index": 5, **shared}).result(PATIENCE)
        gate.set()
        with pytest.raises(tg.NodeError):
            failed.result(PATIENCE)
    assert found == {5: 5}


def test_nor_through_a_table_that_the_items_of_a_stream_share(scheduler):
    table = frozen(ramp(8))
    results = scheduler.map(
        lambda s, index: s.host(look_up, table, index), [1, 99, 3], return_exceptions=True
    )
    first, failed, last = results
    assert (first, type(failed), last) == (1, tg.NodeError, 3)


def test_a_read_only_view_is_still_ordered_with_the_writers_of_its_memory(scheduler):
    array, gate = np.zeros(8, "f4"), scheduler.event()
    view = frozen(array.view())
    scheduler.copy_out(scheduler.upload(ramp(8)), array, after=gate)
    seen = scheduler.host(total, view)
    scheduler.host(np.copyto, array, -1)
    seen_later = scheduler.host(total, view)
    gate.set()
    assert (seen.result(PATIENCE), seen_later.result(PATIENCE)) == (28, -8)


@pytest.mark.parametrize("use", ["step", "step with a list", "read-only view", "upload"])
@pytest.mark.parametrize("is_over", [False, True], ids=["pending", "over"])
def test_a_writable_table_joins_requests_and_the_error_names_it(scheduler, use, is_over):
    table = ramp(8)
    with scheduler.scope() as bad, scheduler.scope() as good:
        bad.host(explode, table, after=(gate := bad.event()))
        if is_over:
            gate.set()
            scheduler.room(0).result(PATIENCE)
        if use == "upload":
            joined = good.copy_out(good.upload(table))
        else:
            given = {"step": table, "step with a list": [table], "read-only view": frozen(table.view())}
            joined = good.host(total, given[use])
        if not is_over:
            gate.set()
        with pytest.raises(tg.NodeError, match=NAMES_THE_ARRAY) as caught:
            joined.result(PATIENCE)
    assert "boom" in str(caught.value)


def test_every_request_in_a_line_is_told_of_the_array(scheduler):
    table, gate = ramp(8), scheduler.event()
    with scheduler.scope() as bad, scheduler.scope() as second, scheduler.scope() as third:
        bad.host(explode, table, after=gate)
        joined = [second.host(total, table), third.host(total, table), third.host(total, table)]
        gate.set()
        for event in joined:
            with pytest.raises(tg.NodeError, match=NAMES_THE_ARRAY):
                event.result(PATIENCE)


@pytest.mark.parametrize("gathered", [False, True])
def test_the_error_names_a_writable_table_that_is_a_result(scheduler, gathered):
    loaded = scheduler.copy_out(scheduler.upload(ramp(8)), after=(gate := scheduler.event()))
    loaded = scheduler.gather([loaded]) if gathered else loaded
    with scheduler.scope() as bad, scheduler.scope() as good:
        bad.host(explode, loaded)
        joined = good.host(total, loaded)
        gate.set()
        with pytest.raises(tg.NodeError, match=NAMES_THE_ARRAY):
            joined.result(PATIENCE)


def test_rows_of_one_array_do_not_join_requests(scheduler):
    rows = ramp(16).reshape(2, 8)
    with scheduler.scope() as bad, scheduler.scope() as good:
        failed = bad.host(explode, rows[1], after=(gate := bad.event()))
        assert good.host(total, rows[0]).result(PATIENCE) == 28
        gate.set()
        with pytest.raises(tg.NodeError):
            failed.result(PATIENCE)


def test_a_failed_upload_does_not_spoil_its_source(scheduler):
    table = ramp(8)
    with scheduler.scope() as bad, scheduler.scope() as good:
        failed = bad.copy_in(bad.buffer(8, "f4"), table, after=(gate := bad.event()))
        fine = good.host(total, table)
        gate.fail(RuntimeError("boom"))
        assert fine.result(PATIENCE) == 28
        with pytest.raises(tg.NodeError):
            failed.result(PATIENCE)


@pytest.mark.anyio
async def test_a_timeout_does_not_reach_the_readers_of_what_is_shared(scheduler):
    table, weights, blocker = frozen(ramp(8)), scheduler.upload(ramp(8)), Blocker()
    async with scheduler.scope() as patient:
        with anyio.CancelScope() as deadline:
            async with scheduler.scope() as hasty:
                stuck = hasty.host(blocker, table)
                doubled(hasty, weights, after=stuck)
                on_host, on_device = patient.host(total, table), patient.copy_out(doubled(patient, weights))
                deadline.cancel()
                await stuck
        assert await on_host == 28
        assert (await on_device == 2 * ramp(8)).all()
    blocker.released.set()


@pytest.mark.anyio
async def test_a_timeout_that_spreads_through_a_writable_table_is_an_error_that_names_it(scheduler):
    table = ramp(8)
    with pytest.raises(tg.NodeError, match=NAMES_THE_ARRAY):
        async with scheduler.scope() as patient:
            with anyio.CancelScope() as deadline:
                async with scheduler.scope() as hasty:
                    stuck = hasty.host(total, table, after=hasty.event())
                    patient.host(total, table)
                    deadline.cancel()
                    await stuck
    assert await scheduler.host(total, table) == 28


def test_a_failure_does_not_spread_through_a_buffer_that_is_only_read(gpu):
    weights = gpu.upload(ramp(8))
    with gpu.scope() as bad, gpu.scope() as good:
        failed = bad.copy_out(doubled(bad, weights, after=(gate := bad.event())))
        unread = bad.copy_out(weights, explode)
        fine = good.copy_out(doubled(good, weights))
        gate.fail(RuntimeError("boom"))
        assert (fine.result(PATIENCE) == 2 * ramp(8)).all()
        for event in failed, unread:
            with pytest.raises(tg.NodeError, match="boom"):
                event.result(PATIENCE)
    assert (read(gpu, weights) == ramp(8)).all()


@pytest.mark.parametrize("ending", ["failure", "cancel"])
@pytest.mark.parametrize("is_over", [False, True], ids=["pending", "over"])
def test_a_written_buffer_joins_requests_and_the_error_names_it(scheduler, ending, is_over):
    counts = scheduler.upload(ramp(8), name="counts")
    with scheduler.scope() as bad, scheduler.scope() as good:
        first = bump(bad, counts, after=(gate := bad.event()))
        joined = None if is_over else good.copy_out(doubled(good, counts))
        bad.cancel() if ending == "cancel" else gate.fail(RuntimeError("boom"))
        with pytest.raises(tg.TaskGraphError):
            first.result(PATIENCE)
        with pytest.raises(tg.NodeError, match=r"spread through .*counts"):
            (joined or good.copy_out(doubled(good, counts))).result(PATIENCE)


def test_rows_of_one_buffer_do_not_join_requests(scheduler):
    rows = scheduler.upload(ramp(128).reshape(2, 64))
    with scheduler.scope() as bad, scheduler.scope() as good:
        bump(bad, rows[0], after=bad.event())
        bump(good, rows[1])
        bad.cancel()
        assert (read(good, rows[1]) == ramp(64, 65)).all()


def test_an_index_out_of_range_fails_only_its_own_request(scheduler):
    pick = kernel(
        "out[0] = table[at];", out("f32"), "<storage> table: array<f32>", "<uniform> at: u32", checked=True
    )
    table = scheduler.upload(ramp(8))

    def request(scope, at):
        scope.compute(pick(out=(result := scope.buffer(1, "f4")), table=table, at=at), threads=1)
        return scope.host(float, scope.copy_out(result, np.sum))

    results = scheduler.map(request, [1, 99, 3, 8, 7], return_exceptions=True)
    assert [None if isinstance(each, tg.NodeError) else each for each in results] == [1, None, 3, None, 7]


def test_a_source_that_is_changed_too_early_fails_only_its_own_request(scheduler):
    with scheduler.scope() as bad, scheduler.scope() as good:
        gate, source = scheduler.event(), ramp(8)
        failed = bad.copy_in(bad.buffer(8, "f4"), source, after=gate)
        good.copy_in(x := good.buffer(8, "f4"), ramp(8), after=gate)
        fine = good.copy_out(x)
        source[:] = -1
        gate.set()
        assert (fine.result(PATIENCE) == ramp(8)).all()
        with pytest.raises(tg.NodeError, match="changed"):
            failed.result(PATIENCE)


def test_a_request_that_cannot_fit_fails_alone():
    with tg.Scheduler(memory_limit="1MiB", spill=False) as gpu, gpu.scope() as good:
        kept = good.upload(ramp(8))
        with pytest.raises(tg.MemoryLimitError), gpu.scope() as greedy:
            held = [greedy.upload(noise(seed, 300 * KiB)) for seed in range(4)]
            fine = good.copy_out(doubled(good, kept))
            for buffer in held:
                greedy.copy_out(buffer)
        assert (fine.result(PATIENCE) == 2 * ramp(8)).all()


def test_a_stuck_transfer_function_holds_up_no_other_request(gpu):
    blocker = Blocker()
    with gpu.scope() as slow, gpu.scope() as quick:
        slow.copy_in(slow.buffer(8, "f4"), blocker)
        assert blocker.entered.wait(PATIENCE)
        quick.copy_in(x := quick.buffer(8, "f4"), lambda view: view.fill(2))
        assert quick.copy_out(x, np.sum).result(PATIENCE) == 16
        blocker.released.set()


@pytest.mark.parametrize("priority", [0, 5])
@pytest.mark.parametrize("nbytes", [256, 64 * KiB])
def test_a_request_sees_nothing_of_an_earlier_ones_data(gpu, nbytes, priority):
    for _ in range(3):
        with gpu.scope(priority=priority) as earlier:
            earlier.copy_in(x := earlier.buffer(nbytes, "u1"), lambda view: view.fill(9))
            earlier.copy_out(x, len)
            earlier.copy_out(earlier.upload(noise(1, nbytes)))
        with gpu.scope(priority=priority) as later:
            untouched, by_view, by_function = (later.buffer(nbytes, "u1") for _ in range(3))
            later.fill(by_view[:4], 1)
            later.copy_in(by_function, lambda view: view[:4].fill(1))
            assert [read(later, each).sum() for each in (untouched, by_view, by_function)] == [0, 4, 4]


def twice(tile, x):
    return doubled(tile, x)


def test_a_cancelled_map_tiles_does_not_reach_the_readers_of_its_source(scheduler):
    table = frozen(ramp(8))
    with scheduler.scope() as bulk, scheduler.scope() as good:
        bulk.map_tiles(twice, table, chunks=2, after=bulk.event())
        events = [good.host(total, table), good.copy_out(good.upload(table), np.sum)]
        events.append(good.host(total, good.map_tiles(twice, table, chunks=4)))
        bulk.cancel()
        assert [event.result(PATIENCE) for event in events] == [28, 28, 56]


@pytest.mark.parametrize("as_input", [False, True], ids=["constant", "input"])
def test_nor_a_plan_whose_step_reads_its_source(scheduler, as_input):
    table, graph, totals = frozen(ramp(8)), tg.Graph(), []
    graph.host(lambda table: totals.append(total(table)), graph.input("table") if as_input else table)
    with scheduler.scope() as bulk, scheduler.scope() as good:
        bulk.map_tiles(twice, table, chunks=2, after=bulk.event())
        run = good.run(graph, {"table": table} if as_input else {})
        bulk.cancel()
        run.result(PATIENCE)
    assert totals == [28]


@pytest.mark.parametrize("shared", ["array", "buffer"])
def test_nor_a_later_writer_of_what_it_only_reads(scheduler, shared):
    """As when the index is swapped while a bulk job that searches it is given up."""
    source, weights = ramp(8), scheduler.upload(ramp(2))

    def function(tile, x):
        tile.compute(double(a=weights, b=x), threads=2)
        return x

    with scheduler.scope() as bulk, scheduler.scope() as good:
        bulk.map_tiles(function, source, chunks=2, after=bulk.event())
        if shared == "array":
            swapped = good.copy_out(good.upload(np.ones(8, "f4")), source)
        else:
            good.fill(weights, 1)
            swapped = good.copy_out(weights)
        bulk.cancel()
        assert (swapped.result(PATIENCE) == 1).all()


@pytest.mark.parametrize("ending", ["failure", "cancel"])
def test_the_output_of_map_tiles_joins_requests_and_the_error_names_it(scheduler, ending):
    target = np.zeros(8, "f4")
    with scheduler.scope() as good, suppress(tg.NodeError), scheduler.scope() as bulk:
        bulk.map_tiles(twice, ramp(8), target, chunks=2, after=(gate := bulk.event()))
        joined = good.host(total, target, name="reader")
        bulk.cancel() if ending == "cancel" else gate.fail(RuntimeError("boom"))
        with pytest.raises(tg.TaskGraphError) as caught:
            joined.result(PATIENCE)
    assert caught.type is tg.NodeError
    assert "spread through a writable array of float32 (8,)" in str(caught.value)
