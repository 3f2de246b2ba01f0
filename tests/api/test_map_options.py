"""`map` in a service: containers of events, errors as results, and transfer functions in order."""

import io
import itertools
import threading
from contextlib import ExitStack, aclosing, suppress

import anyio
import numpy as np
import pytest
import zarr

import taskgraph as tg
from tests.api.support import PATIENCE, Blocker, KiB, bump, doubled, explode, ramp


def twice(scope, number):
    return scope.copy_out(doubled(scope, scope.upload(ramp(1, number))), lambda view: int(view[0]))


async def slowly(items):
    for item in items:
        await anyio.sleep(0)
        yield item


def kinds(results):
    return [type(each) if isinstance(each, Exception) else each for each in results]


@pytest.mark.parametrize("shape", [lambda a, b: [a, b], lambda a, b: {"a": a, "b": (b,)}, lambda a, b: ()])
def test_the_function_may_return_a_container(scheduler, shape):
    results = scheduler.map(lambda scope, n: shape(twice(scope, n), scope.host(str, n)), range(12))
    assert list(results) == [shape(2 * n, str(n)) for n in range(12)]


@pytest.mark.parametrize("returned", [None, 7, [7], {"a": [None]}], ids=repr)
def test_a_container_of_anything_else_is_refused(scheduler, returned):
    with pytest.raises(tg.UsageError, match="map's function must return"):
        list(scheduler.map(lambda scope, _: returned, range(3)))


def troubled(scope, number):
    if number == 1:
        return [twice(scope, number), scope.host(explode)]
    if number == 3:
        twice(scope, number)
        raise KeyError(number)
    if number == 4:
        scope.copy_in(scope.buffer(1, "f4"), explode)  # the returned event does not depend on it
    return twice(scope, number)


@pytest.mark.anyio
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("source", [iter, slowly])
async def test_errors_are_yielded_in_their_places(scheduler, caplog, source, ordered):
    stream = scheduler.map(troubled, source(range(7)), ahead=3, ordered=ordered, return_exceptions=True)
    results, expected = (
        kinds([each async for each in stream]),
        [0, tg.NodeError, 4, KeyError, tg.NodeError, 10, 12],
    )
    assert results == expected if ordered else sorted(results, key=str) == sorted(expected, key=str)
    assert not scheduler.memory() and not caplog.records


def test_a_plans_bad_inputs_are_yielded_too(scheduler):
    graph = tg.Graph()
    graph.copy_out(graph.input("x", 2, "f4"), graph.output("y"))
    items = [{"x": ramp(2)}, {"x": ramp(3)}, {}, {"x": explode}, {"x": ramp(2, 5)}]
    first, *errors, last = scheduler.map(graph, items, return_exceptions=True)
    assert kinds(errors) == [tg.UsageError, tg.UsageError, tg.NodeError]
    assert (first["y"].tolist(), last["y"].tolist()) == ([0, 1], [5, 6])


@pytest.mark.anyio
@pytest.mark.parametrize("source", [iter, slowly])
async def test_an_error_of_the_source_still_ends_the_stream(scheduler, source):
    results = []
    with pytest.raises(ValueError, match="three"):
        async for each in scheduler.map(
            twice, source(map(int, ["1", "2", "three", "4"])), return_exceptions=True
        ):
            results.append(each)
    assert results == [2, 4]


def test_so_does_ctrl_c_in_the_function(scheduler):
    def function(scope, number):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(scheduler.map(function, range(3), return_exceptions=True))


@pytest.mark.parametrize("ordered", [False, True])
def test_so_does_closing_the_scheduler(ordered):
    with tg.Scheduler() as gpu:
        results = gpu.map(twice, itertools.count(), ahead=2, ordered=ordered, return_exceptions=True)
        next(results)
    with pytest.raises(tg.UsageError, match="closed"):
        list(itertools.islice(results, 100))


class Pipe:
    """Doubles a file's items into another, by transfer functions that go by the files' positions."""

    def __init__(self, count, size):
        self.size, self.expected = size, (2 * ramp(count * size)).tobytes()
        self.source, self.target = io.BytesIO(ramp(count * size).tobytes()), io.BytesIO()

    def __call__(self, scope, number, before=None, between=None):
        def load(view):
            assert self.source.tell() == number * view.nbytes
            self.source.readinto(view)

        scope.copy_in(x := scope.buffer(self.size, "f4"), load, after=before)
        return scope.copy_out(doubled(scope, x, after=between), self.target.write)

    def check(self):
        assert np.array_equal(np.frombuffer(self.target.getvalue(), "f4"), np.frombuffer(self.expected, "f4"))


@pytest.mark.parametrize("ordered", [False, True])
def test_a_file_is_read_and_written_in_order(gpu, ordered):
    pipe = Pipe(200, 16)
    assert list(gpu.map(pipe, range(200), ordered=ordered)) == [64] * 200
    pipe.check()


@pytest.mark.anyio
async def test_also_from_an_async_source(scheduler):
    pipe = Pipe(50, 16)
    assert [each async for each in scheduler.map(pipe, slowly(range(50)))] == [64] * 50
    pipe.check()


@pytest.mark.parametrize("held", ["before", "between"])
@pytest.mark.parametrize("devices", [1, 2])
def test_also_when_later_items_are_ready_first(held, devices):
    pipe = Pipe(6, 16)
    with tg.Scheduler([None] * devices) as gpu:
        gates = [gpu.event() for _ in range(6)]

        def function(scope, number):
            result = pipe(scope, number, **{held: gates[number]})
            for gate in reversed(gates) if number == 5 else ():
                gate.set()
                gpu.ping().result(PATIENCE)
            return result

        list(gpu.map(function, range(6), ordered=False))
    pipe.check()


@pytest.mark.parametrize("spill", [False, True])
@pytest.mark.parametrize("size", [4 * KiB, 16 * KiB, 80 * KiB])
def test_also_in_tight_memory_behind_a_slow_first_item(spill, size):
    pipe = Pipe(20, size)
    with tg.Scheduler(memory_limit="1MiB", spill=spill) as gpu:
        gate = gpu.event()

        def function(scope, number):
            result = pipe(scope, number, between=None if number else gate)
            if number == 19:
                gpu.ping().result(PATIENCE)
                gate.set()
            return result

        list(gpu.map(function, range(20), ahead=20))
        assert gpu.stats().peak_device_bytes <= 1024 * KiB
    pipe.check()


def test_also_in_a_scope_inside_the_items():
    pipe = Pipe(4, 16)
    with tg.Scheduler() as gpu, ExitStack() as inner_scopes:
        gates = [gpu.event() for _ in range(4)]

        def function(scope, number):
            result = pipe(inner_scopes.enter_context(scope.scope()), number, before=gates[number])
            for gate in reversed(gates) if number == 3 else ():
                gate.set()
                gpu.ping().result(PATIENCE)
            return result

        list(gpu.map(function, range(4)))
    pipe.check()


@pytest.mark.parametrize("as_inputs", [False, True], ids=["constants", "inputs"])
def test_also_in_a_plan(gpu, as_inputs):
    pipe, graph = Pipe(60, 16), tg.Graph()
    graph.copy_in(x := graph.buffer(16, "f4"), graph.input("x") if as_inputs else pipe.source.readinto)
    graph.copy_out(doubled(graph, x), pipe.target.write)
    graph.copy_out(x, graph.output("read"))
    runs = gpu.map(graph.compile(), [{"x": pipe.source.readinto} if as_inputs else {}] * 60)
    assert (np.concatenate([run["read"] for run in runs]) == ramp(60 * 16)).all()
    pipe.check()


@pytest.mark.parametrize("trouble", ["read", "gate", "kernel", "write", "function"])
def test_failed_items_are_skipped_and_the_rest_stay_in_order(gpu, trouble):
    reads, writes, gate = [], [], gpu.event()

    def function(scope, number):
        def fails(where):
            return number % 3 == 1 and trouble == where

        def after(where):
            return scope.host(explode) if fails(where) else None if number else gate

        x = scope.buffer(4, "f4")
        load = explode if fails("read") else lambda view: reads.append(number) or view.fill(number)
        scope.copy_in(x, load, after=after("gate"))
        bump(scope, x, after=after("kernel"))
        result = scope.copy_out(x, explode if fails("write") else lambda view: writes.append(view[0] - 1))
        if number == 11:
            gpu.ping().result(PATIENCE)
            gate.set()
        return explode() if fails("function") else result

    results = list(gpu.map(function, range(12), ahead=12, return_exceptions=True))
    assert writes == [n for n in range(12) if results[n] is None] == [n for n in range(12) if n % 3 != 1]
    assert reads == sorted(reads)


@pytest.mark.parametrize("verb", ["copy_in", "copy_out"])
def test_a_dropped_item_does_not_let_the_next_run_beside_the_previous(scheduler, verb):
    blocker, overlapped = Blocker(), []

    def function(scope, number):
        transfer = (lambda _: overlapped.append(not blocker.released.is_set())) if number else blocker
        result = getattr(scope, verb)(scope.buffer(4, "f4"), transfer)
        if number == 1:
            assert blocker.entered.wait(PATIENCE)
            raise KeyError(number)
        if number == 2:
            with suppress(tg.WaitTimeoutError):
                result.result(0.05)
            blocker.released.set()
        return result

    assert kinds(scheduler.map(function, range(3), return_exceptions=True)) == [None, KeyError, None]
    assert overlapped == [False]


def test_tiles_that_share_a_chunk_of_zarr_are_all_written(scheduler, tmp_path):
    stored = zarr.create_array(tmp_path / "out", shape=(24, 8), chunks=(12, 8), dtype="f4")

    def function(scope, row):
        result = doubled(scope, scope.upload(ramp(8, 8 * row)))
        return scope.copy_out(result, lambda view: stored.__setitem__(row, view))

    list(scheduler.map(function, range(24)))
    assert (stored[:].ravel() == 2 * ramp(192)).all()


def test_closing_early_leaves_a_prefix_and_calls_nothing_more(gpu):
    pipe = Pipe(100, 16)
    with gpu.map(pipe, range(100)) as results:
        list(itertools.islice(results, 5))
    written, position = pipe.target.getvalue(), pipe.source.tell()
    gpu.wait_sync(PATIENCE)
    assert 5 * 64 <= len(written) <= position <= 13 * 64 and pipe.expected.startswith(written)
    assert (pipe.target.getvalue(), pipe.source.tell()) == (written, position)


def test_reading_overlaps_writing(scheduler):
    barrier = threading.Barrier(2)

    def function(scope, number):
        scope.copy_in(x := scope.buffer(4, "f4"), lambda _: number and barrier.wait(PATIENCE))
        return scope.copy_out(x, lambda _: number or barrier.wait(PATIENCE) * 0)

    assert list(scheduler.map(function, range(2))) == [0, 1]


@pytest.mark.parametrize("verb", ["copy_in", "copy_out"])
def test_concurrent_io_runs_functions_side_by_side(gpu, verb):
    barrier, arrivals = threading.Barrier(4), []

    def function(scope, _):
        return getattr(scope, verb)(scope.buffer(4, "f4"), lambda _: arrivals.append(barrier.wait(PATIENCE)))

    list(gpu.map(function, range(4), concurrent_io=True))
    assert sorted(arrivals) == [0, 1, 2, 3]


def test_two_streams_do_not_wait_for_each_other(scheduler):
    blocker = Blocker()

    def function(scope, number):
        return scope.copy_out(scope.buffer(4, "f4"), blocker if number else len)

    with scheduler.map(function, range(2)) as stuck:
        assert next(stuck) == 4 and blocker.entered.wait(PATIENCE)
        list(scheduler.map(pipe := Pipe(10, 16), range(10)))
        blocker.released.set()
    pipe.check()


@pytest.mark.anyio
@pytest.mark.parametrize("leaving", ["break", "error", "cancellation", "failed item"])
@pytest.mark.parametrize("depth", [1, 2])
async def test_the_source_is_at_rest_when_the_block_is_left(scheduler, leaving, depth):
    closed = []

    async def numbers():
        try:
            yield 21
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0)
            closed.append(True)

    function = (lambda scope, _: scope.host(explode)) if leaving == "failed item" else twice
    with suppress(KeyError, tg.NodeError), anyio.fail_after(PATIENCE), anyio.CancelScope() as deadline:
        async with (
            aclosing(numbers()) as source,
            scheduler.map(twice, source) if depth == 2 else aclosing(source) as items,
            scheduler.map(function, items) as results,
        ):
            async for result in results:
                assert result == 21 * 2**depth
                if leaving == "break":
                    break
                if leaving == "error":
                    raise KeyError
                deadline.cancel()
    assert closed == [True]


@pytest.mark.anyio
async def test_also_if_the_block_is_left_before_the_first_item(scheduler):
    pulled = []

    async def numbers():
        pulled.append(True)
        await anyio.sleep_forever()
        yield

    async with (
        aclosing(numbers()) as source,
        scheduler.map(twice, source) as results,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(anext, results)
        await anyio.wait_all_tasks_blocked()
        tasks.cancel_scope.cancel()
    assert pulled == [True]
