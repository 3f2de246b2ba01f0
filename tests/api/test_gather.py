"""`gather`: a container of events becomes an event of that container."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import pytest

import taskgraph as tg
from tests.api.support import PATIENCE, doubled, explode, ramp, read


class Pair(NamedTuple):
    left: object
    right: object


SHAPES = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "dict": lambda a, b: {"z": a, 1: b},
    "named tuple": Pair,
    "repeated": lambda a, b: [a, b, a],
    "nested": lambda a, b: {"all": [(a,), Pair(b, {"again": a})], "none": []},
    "empty list": lambda a, b: [],
    "empty tuple": lambda a, b: (),
    "empty dict": lambda a, b: {},
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_result_is_the_same_container(scheduler, shape):
    first, second = scheduler.event(), scheduler.copy_out(scheduler.upload(ramp(2)), np.ndarray.tolist)
    gathered = scheduler.gather(shape(first, second))
    passed_on = scheduler.host(repr, gathered)
    first.set("one")
    assert repr(gathered.result(PATIENCE)) == passed_on.result(PATIENCE) == repr(shape("one", [0.0, 1.0]))


@pytest.mark.anyio
async def test_it_takes_every_kind_of_event(scheduler):
    graph = tg.Graph()
    graph.copy_out(graph.input("x", 2, "f4"), graph.output("y"))
    x = scheduler.upload(ramp(2))
    async with scheduler.scope() as other:
        finished = other.host(int, "7")
    events = [
        scheduler.copy_out(x),
        scheduler.fill(x, 0),
        scheduler.run(graph, {"x": ramp(2, 5)}),
        scheduler.map_tiles(doubled, ramp(4), chunks=2),
        scheduler.gather((finished,)),
        scheduler.ping(),
        scheduler.room(),
        scheduler.recover(x),
    ]
    expected = [[0, 1], None, {"y": [5, 6]}, [0, 2, 4, 6], (7,), None, None, None]
    np.testing.assert_equal(await scheduler.gather(events), expected)


def test_it_keeps_the_order_of_keys_and_ignores_later_changes_to_the_container(scheduler):
    events = OrderedDict(b=(gate := scheduler.event()), a=scheduler.host(int, "2"))
    gathered = scheduler.gather(events)
    events.clear()
    gate.set(1)
    assert list(gathered.result(PATIENCE).items()) == [("b", 1), ("a", 2)]
    assert gathered.result() is gathered.result()


def test_thousands_of_events(scheduler):
    events = [scheduler.event() for _ in range(2000)]
    gathered = scheduler.gather(events)
    for number, event in reversed(list(enumerate(events))):
        event.set(number)
    assert gathered.result(PATIENCE) == list(range(2000))


@pytest.mark.parametrize(
    "depth",
    [50, 1100],
)
def test_a_gather_of_a_gather_and_so_on(depth):
    with tg.Scheduler() as gpu:
        event = gpu.host(int, "7")
        for _ in range(depth):
            event = gpu.gather([event])
        result = gpu.host(tuple, event).result(PATIENCE)
    for _ in range(depth):
        (result,) = result
    assert result == 7


def test_as_an_argument_of_a_step(gpu):
    parts = [gpu.copy_out(doubled(gpu, gpu.upload(ramp(3, start)))) for start in range(0, 120, 3)]
    assert (gpu.host(np.concatenate, gpu.gather(parts)).result(PATIENCE) == 2 * ramp(120)).all()


def test_a_step_that_gets_it_takes_its_turn_with_the_arrays_inside(scheduler):
    array, gate = np.zeros(4, "f4"), scheduler.event()
    inner = scheduler.gather([scheduler.copy_out(scheduler.upload(ramp(4)), array)])
    scheduler.host(lambda parts: parts["in"][0].fill(9), scheduler.gather({"in": inner}), after=gate)
    later = scheduler.copy_out(scheduler.upload(array))
    gate.set()
    assert later.result(PATIENCE).tolist() == [9] * 4


def test_in_after(scheduler):
    x, first, second = scheduler.buffer(2, "f4"), scheduler.event(), scheduler.event()
    filled = scheduler.fill(x, 3, after=scheduler.gather({"first": first, "second": [second]}))
    first.set()
    with pytest.raises(tg.WaitTimeoutError):
        filled.result(0.05)
    second.set()
    assert read(scheduler, x).tolist() == [3, 3]


def test_a_failure_comes_without_waiting_for_the_rest_and_counts_as_seen(scheduler):
    gathered = scheduler.gather([scheduler.event(), scheduler.host(explode, name="the culprit")])
    for event in gathered, scheduler.host(len, gathered):
        with pytest.raises(tg.NodeError, match="the culprit") as caught:
            event.result(PATIENCE)
        assert type(caught.value.__cause__) is RuntimeError


def test_the_failures_that_it_does_not_raise_are_not_lost(scheduler):
    gate = scheduler.event()
    gathered = scheduler.gather([scheduler.host(int, "one"), scheduler.host(int, "two", after=gate)])
    with pytest.raises(tg.NodeError, match="'one'"):
        gathered.result(PATIENCE)
    gate.set()
    with pytest.raises(tg.NodeError, match="'two'"):
        scheduler.wait_sync(PATIENCE)


def test_a_dropped_event_drops_it(scheduler):
    with scheduler.scope() as scope:
        gathered = scheduler.gather([scope.host(int, after=scope.event())])
        scope.cancel()
    with pytest.raises(tg.Cancelled):
        gathered.result(PATIENCE)


def test_what_is_no_container_of_its_events_is_refused(scheduler):
    event, endless = scheduler.host(int), []
    endless.append(endless)
    for wrong in event, None, "ab", {event}, iter([event]), [event, 1], {"a": None}, [ramp(2)], endless:
        with pytest.raises(tg.UsageError, match="list, tuple or dict of events"):
            scheduler.gather(wrong)
    with tg.Scheduler() as other, pytest.raises(tg.UsageError, match="another scheduler"):
        other.gather([event])
    with pytest.raises(tg.UsageError):
        scheduler.gather([tg.Graph().host(int)])


@pytest.mark.parametrize(
    "shape",
    [
        lambda a: [a, a],
        lambda a: (a, a),
        lambda a: {"a": a},
        lambda a: [a] * 100,
        lambda a: [[a], [a]],
    ],
    ids=["list", "tuple", "dict", "long", "nested"],
)
def test_a_step_that_fails_on_a_container_of_events_is_pointed_to_gather(scheduler, shape):
    given, received = shape(scheduler.copy_out(scheduler.upload(ramp(2)))), []

    def step(parts):
        received.append(parts)
        return np.concatenate(parts) * 2

    with pytest.raises(tg.NodeError, match=r"gather\("):
        scheduler.host(step, given).result(PATIENCE)
    assert received[0] is given


@pytest.mark.anyio
async def test_so_is_an_async_step_but_not_one_that_has_no_events(scheduler):
    async def step(parts):
        return np.concatenate(parts)

    with pytest.raises(tg.NodeError, match=r"gather\("):
        await scheduler.host(step, [scheduler.host(ramp, 2)])
    with pytest.raises(tg.NodeError) as caught:
        await scheduler.host(step, [1, 2])
    assert "gather(" not in str(caught.value)
