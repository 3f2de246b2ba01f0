"""`map_tiles` among other calls: their order, failures, cancellation and closing."""

import threading
import time
import tracemalloc

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from taskgraph.api import tiling
from tests.api.support import MOMENT, PATIENCE, Blocker, bump, eventually, explode, next_line, read
from tests.tiles.support import Plain, correlate, correlated, identity, numbers

ARRAY = numbers(100)
TILES = {"chunks": 2}  # more than are declared at once


def counting(counter):
    return lambda tile, x: (bump(tile, counter), x)[1]


def test_it_returns_at_once_and_starts_after_its_events(scope):
    gate, calls, source = scope.event(), [], Plain(ARRAY)
    done = scope.map_tiles(lambda tile, x: calls.append(x.shape), source, after=gate, **TILES)
    assert read(scope, scope.upload(ARRAY))[0] == ARRAY[0]
    time.sleep(MOMENT)
    assert not (calls or source.reads or done.done())
    gate.set()
    scope.wait_sync(PATIENCE)
    assert done.done() and len(calls) == 50


def test_only_a_few_tiles_are_declared_at_a_time(scope):
    gate, calls = scope.event(), []
    done = scope.map_tiles(lambda tile, x: calls.append(tile.copy_out(x, after=gate)), ARRAY, **TILES)
    assert eventually(lambda: len(calls) == 8)
    time.sleep(MOMENT)
    assert len(calls) == 8
    gate.set()
    done.result(PATIENCE)


def through_a_run(scope, counter):
    g = tg.Graph()
    g.copy_out(g.input("x", 1, "f4"), g.output("y"))
    event = scope.run(g, {"x": counter})
    return lambda: event.result(PATIENCE)["y"]


def from_another_scope(scope, counter):
    event = scope.scope().__enter__().copy_out(counter)
    return event.result


@pytest.mark.parametrize(
    "reader", [lambda scope, x: scope.copy_out(x).result, through_a_run, from_another_scope]
)
def test_a_later_call_sees_all_that_the_tiles_do_to_a_buffer(scope, reader):
    gate, counter = scope.event(), scope.buffer(1, "f4")
    scope.map_tiles(counting(counter), Plain(ARRAY), after=gate, **TILES)
    result = reader(scope, counter)
    scope.free(counter)
    gate.set()
    assert result()[0] == 50


def test_earlier_and_later_calls_on_its_arrays_keep_their_order(scope):
    gate, source, out = scope.event(), np.zeros_like(ARRAY), np.zeros_like(ARRAY)
    scope.host(np.copyto, source, ARRAY, after=gate)
    scope.map_tiles(correlate, source, out, depth=1, **TILES)
    scope.host(np.negative, source, source)
    results = [scope.copy_out(scope.upload(out, copy=True)), scope.map_tiles(identity, out, **TILES)]
    gate.set()
    assert_array_equal([each.result(PATIENCE) for each in results], [correlated(ARRAY, 1)] * 2)


def declare_all_tiles_now(scope, older):
    scope.fill(older, 0)


@pytest.mark.parametrize("form", [np.asarray, Plain])
@pytest.mark.parametrize("verb", ["host", "run", "scope"])
def test_the_functions_own_nodes_follow_after_too(scope, form, verb):
    gate, older, calls, g = scope.event(), scope.buffer(1, "f4"), [], tg.Graph()
    g.host(lambda: calls.append(gate.done()))

    def function(tile, x):
        inner = tile.scope().__enter__() if verb == "scope" else tile
        inner.run(g) if verb == "run" else inner.host(lambda: calls.append(gate.done()))

    done = scope.map_tiles(function, form(ARRAY), after=gate, chunks=10)
    declare_all_tiles_now(scope, older)
    time.sleep(MOMENT)
    gate.set()
    done.result(PATIENCE)
    assert calls == [True] * 10


def test_no_node_of_a_tile_runs_before_its_store_is_read(scope):
    """Or a result that does not depend on the store could be written over it first."""
    gate, older, source, seen = scope.event(), scope.buffer(1, "f4"), Plain(ARRAY, pause=MOMENT), []
    done = scope.map_tiles(
        lambda tile, x: tile.host(lambda: seen.append(source.is_busy() or not source.reads)),
        source,
        after=gate,
    )
    declare_all_tiles_now(scope, older)
    gate.set()
    done.result(PATIENCE)
    assert seen == [False]


def test_tiles_that_are_declared_early_take_no_host_memory_for_their_data(scope):
    gate, older, array = scope.event(), scope.buffer(1, "f4"), numbers((100, 50_000))
    out = Plain(np.zeros_like(array))
    done = scope.map_tiles(identity, Plain(array), out, chunks=(1, -1), after=gate)
    tracemalloc.start()
    declare_all_tiles_now(scope, older)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gate.set()
    assert_array_equal(done.result(PATIENCE).data, array)
    assert held < array.nbytes / 4


def test_a_later_call_does_not_wait_for_tiles_that_wait_for_its_caller(scope, monkeypatch):
    monkeypatch.setattr(tiling, "_MOST_DECLARED", 10)
    monkeypatch.setattr(tiling, "_LOOK_AGAIN", MOMENT)
    gate, counter = scope.event(), scope.buffer(1, "f4")
    scope.map_tiles(counting(counter), ARRAY, after=gate, **TILES)
    result = scope.copy_out(counter)
    gate.set()
    assert result.result(PATIENCE)[0] == 50


def test_the_function_cannot_wait_on_the_callers_thread_either(scope):
    gate, older = scope.event(), scope.buffer(1, "f4")
    done = scope.map_tiles(lambda tile, x: tile.copy_out(x).result(), ARRAY, after=gate)
    declare_all_tiles_now(scope, older)
    with pytest.raises(tg.UsageError, match="may only declare"):
        done.result(PATIENCE)
    gate.set()


def test_two_jobs_on_one_buffer_keep_their_order(scope):
    counter, seen = scope.buffer(1, "f4"), []
    scope.map_tiles(counting(counter), Plain(ARRAY, pause=0.001), **TILES)
    scope.map_tiles(lambda tile, x: seen.append(tile.copy_out(counter)), ARRAY, chunks=50).result(PATIENCE)
    assert [event.result()[0] for event in seen] == [50, 50]


def test_another_scope_passes_it_unless_they_conflict(scope):
    gate, weights, late, calls = scope.event(), scope.upload(ARRAY), scope.buffer(1, "f4"), []

    def function(tile, x):
        calls.append(tile.copy_out(weights, after=gate))
        if len(calls) == 40:
            bump(tile, late)

    done = scope.map_tiles(function, ARRAY, **TILES)
    with scope.scope() as request:
        assert_array_equal(read(request, weights), ARRAY)
        assert read(request, late)[0] == 0 and len(calls) <= 8
    gate.set()
    with pytest.raises(tg.UsageError, match="a later call has used already"):
        done.result(PATIENCE)


@pytest.mark.parametrize("leave", ["with", "map", "close"])
def test_leaving_finishes_it(shared, leave):
    out, gpu = Plain(np.zeros_like(ARRAY)), tg.Scheduler() if leave == "close" else shared

    def declare(scope, item=None):
        return scope.map_tiles(counting(scope.buffer(1, "f4")), ARRAY, out, **TILES)

    if leave == "with":
        with gpu.scope() as scope:
            done = declare(scope)
        assert done.result(0) is out
    elif leave == "map":
        assert list(gpu.map(declare, [0])) == [out]
    else:
        done = declare(gpu)
        gpu.close()
        assert done.result(0) is out
    assert_array_equal(out.data, ARRAY)


def test_closing_drops_one_that_waits_for_an_unset_event():
    gpu = tg.Scheduler()
    done = gpu.map_tiles(identity, ARRAY, after=gpu.event(), **TILES)
    gpu.close()
    with pytest.raises(tg.Cancelled):
        done.result(PATIENCE)


class Failing(Plain):
    def _use(self, calls, box):
        if box[0].start >= 20:
            raise OSError("boom")
        calls.append(box)


@pytest.mark.parametrize("culprit", ["function", "node", "read", "write", "after"])
def test_a_failure_ends_it_with_the_cause_and_a_second_try_works(scope, culprit, caplog):
    calls, out = [], np.zeros_like(ARRAY)

    def function(tile, x):
        calls.append(tile.region)
        if len(calls) > 10 and culprit in ("function", "node"):
            explode() if culprit == "function" else tile.copy_in(x, explode)
        return x

    arrays = Failing(ARRAY) if culprit == "read" else ARRAY, Failing(out) if culprit == "write" else out
    line = next_line()
    done = scope.map_tiles(
        function, *arrays, after=scope.host(explode) if culprit == "after" else (), **TILES
    )
    with pytest.raises(tg.NodeError, match=rf"'map_tiles' \(declared at {line}\).*boom") as raised:
        done.result(PATIENCE)
    assert str(raised.value.__cause__) == "boom" and "threading" not in str(raised.value)
    assert len(calls) < 50 and all("after it was dropped" in each.message for each in caplog.records)
    read(scope, scope.upload(out))
    assert_array_equal(scope.map_tiles(identity, ARRAY, out, **TILES).result(PATIENCE), ARRAY)


def test_a_failure_reaches_later_calls_on_its_data_and_only_those(scope):
    counter, other, out = scope.buffer(1, "f4"), scope.upload(ARRAY), np.zeros_like(ARRAY)

    def function(tile, x):
        return counting(counter)(tile, x) if tile.region[0].start < 30 else explode()

    scope.map_tiles(function, ARRAY, out, **TILES)
    spoiled, unrelated = [scope.copy_out(counter), scope.copy_out(scope.upload(out))], scope.copy_out(other)
    assert_array_equal(unrelated.result(PATIENCE), ARRAY)
    for event in spoiled:
        with pytest.raises(tg.NodeError, match="boom"):
            event.result(PATIENCE)


@pytest.mark.parametrize("end", ["failure", "cancellation"])
def test_a_sum_that_lacks_tiles_is_spoiled_though_every_declared_node_has_run(scope, end):
    counter, weights, gate, added = scope.buffer(1, "f4"), scope.upload(ARRAY), scope.event(), []

    def function(tile, x):
        tile.copy_out(weights)
        added.append(bump(tile, counter))
        tile.host(explode, after=gate)

    with pytest.raises((tg.NodeError, KeyError)), scope.scope() as inner:
        done = inner.map_tiles(function, ARRAY, **TILES)
        assert eventually(lambda: len(added) == 8 and all(event.done() for event in added))
        if end == "cancellation":
            raise KeyError
        gate.set()
        done.result(PATIENCE)
    if not gate.done():
        gate.set()
    assert_array_equal(read(scope, weights), ARRAY)
    with pytest.raises(tg.TaskGraphError, match="the rest of map_tiles"):
        read(scope, counter)
    scope.fill(counter, 3)
    assert read(scope, counter)[0] == 3


def test_waiting_raises_a_failure_that_nobody_saw(scope):
    scope.map_tiles(explode, ARRAY)
    with pytest.raises(tg.NodeError, match="boom"):
        scope.wait_sync(PATIENCE)


@pytest.mark.anyio
async def test_cancelling_waits_for_the_write_under_way_and_starts_no_other(shared):
    blocker, calls = Blocker(), []

    class Slow(Plain):
        def _use(self, calls, box):
            blocker()
            calls.append(box)

    out = Slow(np.zeros_like(ARRAY))
    with anyio.CancelScope() as cancelling:
        async with shared.scope() as scope:
            done = scope.map_tiles(lambda tile, x: (calls.append(x.shape), x)[1], ARRAY, out, chunks=1)
            assert await anyio.to_thread.run_sync(blocker.entered.wait, PATIENCE)
            threading.Timer(MOMENT * 4, blocker.released.set).start()
            cancelling.cancel()
            await done
    assert len(out.writes) == 1
    with pytest.raises(tg.Cancelled):
        await done
    await anyio.sleep(MOMENT)
    assert len(out.writes) == 1 and len(calls) <= 32 and not shared.memory()
