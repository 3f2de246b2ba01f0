"""`add_done_callback`, and what the functions that run on worker threads see of their caller."""

import asyncio
import contextvars
import functools
import queue
import threading
import weakref

import anyio
import numpy as np
import pytest
import trio

import taskgraph as tg
from tests.api.support import PATIENCE, Blocker, doubled, eventually, explode, ramp, read

request_id = contextvars.ContextVar("request_id", default=None)


class Calls(queue.Queue):
    """A callback that notes what `look` makes of each event, or raises."""

    def __init__(self, look=lambda event: event.result()):
        super().__init__()
        self._look = look

    def __call__(self, event):
        try:
            self.put(self._look(event))
        except Exception as error:
            self.put(error)

    def next(self):
        return self.get(timeout=PATIENCE)


@pytest.mark.parametrize("when", ["pending", "done", "closed"])
def test_it_is_called_once_with_the_event_on_another_thread(when):
    calls = Calls(lambda event: (event, event.done(), event.result().tolist(), threading.current_thread()))
    with tg.Scheduler() as gpu:
        event = gpu.copy_out(doubled(gpu, gpu.upload(ramp(2))), after=(gate := gpu.event()))
        if when == "pending":
            event.add_done_callback(calls)
        gate.set()
        event.result(PATIENCE)
        if when == "done":
            event.add_done_callback(calls)
    if when == "closed":
        event.add_done_callback(calls)
    *seen, thread = calls.next()
    assert seen == [event, True, [0, 2]]
    assert thread is not threading.current_thread()
    assert calls.empty()


def test_none_is_lost_or_doubled_while_events_complete(scheduler):
    calls = Calls()
    for number in range(300):
        event = scheduler.host(int, number)
        event.add_done_callback(calls)
        event.add_done_callback(calls)
    assert sorted(calls.next() for _ in range(600)) == sorted(2 * list(range(300)))
    assert calls.empty()


def test_every_kind_of_event_takes_one(scheduler):
    calls, graph, user = Calls(lambda event: event), tg.Graph(), scheduler.event()
    graph.host(int)
    events = [user, scheduler.gather([user]), scheduler.ping(), scheduler.room(0), scheduler.run(graph)]
    events += [scheduler.map_tiles(doubled, ramp(4), chunks=2), scheduler.free(scheduler.buffer(1, "f4"))]
    for event in events:
        event.add_done_callback(calls)
    user.set()
    assert {calls.next() for _ in events} == set(events)


def test_it_is_called_though_nothing_else_refers_to_the_event_or_waits(scheduler):
    scheduler.copy_out(scheduler.upload(ramp(4)), np.sum).add_done_callback(calls := Calls())
    assert calls.next() == 6


def test_a_failure_counts_as_seen_only_if_the_callback_asks_for_the_result(scheduler):
    scheduler.host(explode).add_done_callback(asking := Calls())
    assert isinstance(asking.next(), tg.NodeError)
    scheduler.wait_sync(PATIENCE)
    scheduler.host(explode).add_done_callback(looking := Calls(lambda event: event.done()))
    assert looking.next() is True
    with pytest.raises(tg.NodeError, match="boom"):
        scheduler.wait_sync(PATIENCE)


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_it_is_called_for_a_dropped_node(ending):
    with tg.Scheduler() as gpu:
        gpu.host(int, after=gpu.event()).add_done_callback(calls := Calls())
        getattr(gpu, ending)()
        assert isinstance(calls.next(), tg.Cancelled)
    assert calls.empty()


def test_it_is_called_at_close_for_an_event_that_was_never_set():
    with tg.Scheduler() as gpu:
        gpu.event().add_done_callback(calls := Calls())
    assert isinstance(calls.next(), tg.Cancelled)


@pytest.mark.parametrize("error", [RuntimeError("boom"), SystemExit(3)], ids=repr)
def test_its_error_is_logged_and_harms_nothing(scheduler, caplog, error):
    def callback(event):
        raise error

    event = scheduler.host(int, "7", name="seven")
    event.add_done_callback(callback)
    event.add_done_callback(calls := Calls())
    assert calls.next() == event.result(PATIENCE) == 7
    assert eventually(lambda: caplog.records)
    (record,) = caplog.records
    assert (record.name, record.levelname, record.exc_info[1]) == ("taskgraph", "ERROR", error)
    assert "seven" in record.getMessage()


@pytest.mark.parametrize("added_by_a_step", [False, True])
def test_it_may_declare_and_wait(scheduler, added_by_a_step):
    calls, blocker = (
        Calls(lambda event: read(scheduler, scheduler.upload(event.result())).tolist()),
        Blocker(),
    )

    def add():
        scheduler.host(ramp, 2).add_done_callback(calls)

    scheduler.host(lambda: blocker(add())) if added_by_a_step else add()
    assert calls.next() == [0, 1]
    blocker.released.set()


def test_it_may_close_the_scheduler():
    gpu = tg.Scheduler()
    gpu.host(int).add_done_callback(calls := Calls(lambda _: gpu.close()))
    assert calls.next() is None
    assert gpu.stats().device_bytes == 0


def test_one_that_blocks_holds_up_nothing(scheduler):
    event, blocker = scheduler.host(int, "7"), Blocker()
    event.add_done_callback(blocker)
    assert blocker.entered.wait(PATIENCE)
    event.add_done_callback(calls := Calls())
    assert calls.next() == scheduler.host(int, event).result(PATIENCE) == 7
    scheduler.wait_sync(PATIENCE)
    blocker.released.set()


def test_it_is_let_go_once_called(scheduler):
    event, called = scheduler.event(), threading.Event()
    reference = weakref.ref(callback := lambda _: called.set())
    event.add_done_callback(callback)
    del callback
    event.set()
    assert called.wait(PATIENCE)
    assert eventually(lambda: reference() is None)


def test_what_is_no_plain_function_is_refused(scheduler):
    async def later(*_):
        pass

    for wrong in None, "print", later, functools.partial(later, 1):
        with pytest.raises(tg.UsageError, match="plain function"):
            scheduler.host(int).add_done_callback(wrong)


def on_a_worker(scope, kind, function):
    """Has `function()` called as that kind of function."""
    x = scope.buffer(4, "f4")
    if kind == "callback":
        scope.host(int).add_done_callback(lambda _: function())
    elif kind == "step":
        scope.host(function)
    elif kind == "plan":
        graph = tg.Graph()
        graph.copy_in(graph.buffer(4, "f4"), graph.input("x"))
        scope.run(graph, {"x": lambda _: function()})
    else:
        getattr(scope, kind)(x, lambda _: function())


KINDS = ["step", "copy_in", "copy_out", "callback", "plan"]


@pytest.mark.anyio
@pytest.mark.parametrize("kind", KINDS)
async def test_each_function_has_its_own_copy_of_the_callers_variables(scheduler, kind):
    seen = queue.Queue()

    def function(number):
        seen.put((number, request_id.get()))
        request_id.set("changed")

    async def request(number):
        request_id.set(number)
        async with scheduler.scope() as scope:
            for _ in range(2):
                on_a_worker(scope, kind, functools.partial(function, number))
        assert request_id.get() == number

    async with anyio.create_task_group() as tasks:
        for number in range(3):
            tasks.start_soon(request, number)
    assert sorted(seen.get(timeout=PATIENCE) for _ in range(6)) == sorted(2 * [(0, 0), (1, 1), (2, 2)])


def test_the_functions_of_tiles_see_the_variables_of_the_call(scheduler):
    seen = []

    def function(tile, x):
        seen.append(request_id.get())
        tile.copy_out(x, lambda _: seen.append(request_id.get()))

    def request():
        request_id.set(7)
        return scheduler.map_tiles(function, ramp(40), chunks=2)

    contextvars.copy_context().run(request).result(PATIENCE)
    assert seen == [7] * 40


@pytest.mark.parametrize("outer", ["asyncio", "trio"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_function_may_run_an_event_loop_of_its_own(scheduler, outer, kind):
    results = queue.Queue()

    async def answer():
        await anyio.sleep(0)
        return 42

    def function():
        inner = [
            anyio.run(answer),
            anyio.run(answer, backend="trio"),
            asyncio.run(answer()),
            trio.run(answer),
        ]
        results.put(inner)

    async def main():
        on_a_worker(scheduler, kind, function)
        await scheduler.wait()

    anyio.run(main, backend=outer)
    assert results.get(timeout=PATIENCE) == [42] * 4
