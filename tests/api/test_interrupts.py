"""Ctrl-C at every Python call inside each public method: the call happens whole or not at all."""

import contextlib
import math
import threading

import numpy as np
import pytest
import wgpu

import taskgraph as tg
from tests.api.interrupts import Interrupt, at_every_call
from tests.api.support import PATIENCE, bump, doubled, eventually, explode, plain_device, ramp, read
from tests.kernels import add_one

pytestmark = pytest.mark.timeout(2 * PATIENCE)

OLD, NEW = ramp(4).tolist(), ramp(4, 1).tolist()
ACTIONS = {}
"""Each gets a scheduler and a buffer that holds OLD, and leaves that as it is, or as NEW."""


def action(function):
    ACTIONS[function.__name__] = function
    return function


def fill_view(view):
    view[:] = NEW


def small_graph():
    graph = tg.Graph()
    x = graph.input("x", 4, "f4")
    bump(graph, x)
    graph.copy_out(x, graph.output("y"))
    graph.host(np.sum, graph.copy_out(x))
    return graph


def bumped(scope, number):
    bump(scope, x := scope.upload(ramp(4, number)))
    return scope.copy_out(x)


PLAN = small_graph().compile()
ACTIONS |= {
    "buffer": lambda gpu, x: gpu.buffer(4, "f4"),
    "upload": lambda gpu, x: gpu.copy(gpu.upload(ramp(4, 1)), x),
    "copy_in": lambda gpu, x: gpu.copy_in(x, ramp(4, 1)),
    "copy_in a snapshot": lambda gpu, x: gpu.copy_in(x, ramp(4, 1), copy=True),
    "copy_in a function": lambda gpu, x: gpu.copy_in(x, fill_view),
    "compute": lambda gpu, x: bump(gpu, x),
    "compute indirectly": lambda gpu, x: gpu.compute(
        add_one(data=x), workgroups=gpu.upload(np.ones(3, "u4"))
    ),
    "copy_out": lambda gpu, x: gpu.copy_out(x).result(PATIENCE),
    "copy_out to an array": lambda gpu, x: gpu.copy_out(x, np.empty(8, "f4")[::2]),
    "copy_out to a function": lambda gpu, x: gpu.copy_out(x, np.sum),
    "map_tiles": lambda gpu, x: gpu.map_tiles(lambda tile, y: y, ramp(4), chunks=2).result(PATIENCE),
    "fill": lambda gpu, x: gpu.fill(x[1:2], 1),
    "free": lambda gpu, x: gpu.free(doubled(gpu, x)),
    "host": lambda gpu, x: gpu.copy_in(x, a := ramp(4), after=gpu.host(np.add, gpu.copy_out(x), 1, a)),
    "room": lambda gpu, x: (bump(gpu, x), gpu.room(0).result(PATIENCE)),
    "wait_sync": lambda gpu, x: (bump(gpu, x), gpu.wait_sync(PATIENCE)),
    "run a plan on a buffer": lambda gpu, x: gpu.run(PLAN, {"x": x}).result(PATIENCE),
    "run a plan on an array": lambda gpu, x: gpu.run(PLAN, {"x": ramp(4)}, outputs={"y": x}),
    "questions": lambda gpu, x: (gpu.stats(), gpu.memory(), gpu.devices, gpu.memory_limit, repr(gpu)),
    "an event's questions": lambda gpu, x: ((event := bump(gpu, x)).name, event.done(), repr(event)),
    "map": lambda gpu, x: list(gpu.map(bumped, range(2), ahead=1)),
    "map in any order": lambda gpu, x: list(gpu.map(bumped, range(2), ordered=False)),
    "map a plan": lambda gpu, x: list(gpu.map(PLAN, [{"x": ramp(4)}])),
    "drop a map": lambda gpu, x: next(gpu.map(bumped, range(2))),
}


@action
def scope(gpu, x):
    with gpu.scope() as scope:
        scope.copy_out(doubled(scope, x))


@action
def cancel_a_scope(gpu, x):
    with contextlib.suppress(InterruptedError), gpu.scope() as scope:
        scope.copy_out(doubled(scope, x))
        raise InterruptedError


@action
def time_out(gpu, x):
    with contextlib.suppress(tg.WaitTimeoutError):
        gpu.event().result(0)


@action
def lend(gpu, x):
    with gpu.lend(x) as raw:
        queue = gpu.wgpu_device().queue
        queue.write_buffer(raw, 0, ramp(4, 1))


@action
def trace_each_kernel(gpu, x):
    with gpu.trace(per_kernel=True):
        bump(gpu, x)


@action
def trace(gpu, x):
    with gpu.trace():
        bump(gpu, x)


@action
def leave_a_map(gpu, x):
    with gpu.map(bumped, range(2)) as results:
        next(results)


@action
async def await_an_event(gpu, x):
    await bump(gpu, x)


@action
async def await_a_user_event(gpu, x):
    (event := gpu.event()).set(1)
    assert (event.done(), await event, event.result()) == (True, 1, 1)


@action
async def wait(gpu, x):
    bump(gpu, x)
    await gpu.wait()


@action
async def async_scope(gpu, x):
    async with gpu.scope() as scope:
        scope.copy_out(doubled(scope, x))


@action
async def async_lend(gpu, x):
    async with gpu.lend(x) as raw:
        gpu.wgpu_device().queue.write_buffer(raw, 0, ramp(4, 1))


@action
async def async_trace(gpu, x):
    async with gpu.trace():
        bump(gpu, x)


@action
async def async_map(gpu, x):
    async with gpu.map(bumped, range(2), ahead=1) as results:
        await anext(results)


@action
async def map_an_async_source(gpu, x):
    async def source():
        yield 0

    return [each async for each in gpu.map(bumped, source())]


@pytest.fixture
def gpu(caplog):
    with contextlib.closing(tg.Scheduler(memory_limit="1MiB")) as gpu:
        yield gpu
    assert gpu.stats().device_bytes == 0
    assert not [each for each in caplog.get_records("call") if "crashed" in each.getMessage()]


def assert_works(gpu, traced=False):
    gpu.wait_sync(PATIENCE)
    with gpu.trace() if traced else contextlib.nullcontext():
        assert bumped(gpu, 0).result(PATIENCE).tolist() == NEW


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("name", ACTIONS)
def test_a_method(gpu, name):
    def attempt(interrupt):
        x = gpu.upload(ramp(4))
        interrupt.during(ACTIONS[name], gpu, x)
        assert read(gpu, x).tolist() in (OLD, NEW)
        assert_works(gpu, traced="trace" in name)

    Interrupt(math.inf).during(ACTIONS[name], gpu, gpu.upload(ramp(4)))
    at_every_call(attempt)


def test_the_first_run_of_a_graph(gpu):
    def attempt(interrupt):
        graph = small_graph()
        interrupt.during(gpu.run, graph, {"x": ramp(4)})
        assert gpu.run(graph, {"x": ramp(4)}).result(PATIENCE)["y"].tolist() == NEW
        gpu.wait_sync(PATIENCE)

    at_every_call(attempt)


@pytest.mark.parametrize("how", ["set", "fail"])
def test_completing_a_user_event(gpu, how):
    def attempt(interrupt):
        gate = gpu.event()
        event = gpu.host(str, gate)
        interrupt.during(getattr(gate, how), KeyError("first"))
        try:
            gate.set("second")
        except tg.UsageError:
            expected = "'first'" if how == "set" else tg.NodeError
        else:
            expected = "second"
        try:
            assert event.result(PATIENCE) == expected
        except tg.NodeError:
            assert expected is tg.NodeError
        assert_works(gpu)

    at_every_call(attempt)


def test_a_failure_is_raised_again_after_an_interrupted_result(gpu):
    def attempt(interrupt):
        event = gpu.host(explode)
        with contextlib.suppress(tg.NodeError):
            interrupt.during(event.result, PATIENCE)
        with pytest.raises(tg.NodeError, match="boom"):
            event.result(PATIENCE)
        assert_works(gpu)

    at_every_call(attempt)


def test_a_failure_is_not_lost_by_an_interrupted_wait(gpu):
    def attempt(interrupt):
        gpu.host(explode)
        with pytest.raises(tg.NodeError, match="boom"):
            interrupt.during(gpu.wait_sync, PATIENCE)
            gpu.wait_sync(PATIENCE)
        assert_works(gpu)

    at_every_call(attempt)


def test_a_loan_that_is_still_referred_to_comes_back(gpu):
    def borrow(loan):
        with loan:
            pass

    def attempt(interrupt):
        loan = gpu.lend(x := gpu.upload(ramp(4)))
        interrupt.during(borrow, loan)
        if str(interrupt.place).startswith("Loan.__exit__"):
            del loan  # nothing can guard the very start of `__exit__`
        assert gpu.copy_out(x).result(PATIENCE / 10).tolist() == OLD

    at_every_call(attempt)


@pytest.mark.parametrize("how", ["with", "map"])
def test_a_scope_that_is_interrupted_does_not_keep_its_memory(gpu, how):
    def use(scope, _):
        return scope.fill(kept.setdefault("x", scope.buffer(4, "f4", name="kept")), 1)

    def run():
        if how == "map":
            return list(gpu.map(use, [0]))
        with gpu.scope() as scope:
            return use(scope, 0)

    def attempt(interrupt):
        interrupt.during(run)
        kept.clear()
        gpu.wait_sync(PATIENCE)
        assert "kept" not in str(gpu.memory()) or "__del__" in str(interrupt.place)

    kept = {}
    at_every_call(attempt)


def test_adopting(gpu):
    device = gpu.wgpu_device()
    usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST

    def attempt(interrupt):
        raw = device.create_buffer_with_data(data=ramp(4), usage=usage)
        gate, first = gpu.event(), gpu.adopt(raw, 4, "f4")
        bump(gpu, first, after=gate)
        gpu.free(first)
        adopted = interrupt.during(gpu.adopt, raw, 4, "f4") or gpu.adopt(raw, 4, "f4")
        event = gpu.copy_out(adopted)
        with contextlib.suppress(tg.WaitTimeoutError):
            event.result(0.002)
        gate.set()
        assert event.result(PATIENCE).tolist() == NEW

    at_every_call(attempt)


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("taskgraph")}


def leave(gpu):
    with gpu:
        pass


async def leave_async(gpu):
    async with gpu:
        pass


@pytest.mark.parametrize("close", [tg.Scheduler.close, leave, leave_async])
def test_closing(close):
    device, before = plain_device(), own_threads()

    def attempt(interrupt):
        gpu = tg.Scheduler(device)
        event = gpu.copy_out(gpu.upload(ramp(4)))
        interrupt.during(close, gpu)
        gpu.close()
        assert gpu.stats().device_bytes == 0
        with contextlib.suppress(tg.Cancelled):
            assert event.result(PATIENCE).tolist() == OLD
        assert eventually(lambda: own_threads() <= before)

    at_every_call(attempt)


def test_opening():
    device, before = plain_device(), own_threads()

    def attempt(interrupt):
        if (gpu := interrupt.during(tg.Scheduler, device)) is not None:
            gpu.close()
        for thread in own_threads() - before:
            thread.join(PATIENCE / 10)
        assert not own_threads() - before

    at_every_call(attempt)
    with tg.Scheduler(device) as gpu:
        assert_works(gpu)
