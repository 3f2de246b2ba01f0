"""A scheduler keeps the user's objects for as long as they matter, and no longer."""

import gc
import threading
import weakref

import pytest

import taskgraph as tg
from tests.api.support import PATIENCE, eventually, ramp, read


def alive(references):
    gc.collect()
    return sum(each() is not None for each in references)


class Name(str):
    """A node keeps its name, so this shows whether the node is alive."""


def test_the_last_step_of_a_chain_does_not_keep_the_earlier_ones(scheduler):
    event, names = scheduler.host(int), []
    for _ in range(50):
        event = scheduler.host(lambda count: count + 1, event, name=(name := Name("step")))
        names.append(weakref.ref(name))
    assert event.result(PATIENCE) == 50
    assert eventually(lambda: alive(names) <= 2)


def test_a_step_does_not_keep_the_arguments_of_the_step_that_declared_it(scheduler):
    arrays, few_are_left, ended = [], [], threading.Event()

    def step(array):
        arrays.append(weakref.ref(array))
        if len(arrays) < 50:
            scheduler.host(step, ramp(4))
        else:
            few_are_left.append(eventually(lambda: alive(arrays) <= 2))
            ended.set()

    scheduler.host(step, ramp(4))
    assert ended.wait(2 * PATIENCE)
    assert few_are_left == [True]


def test_a_run_lets_go_of_its_input_buffer_in_program_order(scheduler):
    graph = tg.Graph()
    graph.copy_out(graph.input("x", 4, "f4"), graph.output("y"))
    with scheduler._runner.lock:  # the driver reads nothing meanwhile
        handle = weakref.ref(x := scheduler.upload(ramp(4)))
        run, x = scheduler.run(graph, {"x": x}), None
        assert handle() is None
    assert run.result(PATIENCE)["y"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("verb", ["copy_out", "host"])
def test_a_new_array_cannot_take_the_address_of_one_that_a_failure_has_spoiled(scheduler, verb):
    gate, spoiled = scheduler.event(), weakref.ref(out := ramp(1000))
    first = scheduler.buffer(1000, "f4") if verb == "copy_out" else print
    getattr(scheduler, verb)(first, out, after=gate)
    del out
    gate.fail(RuntimeError("boom"))
    with scheduler.scope() as other:
        for _ in range(3):  # by then the failed node has finished
            for array in [ramp(1000) for _ in range(10)]:
                assert read(other, other.upload(array))[-1] == 999
    assert alive([spoiled])
    with pytest.raises(tg.NodeError, match="boom"):
        scheduler.wait_sync(PATIENCE)
    assert eventually(lambda: not alive([spoiled]))
