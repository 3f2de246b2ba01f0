"""Ten times the program takes about ten times the steps. A step is a line of Python, on the simulator."""

import contextlib
import sys

import numpy as np
import pytest

import taskgraph as tg
from taskgraph.units import MiB
from tests.engine.programs import STAND_INS, Boom, mix
from tests.engine.simulated import WithData

MOST_GROWTH = 13
SHAPES = {}


def shape(size, limit=None, devices=1, spill=True):
    """Registers a program, with the larger of its two sizes. It checks its own results."""

    def register(program):
        name = program.__name__ + f" on {devices} devices" * (devices > 1) + " without spilling" * (not spill)
        SHAPES[name] = program, size, limit, devices, spill
        return program

    return register


def count_steps(program, size, limit, devices, spill, most=float("inf")):
    simulation = WithData([tg.Profile()] * devices, limit, spill, lambda node: 1e-4, STAND_INS)
    gpu, steps, before = tg.Scope(simulation, simulation.root), 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal steps
        steps += 1
        if steps > most:
            pytest.fail(
                f"{size} take over {MOST_GROWTH} times the {most // MOST_GROWTH} steps of {size // 10}"
            )
        return count

    sys.settrace(count)
    try:
        program(gpu, size)
    finally:
        sys.settrace(before)
    return steps


def numbered(scope, number, size=4):
    scope.fill(buffer := scope.buffer(size, np.uint32), number)
    return buffer


def fetch_number(scope, number):
    return scope.copy_out(numbered(scope, number))


def assert_numbered(events):
    assert [event.result().flat[0] for event in events] == list(range(len(events)))


def assert_all_fail(events):
    for event in events:
        try:
            event.result()
        except tg.NodeError as error:
            assert isinstance(error.__cause__, Boom)
        else:
            pytest.fail(f"{event} did not fail")


@contextlib.contextmanager
def scopes_of(gpu, count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(gpu.scope()) for _ in range(count)]


@shape(2000, MiB)
@shape(500, MiB, spill=False)
@shape(500, MiB, devices=2)
def scopes_of_200_kb_that_share_a_limit(gpu, size):
    with scopes_of(gpu, size) as scopes:
        assert_numbered([each.copy_out(numbered(each, n, 50_000)[:1]) for n, each in enumerate(scopes)])


@shape(400, MiB)
def scopes_that_hold_200_kb_and_wait_for_an_event(gpu, size):
    gate = gpu.event()
    with scopes_of(gpu, size) as scopes:
        events = [each.copy_out(numbered(each, n, 50_000)[:1], after=gate) for n, each in enumerate(scopes)]
        gpu.room(size).result()
        gate.set()
        assert_numbered(events)


@shape(400, MiB)
def scopes_whose_uploads_of_200_kb_wait_for_memory_and_are_cancelled(gpu, size):
    source, events = np.ones(50_000, np.uint32), []
    with contextlib.suppress(InterruptedError), scopes_of(gpu, size) as scopes:
        events += [each.copy_out(each.upload(source)[:1]) for each in scopes]
        assert events[0].result() == 1
        raise InterruptedError
    assert all(event.done() for event in events)


@shape(2000)
def rows_that_fail_on_one_event(gpu, size):
    gate, buffer = gpu.event(), gpu.buffer((size, 4), np.uint32)
    events = [gpu.fill(row, 1, after=gate) for row in buffer]
    gate.fail(Boom())
    assert_all_fail([*events, gpu.copy_out(buffer)])


@shape(1000)
def whole_reads_of_a_buffer_with_many_spoiled_rows(gpu, size):
    gate, buffer = gpu.event(), gpu.buffer((2 * size, 4), np.uint32)
    for row in range(size):
        gpu.fill(buffer[2 * row], 1, after=gate)
    gate.fail(Boom())
    assert_all_fail([gpu.copy_out(buffer) for _ in range(size)])


@shape(1000)
def rows_behind_events_that_are_set_in_reverse(gpu, size):
    buffer, gates = gpu.buffer((size, 4), np.uint32), [gpu.event() for _ in range(size)]
    events = [gpu.fill(buffer[row], row, after=gate) for row, gate in enumerate(gates)]
    for gate, event in zip(gates[::-1], events[::-1], strict=True):
        gate.set()
        event.result()
    assert gpu.copy_out(buffer).result()[:, 0].tolist() == list(range(size))


@shape(1000)
def readers_of_a_buffer_and_then_writers_of_its_rows(gpu, size):
    gate, buffer = gpu.event(), gpu.buffer(size, np.uint32)
    gpu.fill(buffer, 7, after=gate)
    reads = [gpu.copy_out(buffer) for _ in range(size)]
    for row in range(size):
        gpu.fill(buffer[row], row)
    gate.set()
    assert gpu.copy_out(buffer).result().tolist() == list(range(size))
    assert all(read.result()[-1] == 7 for read in reads)


@shape(1000)
def reads_of_ever_longer_parts_behind_an_event(gpu, size):
    gate, buffer = gpu.event(), gpu.buffer(size, np.uint32)
    gpu.fill(buffer, 7, after=gate)
    reads = [gpu.copy_out(buffer[: row + 1]) for row in range(size)]
    gate.set()
    assert all(read.result()[-1] == 7 for read in reads)


@shape(1500)
def an_unordered_map_with_all_items_ahead(gpu, size):
    results = gpu.map(fetch_number, range(size), ahead=size, ordered=False)
    assert sorted([each[0] for each in results]) == list(range(size))


@shape(1000)
def a_map_that_is_left_early(gpu, size):
    gate = gpu.event()

    def fetch(scope, number):
        return scope.copy_out(numbered(scope, number + 1), after=gate if number else None)

    with gpu.map(fetch, range(size), ahead=size) as results:
        assert next(results)[0] == 1


@shape(500)
def scopes_that_are_cancelled_one_by_one_while_the_device_is_busy(gpu, size):
    events, a, b = [], numbered(gpu, 1), gpu.buffer(4, np.uint32)
    gpu.compute(mix(a=a, b=b, k=0), threads=4).result()
    with contextlib.suppress(InterruptedError), scopes_of(gpu, size) as scopes:
        for scope in scopes:
            events.append(scope.compute(mix(a=a, b=scope.buffer(4, np.uint32), k=0), threads=4))
        raise InterruptedError
    gpu.wait_sync()
    assert all(event.done() for event in events)


@shape(1000)
def a_chain_of_steps(gpu, size):
    event = gpu.host(int)
    for _ in range(size):
        event = gpu.host((1).__add__, event)
    assert event.result() == size


@shape(1000)
def steps_that_get_one_result_array(gpu, size):
    made = gpu.host(np.zeros, 1)
    events = [gpu.host(lambda array: array.__iadd__(1).copy() - 1, made) for _ in range(size)]
    assert_numbered(events)


@shape(1000)
def a_step_after_many_events(gpu, size):
    events = [fetch_number(gpu, number) for number in range(size)]
    assert gpu.host(lambda *arrays: sum([each[0] for each in arrays]), *events).result() == sum(range(size))


@shape(1000)
def downloads_to_the_columns_of_one_array(gpu, size):
    gate, host = gpu.event(), np.zeros((4, size), np.uint32)
    for number in range(size):
        gpu.copy_out(numbered(gpu, number), host[:, number], after=gate)
    gate.set()
    gpu.wait_sync()
    assert host[3].tolist() == list(range(size))


@shape(1000)
def uploads_from_one_array_and_downloads_to_another(gpu, size):
    source, target, buffer = np.arange(4, dtype=np.uint32), np.zeros(4, np.uint32), gpu.buffer(4, np.uint32)
    for _ in range(size):
        gpu.copy_in(buffer, source)
        gpu.copy_out(buffer, target)
    gpu.wait_sync()
    assert target.tolist() == [0, 1, 2, 3]


@shape(1000)
def steps_that_fail_unseen_on_arrays_of_their_own(gpu, size):
    def explode(array):
        raise Boom

    arrays = [np.zeros(4) for _ in range(size)]
    events = [gpu.host(explode, array) for array in arrays]
    for left in reversed(range(size)):
        gpu.room(left).result()
    assert_all_fail(events)


@shape(500)
def transfer_functions_that_take_turns(gpu, size):
    assert_numbered([gpu.copy_out(numbered(gpu, number), np.copy) for number in range(size)])


@shape(1000, MiB)
def buffers_that_spill_and_return(gpu, size):
    buffers = [numbered(gpu, number, 10_000) for number in range(size)]
    assert_numbered([gpu.copy_out(buffer[:1]) for buffer in buffers])


@shape(1000)
def buffers_of_many_sizes(gpu, size):
    assert_numbered([gpu.copy_out(numbered(gpu, number, number + 1)[:1]) for number in range(size)])


@shape(500)
def runs_of_one_plan(gpu, size):
    graph = tg.Graph()
    graph.copy_out(graph.input("x", 4, np.uint32), graph.output("y"))
    plan = graph.compile()
    events = [gpu.run(plan, {"x": np.full(4, number, np.uint32)}) for number in range(size)]
    assert [event.result()["y"][0] for event in events] == list(range(size))


@pytest.mark.parametrize("name", SHAPES)
def test_growth_is_linear(name):
    program, size, *options = SHAPES[name]
    count_steps(program, 3, *options)  # fills the caches
    count_steps(program, size, *options, most=MOST_GROWTH * count_steps(program, size // 10, *options))
