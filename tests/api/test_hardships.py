"""Finalizers, late errors and a host that runs short: nothing hangs, and no error or data is lost."""

import contextlib
import ctypes
import sysconfig
import threading
import time

import anyio
import numpy as np
import pytest

import taskgraph as tg
from tests.api.support import MOMENT, PATIENCE, Blocker, KiB, doubled, eventually, noise, ramp, read

pytestmark = pytest.mark.timeout(2 * PATIENCE)


class Closer:
    """Closes a scheduler when its last reference goes."""

    def __init__(self, gpu, outcomes):
        self._gpu, self._outcomes = gpu, outcomes

    def __call__(self, *arguments):
        return 42

    def __del__(self):
        try:
            self._outcomes.append(self._gpu.close())
        except Exception as error:
            self._outcomes.append(error)


@pytest.mark.parametrize("held_as", ["argument", "step", "transfer function"])
def test_a_node_holds_the_last_reference_to_what_closes_the_scheduler(held_as):
    gpu, outcomes = tg.Scheduler(), []
    gate = gpu.event()
    if held_as == "argument":
        event = gpu.host(lambda closer: 42, Closer(gpu, outcomes), after=gate)
    elif held_as == "step":
        event = gpu.host(Closer(gpu, outcomes), after=gate)
    else:
        event = gpu.copy_out(gpu.upload(ramp(4)), Closer(gpu, outcomes), after=gate)
    gate.set()
    assert event.result(PATIENCE) == 42
    assert eventually(lambda: outcomes) == [None]
    assert eventually(lambda: gpu.stats().device_bytes == 0)
    gpu.close()


def logged(caplog, error):
    records = [each for each in caplog.records if each.name == "taskgraph" and each.exc_info]
    return [each for each in records if error in (each.exc_info[1], each.exc_info[1].__cause__)]


@pytest.mark.parametrize("verb", ["copy_in", "copy_out", "host"])
def test_a_function_that_raises_after_it_was_cancelled_is_logged_once(caplog, verb):
    entered, error = threading.Event(), OSError("the disk is full")

    def function(*view):
        entered.set()
        assert eventually(witness.done)
        raise error

    with tg.Scheduler() as gpu:
        with contextlib.suppress(InterruptedError), gpu.scope() as scope:
            witness = scope.host(int, after=scope.event())
            event = getattr(scope, verb)(*[scope.upload(ramp(4))] * (verb != "host"), function)
            assert entered.wait(PATIENCE)
            raise InterruptedError
        assert eventually(lambda: logged(caplog, error))
    assert len(logged(caplog, error)) == 1
    with pytest.raises(tg.Cancelled):
        event.result(PATIENCE)


def test_a_cancelled_step_that_raises_after_the_scheduler_has_closed_is_logged(caplog):
    blocker, threads, error = Blocker(), [], OSError("the disk is full")

    def step():
        threads.append(threading.current_thread())
        blocker()
        raise error

    with contextlib.suppress(InterruptedError), tg.Scheduler() as gpu:
        gpu.host(step)
        assert blocker.entered.wait(PATIENCE)
        raise InterruptedError
    blocker.released.set()
    threads[0].join(PATIENCE)
    assert len(logged(caplog, error)) == 1


@pytest.mark.anyio
async def test_an_async_step_that_raises_as_it_is_cancelled_is_logged(scheduler, caplog):
    entered, error = anyio.Event(), OSError("the disk is full")

    async def step():
        entered.set()
        try:
            await anyio.sleep_forever()
        finally:
            raise error

    with contextlib.suppress(InterruptedError):
        async with scheduler.scope() as scope:
            scope.host(step)
            await entered.wait()
            raise InterruptedError
    assert len(await anyio.to_thread.run_sync(eventually, lambda: logged(caplog, error))) == 1


@pytest.mark.parametrize("spill", [False, True])
def test_a_node_waits_for_memory_that_another_thread_has_on_loan(spill):
    data, blocker = noise(0, 600 * KiB), Blocker()

    def borrow():
        buffer = gpu.upload(noise(1, 600 * KiB))
        with gpu.lend(buffer):
            gpu.free(buffer)
            blocker()

    with tg.Scheduler(memory_limit="1MiB", spill=spill) as gpu:
        (borrower := threading.Thread(target=borrow)).start()
        try:
            assert blocker.entered.wait(PATIENCE)
            event = gpu.copy_out(gpu.upload(data))
            with pytest.raises(tg.WaitTimeoutError):
                event.result(0.5)
        finally:
            blocker.released.set()
            borrower.join()
        np.testing.assert_array_equal(event.result(PATIENCE), data)


def test_a_borrower_that_waits_for_the_memory_that_it_holds_gets_an_error():
    with tg.Scheduler(memory_limit="1MiB") as gpu, gpu.lend(gpu.buffer(600 * KiB, "u1")):
        event = gpu.fill(gpu.buffer(600 * KiB, "u1"), 1)
        with pytest.raises(tg.MemoryLimitError):
            event.result(PATIENCE)


@pytest.mark.parametrize("rows", [2, 65, 300])
def test_the_last_row_runs_while_all_others_wait_for_events_of_their_own(scheduler, rows):
    buffer, gates = scheduler.buffer((rows, 4), "f4"), [scheduler.event() for _ in range(rows)]
    events = [scheduler.copy_in(buffer[row], ramp(4, 4 * row), after=gates[row]) for row in range(rows)]
    gates.pop().set()
    try:
        np.testing.assert_array_equal(read(scheduler, buffer[-1]), ramp(4, 4 * rows - 4))
        assert not any(event.done() for event in events[:-1])
    finally:
        for gate in gates:
            gate.set()
    np.testing.assert_array_equal(read(scheduler, buffer).ravel(), ramp(4 * rows))


def test_steps_queue_when_no_more_threads_can_be_started(scheduler, monkeypatch):
    refusals, blocker = [], Blocker()

    def refuse(thread):
        refusals.append(thread)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    events = [scheduler.host(lambda number: blocker() or number**2, number) for number in range(400)]
    fetched = scheduler.copy_out(scheduler.upload(ramp(4)), np.sum)
    try:
        assert eventually(lambda: refusals)
        np.testing.assert_array_equal(read(scheduler, scheduler.upload(ramp(9))), ramp(9))
        with pytest.raises(tg.WaitTimeoutError):
            events[-1].result(MOMENT)
    finally:
        blocker.released.set()
    assert [event.result(PATIENCE) for event in events] == [number**2 for number in range(400)]
    assert fetched.result(PATIENCE) == 6


@pytest.mark.parametrize("spills_allowed", [0, 1])
@pytest.mark.parametrize("waves", [False, True])
def test_a_host_that_is_full_during_a_spill_fails_only_the_node_that_needed_room(
    monkeypatch, waves, spills_allowed
):
    arrays, empty, asked = [noise(seed, 250 * KiB) for seed in range(3)], np.empty, []

    def scarce(shape, *arguments, **options):
        if np.prod(shape) >= 250 * KiB:
            asked.append(shape)
            if len(asked) > spills_allowed:
                raise MemoryError
        return empty(shape, *arguments, **options)

    with tg.Scheduler(memory_limit="1MiB", waves=waves) as gpu:
        buffers, large = [gpu.upload(array) for array in arrays], gpu.buffer(700 * KiB, "u1")
        gpu.wait_sync(PATIENCE)
        with monkeypatch.context() as patch:
            patch.setattr(np, "empty", scarce)
            gpu.fill(large, 1)
            with pytest.raises(tg.MemoryLimitError, match=r"fill.*host has run out"):
                gpu.wait_sync(PATIENCE)
        gpu.fill(large, 2)
        for buffer, array in zip(buffers, arrays, strict=True):
            np.testing.assert_array_equal(read(gpu, buffer), array)
        assert (read(gpu, large) == 2).all()


@pytest.mark.skipif(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="it pauses by holding the GIL")
def test_a_pause_of_the_whole_process_does_not_use_up_the_wait_for_other_scopes_memory():
    pause_with_the_gil = ctypes.PyDLL(None).usleep
    with tg.Scheduler(memory_limit="1MiB", spill=False) as gpu, gpu.scope() as second:
        with gpu.scope() as first:
            first.fill(held := first.buffer(150_000, "f4"), 1).result(PATIENCE)
            second.fill(wanted := second.buffer(held.shape, "f4"), 2)
            time.sleep(0.01)
            pause_with_the_gil(400_000)
            time.sleep(0.01)
        assert (read(second, wanted) == 2).all()


def test_scopes_that_wait_for_memory_do_not_all_start_and_each_get_a_part_of_it():
    with tg.Scheduler(memory_limit="1MiB", spill=False) as gpu, contextlib.ExitStack() as requests:
        with gpu.scope() as first:
            first.fill(held := first.buffer(768 * KiB, "u1"), 1).result(PATIENCE)
            results = []
            for number in range(20):
                scope = requests.enter_context(gpu.scope())
                results.append(scope.copy_out(doubled(scope, scope.upload(ramp(16 * KiB, number)))))
            time.sleep(0.02)
            first.free(held)
        for number, result in enumerate(results):
            assert np.array_equal(result.result(PATIENCE), 2 * ramp(16 * KiB, number))


def test_a_cancelled_scope_does_not_wait_for_its_free_of_a_buffer_that_others_still_need(scheduler):
    gate, x = scheduler.event(), scheduler.buffer(4, "f4")
    filled = scheduler.fill(x, 1, after=gate)
    with pytest.raises(InterruptedError), scheduler.scope() as scope:
        scope.free(x)
        raise InterruptedError
    assert not filled.done()
    gate.set()
    filled.result(PATIENCE)


@pytest.mark.anyio
@pytest.mark.parametrize("between", ["a failed node", "many readers"])
async def test_a_wait_that_blocks_a_steps_loop_is_noticed_through(scheduler, between):
    x, step = scheduler.buffer(4, "f4"), scheduler.host(anyio.sleep, 4 * MOMENT, name="slow")
    if between == "a failed node":
        scheduler.fill(x, 1, after=step)
        failed = scheduler.fill(x, 2, after=(gate := scheduler.event()))
        gate.fail(RuntimeError("boom"))
        with pytest.raises(tg.NodeError):
            failed.result(PATIENCE)
    else:
        for _ in range(100):
            scheduler.copy_out(x, after=step)
    last = scheduler.fill(x[:2], 3)
    with pytest.raises(tg.WaitTimeoutError, match="waits for host node 'slow'"):
        last.result(MOMENT / 2)
    with pytest.raises(tg.UsageError, match="blocks the event loop"):
        last.result()
    await last


def test_a_step_gets_what_a_runs_output_function_returned(scheduler):
    graph = tg.Graph()
    graph.copy_out(graph.upload(ramp(4)), graph.output("y"))
    run = scheduler.run(graph, outputs={"y": lambda view: float(view.sum())})
    assert scheduler.host(dict, run).result(PATIENCE) == {"y": 6.0}
