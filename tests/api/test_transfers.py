"""Host arrays of any layout, and transfer functions."""

import array
import io
import random
import time
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from tests.api.support import (
    MOMENT,
    PATIENCE,
    Blocker,
    KiB,
    MiB,
    bump,
    eventually,
    explode,
    noise,
    ramp,
    read,
)
from tests.host.random_arrays import (
    addresses,
    field_bytes,
    host_dtype,
    random_array,
    random_dtype,
    random_shape,
)


@pytest.mark.parametrize("seed", range(3))
def test_random_arrays_go_there_and_back(gpu, seed):
    rng = random.Random(seed)
    for _ in range(40):
        dtype, shape = random_dtype(rng), random_shape(rng, 4)
        source = random_array(rng, shape, host_dtype(rng, dtype), broadcast=True)
        target = random_array(rng, shape, host_dtype(rng, dtype))
        before = target.base.copy()
        x = gpu.buffer(shape, dtype)
        gpu.copy_in(x, source, copy=rng.random() < 0.3)
        assert gpu.copy_out(x, target).result() is target
        assert field_bytes(target) == field_bytes(read(gpu, x)) == field_bytes(source)
        changed = target.base.ctypes.data + np.flatnonzero(target.base != before)
        assert set(changed.tolist()) <= addresses(target)


@pytest.mark.parametrize("waves", [False, True])
def test_random_arrays_in_many_pieces(waves):
    rng = random.Random(waves)
    with tg.Scheduler(memory_limit="1MiB", waves=waves) as gpu:
        for _ in range(10):
            dtype, rows, columns = random_dtype(rng, 1), rng.randint(2, 40), rng.randint(1, 5)
            shape = (rows, 600 * KiB // (rows * columns * dtype.itemsize), columns)
            source, target = (random_array(rng, shape, host_dtype(rng, dtype)) for _ in range(2))
            x = gpu.buffer(shape, dtype)
            gpu.copy_in(x, source)
            gpu.copy_out(x, target).result()
            assert field_bytes(target) == field_bytes(source)


class Wrapper:
    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        return self.data


@pytest.mark.parametrize(
    "source",
    [[1, 2], (1.0, 2), range(1, 3), array.array("f", [1, 2]), ramp(2, 1).tobytes(), Wrapper(ramp(2, 1))],
    ids=lambda source: type(source).__name__,
)
def test_sources_that_are_not_arrays(scheduler, source):
    x = scheduler.buffer(2, "f4")
    scheduler.copy_in(x, source)
    assert read(scheduler, x).tolist() == [1, 2]


@pytest.mark.parametrize(
    "target", [bytearray(8), array.array("f", [0, 0]), Wrapper(ramp(2))], ids=lambda t: type(t).__name__
)
def test_targets_that_are_not_arrays(scheduler, target):
    assert scheduler.copy_out(scheduler.upload(ramp(2, 5)), target).result() is target
    assert np.asarray(target).tobytes() == ramp(2, 5).tobytes()


def test_a_new_result_belongs_to_the_caller():
    with tg.Scheduler() as gpu:
        first = read(gpu, gpu.upload(ramp(100)))
        read(gpu, gpu.upload(-ramp(100)))
    assert first.flags.writeable and first.flags.owndata
    assert_array_equal(first, ramp(100))


def test_strided_arrays_need_no_full_size_temporary(scheduler):
    source = np.arange(4 * MiB, dtype=">f4").reshape(2048, 2048).T
    target = np.zeros((2048, 4096), "f4")[::-1, ::2]
    tracemalloc.start()
    try:
        scheduler.copy_out(scheduler.upload(source), target).result()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < source.nbytes / 4
    assert np.array_equal(target, source)


@pytest.mark.parametrize(
    ("one", "other"),
    [(np.s_[:, :4], np.s_[:, 4:]), (np.s_[:, ::2], np.s_[:, 1::2])],
    ids=["tiles", "columns"],
)
def test_neighbouring_parts_of_an_image_do_not_wait_for_each_other(scheduler, one, other):
    image, gate, x = np.zeros((8, 8), "f4"), scheduler.event(), scheduler.upload(np.ones((8, 4), "f4"))
    scheduler.copy_out(x, image[one], after=gate)
    scheduler.copy_out(x, image[other]).result(PATIENCE)
    whole = scheduler.copy_out(scheduler.upload(image))
    assert image.sum() == 32
    gate.set()
    assert whole.result().sum() == 64


def test_writes_to_a_host_array_wait_for_earlier_reads_and_writes(scheduler):
    host, gate, x = ramp(8), scheduler.event(), scheduler.buffer(8, "f4")
    scheduler.copy_in(x, host, after=gate)
    scheduler.copy_out(scheduler.upload(np.full(4, -1, "f4")), host[2:6])
    scheduler.copy_out(scheduler.upload(np.full(4, -2, "f4")), host[::-1][:4])
    time.sleep(MOMENT)
    gate.set()
    scheduler.wait_sync()
    assert_array_equal(read(scheduler, x), ramp(8))
    assert host.tolist() == [0, 1, -1, -1, -2, -2, -2, -2]


def test_finished_nodes_let_go_of_the_callers_arrays(scheduler):
    x, source = scheduler.buffer(MiB, "f4"), ramp(MiB)
    watch, events = weakref.ref(source), [scheduler.copy_in(x, source), scheduler.host(len, source)]
    del source
    assert [event.result() for event in events] == [None, MiB]
    assert eventually(lambda: watch() is None)


@pytest.mark.parametrize("shape", [(), (0,), (5, 5), (100_001,), (3 * MiB, 3)], ids=str)
def test_a_function_is_called_once_with_the_buffers_shape_and_dtype(gpu, shape):
    x, calls = gpu.buffer(shape, "i1"), []
    gpu.fill(x, 9)
    read(gpu, gpu.upload(np.full(shape, 8, "i1")))

    def load(view):
        calls.append((view.shape, view.dtype, view.any()))
        view[...] = 3

    assert gpu.copy_in(x, load).result() is None
    described = gpu.copy_out(x, lambda view: (view.shape, view.dtype, (view != 3).any()))
    assert calls == [described.result()] == [(shape, np.int8, False)]


def test_a_file_streams_through_functions_in_the_order_written(gpu):
    source, sink, gate = io.BytesIO(ramp(200_000).tobytes()), io.BytesIO(), gpu.event()
    for step, count in enumerate([100_000, 1, 49_999, 0, 50_000]):
        x = gpu.buffer(count, "f4")
        gpu.copy_in(x, source.readinto, after=None if step else gate)
        bump(gpu, x)
        gpu.copy_out(x, sink.write)
    gate.set()
    gpu.wait_sync()
    assert sink.getvalue() == ramp(200_000, 1).tobytes()


def test_functions_on_views_that_start_inside_a_word(gpu):
    x = gpu.upload(np.full(11, 9, "u1"))
    gpu.copy_in(x[1:6], io.BytesIO(b"abc").readinto)
    assert gpu.copy_out(x[1:7], bytes).result() == b"abc\0\0\t"
    assert read(gpu, x).tobytes() == b"\tabc\0\0\t\t\t\t\t"


def test_functions_of_one_scope_take_turns_and_others_go_on(scheduler):
    blocker, x = Blocker(), scheduler.upload(ramp(4))
    scheduler.copy_out(x, blocker)
    second = scheduler.copy_out(x, np.sum)
    assert blocker.entered.wait(PATIENCE)
    with scheduler.scope() as scope:
        assert scope.copy_out(x, np.sum).result(PATIENCE) == 6
    assert not second.done()
    blocker.released.set()
    assert second.result() == 6


def test_a_failed_function_does_not_stop_the_next(scheduler):
    x = scheduler.upload(ramp(4))
    failed, total = scheduler.copy_out(x, explode), scheduler.copy_out(x, np.sum)
    assert total.result() == 6
    with pytest.raises(tg.NodeError, match="boom"):
        failed.result()


def test_a_function_that_changes_its_view_does_not_change_the_buffer(scheduler):
    x = scheduler.upload(ramp(4))
    scheduler.copy_out(x, lambda view: view.fill(9))
    assert_array_equal(read(scheduler, x), ramp(4))


def test_a_function_cannot_be_async(scheduler):
    async def load(view):
        view.fill(1)

    with pytest.raises(tg.NodeError, match="cannot be async"):
        scheduler.copy_in(scheduler.buffer(4, "f4"), load).result()


def test_a_function_that_returns_its_data_instead_of_filling_the_view(scheduler):
    with pytest.raises(tg.NodeError, match="fill"):
        scheduler.copy_in(scheduler.buffer(4, "f4"), lambda view: ramp(4)).result()


@pytest.mark.parametrize("waves", [False, True])
@pytest.mark.parametrize("limit", [None, "1MiB"])
def test_kept_views_hold_their_own_data_even_after_close(limit, waves):
    loaded, stored = [], []

    def load(view):
        view.fill(len(loaded))
        loaded.append(view[1:])

    with tg.Scheduler(memory_limit=limit, waves=waves) as gpu:
        for _ in range(20):
            x = gpu.buffer(10_000, "f4")
            gpu.copy_in(x, load)
            bump(gpu, x)
            gpu.copy_out(x, lambda view: stored.append(np.asarray(memoryview(view))))
        gpu.wait_sync(PATIENCE)
    assert [set(view) for view in loaded] == [{n} for n in range(20)]
    assert [set(view) for view in stored] == [{n + 1} for n in range(20)]
    assert gpu.stats().device_bytes > 0
    loaded.clear()
    stored.clear()
    assert eventually(lambda: gpu.stats().device_bytes == 0)


def test_writing_to_a_kept_view_later_changes_nothing(scheduler):
    x, kept = scheduler.buffer(1000, "u1"), []
    scheduler.copy_in(x, kept.append).result()
    y = scheduler.upload(noise(0, 1000))
    kept.pop().fill(7)
    assert not read(scheduler, x).any()
    assert_array_equal(read(scheduler, y), noise(0, 1000))


def test_a_view_kept_by_an_exception_stays_readable():
    def complain(view):
        raise ValueError(view)

    with tg.Scheduler() as gpu:
        with pytest.raises(tg.NodeError) as caught:
            gpu.copy_out(gpu.upload(ramp(100)), complain).result()
        gpu.copy_out(gpu.upload(-ramp(100)), len).result()
    assert_array_equal(caught.value.__cause__.args[0], ramp(100))


@pytest.mark.parametrize("waves", [False, True])
def test_functions_work_with_no_staging_to_spare(waves):
    with tg.Scheduler(memory_limit="1MiB", waves=waves) as gpu:
        x = gpu.buffer(768 * KiB, "u1")
        for count in (1, 100 * KiB, 768 * KiB):
            gpu.copy_in(x[:count], lambda view: view.fill(2))
            gpu.wait_sync(PATIENCE)
            assert gpu.copy_out(x[:count], np.sum).result(PATIENCE) == 2 * count
