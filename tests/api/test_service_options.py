"""Priorities and names as a user gives them, and sizes as deployments write them."""

import numpy as np
import pytest

import taskgraph as tg
from tests.api.support import PATIENCE, MiB, doubled, ramp


def test_a_scope_has_its_parents_priority_unless_it_is_given_one(scheduler):
    with scheduler.scope() as plain, scheduler.scope(priority=-3) as low, low.scope() as inner:
        assert [each.priority for each in (scheduler, plain, low, inner)] == [0, 0, -3, -3]
        assert [inner.scope(priority=given).priority for given in (0, np.int8(7), None)] == [0, 7, -3]


@pytest.mark.parametrize("priority", [-(10**30), -1, 1, 10**30])
def test_any_whole_number_will_do(scheduler, priority):
    with scheduler.scope(priority=priority) as scope:
        results = [each.copy_out(doubled(each, each.upload(ramp(2)))) for each in (scheduler, scope)]
        assert [each.result(PATIENCE).tolist() for each in results] == [[0, 2]] * 2


def test_a_name_is_shown_and_not_inherited(scheduler):
    with scheduler.scope(name="search", priority=2) as scope:
        assert (scope.name, scope.scope().name, scheduler.name) == ("search", None, None)
        assert repr(scope) == "<Scope 'search' of priority 2>"


@pytest.mark.parametrize(("given", "expected"), [(None, 4), (0, 0), (-2, -2)])
def test_items_and_tiles_get_the_priority(scheduler, given, expected):
    seen = []

    def function(scope, x):
        seen.append(scope.priority)
        return doubled(scope, x)

    with scheduler.scope(priority=4) as scope:
        items = scope.map(lambda s, n: s.copy_out(function(s, s.upload(ramp(1, n)))), [1, 2], priority=given)
        assert np.concatenate(list(items)).tolist() == [2, 4]
        tiles = scope.map_tiles(function, ramp(4), chunks=2, priority=given)
        assert tiles.result(PATIENCE).tolist() == [0, 2, 4, 6]
    assert seen == [expected] * 4


@pytest.mark.parametrize("wrong", ["high", "1", 1.5, float("nan"), [1]], ids=repr)
def test_any_other_priority_is_refused_at_the_call(scheduler, wrong):
    for call in (
        lambda: scheduler.scope(priority=wrong),
        lambda: scheduler.map(doubled, [], priority=wrong),
        lambda: scheduler.map_tiles(doubled, ramp(4), priority=wrong),
    ):
        with pytest.raises(tg.UsageError, match="priority="):
            call()
    assert scheduler.stats().pending_nodes == 0


@pytest.mark.parametrize(
    ("written", "nbytes"), [("512Mi", 512 * MiB), ("1.5Gi", 1536 * MiB), ("2048Ki", 2 * MiB), ("1Ti", MiB**2)]
)
def test_sizes_as_kubernetes_writes_them(written, nbytes):
    with tg.Scheduler(memory_limit=written, host_limit=written) as gpu:
        assert gpu.memory_limit == nbytes


def test_a_plan_takes_them_too():
    graph = tg.Graph()
    graph.fill(graph.buffer(3 * MiB, "u1"), 1)
    graph.compile(memory_limit="4Mi", spill=False)
    with pytest.raises(tg.MemoryLimitError):
        graph.compile(memory_limit="2Mi", spill=False)


def test_an_error_names_the_scope_if_that_has_a_name(gpu):
    with (
        pytest.raises(tg.NodeError, match="'int' of scope 'request 7' "),
        gpu.scope(name="request 7") as scope,
    ):
        scope.host(int, "one")
