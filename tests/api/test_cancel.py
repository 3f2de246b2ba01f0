"""`cancel` drops what is not yet submitted, and `recover` makes what that spoiled readable."""

import _thread
import itertools
import logging
import queue
import signal
import threading

import anyio
import numpy as np
import pytest

import taskgraph as tg
from tests.api.support import (
    MOMENT,
    PATIENCE,
    Blocker,
    KiB,
    bump,
    doubled,
    eventually,
    explode,
    noise,
    ramp,
    read,
)


@pytest.fixture(params=["scheduler", "scope"])
def scope(request, scheduler):
    if request.param == "scheduler":
        yield scheduler
    else:
        with scheduler.scope() as scope:
            yield scope


def assert_dropped(*events):
    for event in events:
        with pytest.raises(tg.Cancelled):
            event.result(PATIENCE)


def assert_spoiled(scope, buffer):
    with pytest.raises(tg.NodeError):
        read(scope, buffer)


def test_every_kind_of_node_is_dropped_and_the_scope_stays_usable(scope):
    gate, called, target = scope.event(), [], np.zeros(4, "f4")
    x, y = scope.upload(ramp(4)), scope.buffer(4, "f4")
    graph = tg.Graph()
    graph.host(called.append, "run")
    scope.wait_sync(PATIENCE)
    events = [
        scope.copy_in(y, ramp(4), after=gate),
        scope.copy_in(y, called.append, after=gate),
        bump(scope, y, after=gate),
        scope.copy(x, y, after=gate),
        scope.fill(y, 1, after=gate),
        scope.copy_out(x, target, after=gate),
        scope.copy_out(x, called.append, after=gate),
        scope.host(called.append, gate),
        scope.run(graph, after=gate),
        scope.gather([gate]),
    ]
    scope.cancel()
    assert all(event.done() for event in events)
    gate.set()
    scope.wait_sync(PATIENCE)
    assert_dropped(*events)
    assert not called and not target.any()
    assert read(scope, doubled(scope, x)).tolist() == [0, 2, 4, 6]


def test_with_nothing_pending_it_changes_nothing(scope):
    scope.cancel()
    finished = scope.copy_out(x := scope.upload(ramp(4)))
    scope.wait_sync(PATIENCE)
    scope.cancel()
    scope.cancel()
    assert finished.result().tolist() == read(scope, x).tolist() == [0, 1, 2, 3]


def test_it_reaches_inner_scopes_but_not_siblings_or_the_parent(scheduler):
    gate = scheduler.event()
    with scheduler.scope() as sibling, scheduler.scope() as outer, outer.scope() as inner:
        own, inside, beside, above = (
            each.copy_out(doubled(each, each.upload(ramp(4)), after=gate))
            for each in (outer, inner, sibling, scheduler)
        )
        outer.cancel()
        gate.set()
        assert_dropped(own, inside)
        for event in beside, above, inner.copy_out(doubled(inner, inner.upload(ramp(4)))):
            assert event.result(PATIENCE).tolist() == [0, 2, 4, 6]


def test_an_earlier_failure_is_still_raised(scope):
    scope.host(explode)
    scope.room(0).result(PATIENCE)
    scope.cancel()
    with pytest.raises(tg.NodeError, match="boom"):
        scope.wait_sync(PATIENCE)


def test_a_free_still_frees(scheduler):
    x = scheduler.upload(ramp(4))
    scheduler.free(x, after=scheduler.event())
    scheduler.cancel()
    scheduler.wait_sync(PATIENCE)
    assert not scheduler.memory()


def test_it_ends_the_wait_of_another_thread(scope):
    scope.host(int, after=scope.event())
    waiter = threading.Thread(target=scope.wait_sync, args=[PATIENCE])
    waiter.start()
    scope.cancel()
    waiter.join(PATIENCE)
    assert not waiter.is_alive()


def test_a_running_step_is_left_to_finish_and_keeps_its_array(scope, caplog):
    blocker, array = Blocker(), np.zeros(4, "f4")

    def step(array):
        blocker()
        array[:] = 7
        raise OSError("too late")

    running = scope.host(step, array)
    assert blocker.entered.wait(PATIENCE)
    scope.cancel()
    assert_dropped(running)
    later = scope.copy_out(scope.upload(ramp(4)), array)
    with pytest.raises(tg.WaitTimeoutError):
        later.result(MOMENT)
    blocker.released.set()
    assert later.result(PATIENCE).tolist() == [0, 1, 2, 3]
    assert eventually(lambda: "too late" in caplog.text)


@pytest.mark.anyio
async def test_an_async_step_is_cancelled(scope):
    entered, left = anyio.Event(), anyio.Event()

    async def step():
        try:
            entered.set()
            await anyio.sleep_forever()
        finally:
            left.set()

    with anyio.fail_after(PATIENCE):
        running = scope.host(step)
        await entered.wait()
        scope.cancel()
        await left.wait()
        with pytest.raises(tg.Cancelled):
            await running
        assert await scope.host(anyio.sleep, 0) is None


@pytest.mark.parametrize("verb", ["copy_in", "copy_out"])
def test_a_transfer_function_under_way_ends_before_its_event_does(scope, verb):
    blocker, called, x = Blocker(), [], scope.upload(ramp(4))
    running, following = getattr(scope, verb)(x, blocker), getattr(scope, verb)(x, called.append)
    assert blocker.entered.wait(PATIENCE)
    scope.cancel()
    assert not running.done()
    blocker.released.set()
    assert_dropped(running, following)
    scope.recover(x)
    assert scope.copy_out(x, np.ndarray.tolist).result(PATIENCE) == [0, 1, 2, 3]
    assert not called


def test_an_open_loan_stays_valid(scheduler, scope):
    x, device = scope.upload(ramp(4)), scheduler.wgpu_device()
    with scope.lend(x) as lent:
        dropped = scope.copy_out(x)
        scope.cancel()
        later = scope.copy_out(x)
        with pytest.raises(tg.WaitTimeoutError):
            later.result(MOMENT)
        device.queue.write_buffer(lent, 0, ramp(4, 10))
        device.queue.submit([])
    assert_dropped(dropped)
    assert later.result(PATIENCE).tolist() == [10, 11, 12, 13]


@pytest.mark.anyio
async def test_a_loan_that_has_yet_to_begin_is_dropped(scheduler):
    x = scheduler.upload(ramp(4))
    await scheduler.wait()
    bump(scheduler, x, after=scheduler.event())

    async def borrow():
        with pytest.raises(tg.Cancelled):
            async with scheduler.lend(x):
                pass

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(borrow)
            await anyio.wait_all_tasks_blocked()
            scheduler.cancel()
        scheduler.recover(x)
        assert (await scheduler.copy_out(x)).tolist() == [0, 1, 2, 3]
        await scheduler.wait()


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("return_exceptions", [False, True])
def test_it_ends_a_stream(scheduler, scope, ordered, return_exceptions):
    def function(item, number):
        return item.copy_out(item.upload(ramp(1, number)), np.sum, after=item.event() if number else None)

    results = scope.map(function, itertools.count(), ordered=ordered, return_exceptions=return_exceptions)
    assert next(results) == 0
    scope.cancel()
    with pytest.raises(tg.Cancelled):
        next(results)
    assert list(results) == []
    assert not scheduler.memory()


def test_it_ends_a_stream_whose_consumer_is_behind(scope):
    """Whether a stream ends must not depend on how far the device has got."""
    results = scope.map(lambda item, number: item.host(int, number), range(100), ahead=4)
    assert next(results) == 0
    scope.wait_sync(PATIENCE)
    scope.cancel()
    with pytest.raises(tg.Cancelled):
        list(results)


def test_it_ends_map_tiles(scheduler, scope):
    blocker, regions, target = Blocker(), [], np.zeros(400, "f4")

    def function(tile, x):
        regions.append(tile.region)
        return doubled(tile, x, after=tile.host(blocker))

    tiles = scope.map_tiles(function, ramp(400), target, chunks=4)
    assert blocker.entered.wait(PATIENCE)
    scope.cancel()
    blocker.released.set()
    assert_dropped(tiles)
    scope.wait_sync(PATIENCE)
    assert len(regions) < 100 and not target.any() and not scheduler.memory()
    assert (scope.map_tiles(doubled, ramp(400), target, chunks=100).result(PATIENCE) == 2 * ramp(400)).all()


@pytest.mark.parametrize("caller", ["step", "upload", "download", "callback", "tile"])
def test_it_can_be_called_from_the_schedulers_own_threads(scope, caller):
    returned, x = queue.SimpleQueue(), scope.buffer(4, "f4")
    stuck = scope.host(int, after=scope.event())

    def cancel(*_):
        returned.put(scope.cancel())

    {
        "step": lambda: scope.host(cancel),
        "upload": lambda: scope.copy_in(x, cancel),
        "download": lambda: scope.copy_out(x, cancel),
        "callback": lambda: scope.host(int).add_done_callback(cancel),
        "tile": lambda: scope.map_tiles(cancel, ramp(8), chunks=2),
    }[caller]()
    assert returned.get(timeout=PATIENCE) is None
    assert_dropped(stuck)
    scope.wait_sync(PATIENCE)
    assert read(scope, scope.upload(ramp(2))).tolist() == [0, 1]


def test_after_the_end_it_does_nothing(caplog):
    with tg.Scheduler() as gpu:
        with gpu.scope() as left:
            finished = left.host(int, "7")
        other = gpu.host(int, gate := gpu.event())
        left.cancel()
        gate.set("8")
    gpu.cancel()
    left.cancel()
    assert (finished.result(), other.result()) == (7, 8)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_after_ctrl_c_the_state_is_that_of_the_kernels_that_ran(gpu, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    request.addfinalizer(gpu.cancel)  # or a failure here would leave the fixture waiting for the event
    x = gpu.upload(np.zeros(16 * KiB, "f4"))
    bump(gpu, x).result(PATIENCE)
    steps = [bump(gpu, x) for _ in range(1500)]
    steps.append(bump(gpu, x, after=gpu.event()))
    with pytest.raises(KeyboardInterrupt):
        gpu.host(_thread.interrupt_main, after=steps[20])
        gpu.wait_sync(PATIENCE)
    gpu.cancel()
    gpu.recover(x)
    ran = [succeeded(step) for step in steps]
    assert ran == sorted(ran, reverse=True) and not ran[-1]
    assert (read(gpu, x) == 1 + sum(ran)).all()


def succeeded(event):
    try:
        event.result(PATIENCE)
    except tg.Cancelled:
        return False
    return True


def test_a_cancel_beside_a_busy_sibling_leaves_its_results_right(gpu):
    with gpu.scope() as dropped, gpu.scope() as kept:
        x, y = dropped.upload(ramp(4 * KiB)), kept.upload(ramp(4 * KiB))
        gpu.wait_sync(PATIENCE)
        steps = []
        for _ in range(5):
            for _ in range(100):
                steps.append(bump(dropped, x))
                bump(kept, y)
            dropped.cancel()
            dropped.recover(x)
        assert (read(kept, y) == ramp(4 * KiB, 500)).all()
        assert (read(dropped, x) == ramp(4 * KiB, sum(map(succeeded, steps)))).all()


@pytest.mark.parametrize("ending", ["cancel", "failure"])
@pytest.mark.parametrize("verb", ["compute", "copy_in", "function", "copy", "fill"])
def test_recover_gives_what_the_nodes_that_ran_left(gpu, verb, ending):
    x, other, gate = gpu.upload(ramp(64)), gpu.upload(ramp(64, 100)), gpu.event()
    bump(gpu, x).result(PATIENCE)
    lost = {
        "compute": lambda: bump(gpu, x, after=gate),
        "copy_in": lambda: gpu.copy_in(x, ramp(64, 100), after=gate),
        "function": lambda: gpu.copy_in(x, lambda view: view.fill(100), after=gate),
        "copy": lambda: gpu.copy(other, x, after=gate),
        "fill": lambda: gpu.fill(x, 100, after=gate),
    }[verb]()
    gpu.cancel() if ending == "cancel" else gate.fail(RuntimeError("boom"))
    with pytest.raises(tg.TaskGraphError):
        lost.result(PATIENCE)
    assert_spoiled(gpu, x)
    assert gpu.recover(x).result(PATIENCE) is None
    bump(gpu, x)
    assert (read(gpu, x) == ramp(64, 2)).all()


def half_then_raise(view):
    view[: len(view) // 2] = 5
    raise OSError("the disk is gone")


def test_recover_takes_its_place_in_the_order_and_hides_no_failure(gpu):
    x = gpu.upload(ramp(64))
    gpu.copy_in(x, half_then_raise, after=(gate := gpu.event()))
    bump(gpu, x)
    gpu.recover(x)
    bump(gpu, x)
    result = gpu.copy_out(x)
    gate.set()
    assert (result.result(PATIENCE) == ramp(64, 1)).all()
    with pytest.raises(tg.NodeError, match="disk is gone"):
        gpu.wait_sync(PATIENCE)


@pytest.mark.parametrize("nbytes", [256, 256 * KiB])
@pytest.mark.parametrize("how", ["dropped", "dropped at once", "raised", "changed source"])
def test_a_new_buffer_that_was_never_written_recovers_as_zeros(gpu, how, nbytes):
    for seed in range(3):
        with gpu.scope() as earlier:
            read(earlier, earlier.upload(noise(seed, nbytes)))
        with gpu.scope() as scope:
            x, source, gate = scope.buffer(nbytes, "u1"), np.full(nbytes, 5, "u1"), scope.event()
            given = half_then_raise if how == "raised" else source
            upload = scope.copy_in(x, given, after=None if how == "dropped at once" else gate)
            if how.startswith("dropped"):
                scope.cancel()
            else:
                source[:] = 6
                gate.set()
            try:
                upload.result(PATIENCE)
            except tg.TaskGraphError:
                expected = 0
            else:
                assert how == "dropped at once"
                expected = 5
            scope.recover(x)
            assert (read(scope, x) == expected).all()


@pytest.mark.parametrize(
    "old",
    [0, 1],
)
def test_an_upload_of_many_pieces_counts_as_run_or_as_not_run(old):
    with tg.Scheduler(memory_limit="4MiB") as gpu:
        for round in range(12):
            with gpu.scope() as earlier:
                earlier.fill(earlier.buffer(3072 * KiB, "u1"), 9)
            with gpu.scope() as scope:
                x = scope.buffer(3072 * KiB, "u1")
                if old:
                    scope.fill(x, old).result(PATIENCE)
                upload = scope.copy_in(x, np.full(x.size, 5, "u1"))
                for _ in range(round % 3):
                    scope.ping().result(PATIENCE)
                scope.cancel()
                scope.recover(x)
                assert (read(scope, x) == (5 if succeeded(upload) else old)).all()


def test_recovering_a_view_leaves_the_rest_spoiled(scheduler):
    x = scheduler.upload(expected := ramp(256).reshape(4, 64))
    scheduler.wait_sync(PATIENCE)
    bump(scheduler, x, after=scheduler.event())
    scheduler.cancel()
    scheduler.recover(x[1])
    assert (read(scheduler, x[1]) == expected[1]).all()
    assert_spoiled(scheduler, x[2])
    scheduler.recover(x[2:, ::2])
    assert (read(scheduler, x[2:, ::2]) == expected[2:, ::2]).all()
    assert_spoiled(scheduler, x[0])
    scheduler.recover(x.reshape(-1).view("u4"))
    assert (read(scheduler, x) == expected).all()


def test_recover_leaves_sound_new_and_empty_buffers_as_they_are(scope):
    buffers = scope.upload(ramp(2)), scope.buffer(2, "f4"), scope.buffer(0, "f4")
    for buffer in buffers:
        scope.recover(buffer)
    assert [read(scope, buffer).tolist() for buffer in buffers] == [[0, 1], [0, 0], []]


def test_a_request_that_timed_out_can_be_recovered_from_outside(scheduler):
    counts = scheduler.upload(ramp(4))
    with pytest.raises(tg.WaitTimeoutError), scheduler.scope() as request:
        bump(request, counts).result(PATIENCE)
        bump(request, counts, after=request.event()).result(0)
    assert_spoiled(scheduler, counts)
    scheduler.recover(counts)
    with scheduler.scope() as request:
        assert read(request, counts).tolist() == [1, 2, 3, 4]


def test_recover_refuses_what_is_no_live_buffer(scheduler):
    scheduler.free(freed := scheduler.buffer(4, "f4"))
    for wrong in freed, ramp(4), None, tg.Graph().buffer(4, "f4"):
        with pytest.raises(tg.UsageError):
            scheduler.recover(wrong)
