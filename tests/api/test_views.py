"""Views in several dimensions, against NumPy's."""

import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from tests.api.support import KiB, MiB, bump, doubled, explode, kernel, noise, out, ramp, read
from tests.random_views import DTYPES, random_array, random_key, random_shape, same_shaped_keys

invert = kernel("if i < arrayLength(&out) { out[i] = ~out[i]; }", out())


def same(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.tobytes() == expected.tobytes()


def test_chains_of_views_are_those_of_numpy(scheduler):
    rng, refused = random.Random(0), 0
    for seed in range(300):
        array = random_array(seed, random_shape(rng, 400), rng.choice(DTYPES))
        view = scheduler.upload(array)
        for _ in range(3):
            divisors = [n for n in range(1, 7) if array.size % n == 0]
            key, shape = random_key(rng, array.shape), rng.sample([-1, 1, rng.choice(divisors)], 3)
            dtype = rng.choice(DTYPES)
            take = rng.choice([lambda a: a[key], lambda a: a.reshape(shape), lambda a: a.view(dtype)])  # noqa: B023
            try:
                taken = take(array)
            except ValueError:
                taken = None
            if taken is None or (taken.size and not np.may_share_memory(taken, array)):
                refused += 1
                with pytest.raises(tg.UsageError):
                    take(view)
            else:
                array, view = taken, take(view)
        assert (view.ndim, view.nbytes, view.contiguous) == (
            array.ndim,
            array.nbytes,
            array.flags.c_contiguous,
        )
        same(read(scheduler, view), array)
    assert 20 < refused < 300


def test_length_truth_and_base(scheduler):
    x = scheduler.buffer((0, 3), "f4")
    assert len(x) == 0 and x and x.base is None and x[:, 1:].reshape(2, 0).base is x
    with pytest.raises(TypeError):
        len(scheduler.buffer((), "f4"))


@pytest.mark.parametrize(("limit", "elements"), [(None, 3000), ("1MiB", 40_000)])
@pytest.mark.parametrize("waves", [False, True])
def test_random_programs_on_views_equal_numpy(limit, elements, waves):
    rng = random.Random(elements + waves)
    with tg.Scheduler(memory_limit=limit, waves=waves) as gpu:
        for seed in range(12):
            shape, dtype = random_shape(rng, elements), rng.choice(DTYPES[:4])
            arrays = [random_array(3 * seed + i, shape, dtype) for i in range(3)]
            buffers, reads = [gpu.upload(array, copy=True) for array in arrays], []
            for step in range(12):
                one, other, key = rng.randrange(3), rng.randrange(3), random_key(rng, shape)
                part, view = arrays[one][key], buffers[one][key]
                data = random_array(step, part.shape, dtype)
                match rng.randrange(6):
                    case 0:
                        gpu.copy_in(view, rng.choice([data, lambda to, data=data: np.copyto(to, data)]))
                        part[...] = data
                    case 1:
                        reads.append((gpu.copy_out(view, rng.choice([None, np.copy])), part.copy()))
                    case 2:
                        block = random_array(step, part.shape[-1:] if part.size < 999 else (), dtype)
                        gpu.fill(view, block)
                        part[...] = block
                    case _:
                        here, there = same_shaped_keys(rng, shape)
                        gpu.copy(buffers[other][there], buffers[one][here])
                        arrays[one][here] = arrays[other][there].copy()
            for event, expected in [*reads, *zip(map(gpu.copy_out, buffers), arrays, strict=True)]:
                same(event.result(), expected)
    assert limit is None or gpu.stats().peak_device_bytes <= MiB


def test_one_plane_of_a_stack_in_a_kernel(gpu):
    stack = ramp(3 * 33 * 33).reshape(3, 33, 33)
    x = gpu.upload(stack, copy=True)
    bump(gpu, x[1])
    stack[1] += 1
    assert_array_equal(read(gpu, doubled(gpu, x[2])), 2 * stack[2])
    assert_array_equal(read(gpu, x), stack)


@pytest.mark.parametrize("part", [np.s_[:6], np.s_[1:2], np.s_[3:261], np.s_[256:], np.s_[257:]], ids=str)
def test_a_kernel_changes_only_the_bytes_of_its_view(scheduler, part):
    array = noise(0, 299)
    x = scheduler.upload(array, copy=True)
    scheduler.compute(invert(out=x[part]), threads=100)
    array[part] = ~array[part]
    same(read(scheduler, x), array)


def test_the_rest_of_a_views_last_word_reads_as_zero(scheduler):
    words = kernel("out[0] = a[0];", out(), "<storage> a: array<u32>")
    x, result = scheduler.upload(np.full(9, 255, "u1")), scheduler.buffer(1, "u4")
    scheduler.compute(words(a=x[1:5], out=result), threads=1)  # leaves ones in the block to be used next
    scheduler.compute(words(a=x[1:2], out=result), threads=1)
    assert read(scheduler, result)[0] == 255


def test_an_unaligned_view_as_a_uniform_and_in_a_checked_kernel(scheduler):
    put = kernel("out[i] = value;", out("f32"), "<uniform> value: f32", size=1, checked=True)
    x, values = scheduler.buffer(4, "f4"), scheduler.upload(ramp(9))
    scheduler.compute(put(out=x[1:3], value=values[7]), threads=2)
    assert read(scheduler, x).tolist() == [0, 7, 7, 0]
    with pytest.raises(tg.NodeError, match="index 2"):
        scheduler.compute(put(out=x[1:3], value=values[7]), threads=3).result()


def test_views_in_a_pickled_plan_that_is_given_an_unaligned_buffer(gpu):
    g = tg.Graph()
    x = g.input("x", (5, 7), "f4")
    bump(g, x[1])
    g.fill(x[:, 0], -1)
    g.copy(x[:2, 1::2], x[3:, 2::2])
    g.copy_out(x[::2, 1:], g.output("y"))
    stack = ramp(70).reshape(2, 5, 7)
    given = gpu.upload(stack, copy=True)
    result = gpu.run(pickle.loads(pickle.dumps(g.compile())), {"x": given[1]}).result()
    plane = stack[1]
    plane[1] += 1
    plane[:, 0] = -1
    plane[3:, 2::2] = plane[:2, 1::2]
    assert_array_equal(result["y"], plane[::2, 1:])
    assert_array_equal(read(gpu, given), stack)
    with pytest.raises(tg.UsageError, match=r"'x'.*gaps"):
        gpu.run(g, {"x": gpu.buffer((5, 8), "f4")[:, 1:]})


def test_a_view_with_gaps_needs_little_room_beside_its_buffer():
    array = noise(1, 700 * KiB).reshape(700, KiB)
    with tg.Scheduler(memory_limit="1MiB", spill=False) as gpu:
        x = gpu.upload(array, copy=True)
        gpu.copy_in(x[:, 1:], array[::-1, :-1], copy=True)
        gpu.copy(x[:-1, 2:], x[1:, :-2])
        array[:, 1:] = array[::-1, :-1].copy()
        array[1:, :-2] = array[:-1, 2:].copy()
        same(read(gpu, x[:, :-1]), array[:, :-1])
        with pytest.raises(tg.MemoryLimitError, match="unaligned"):
            gpu.compute(invert(out=x.reshape(-1)[1:]), threads=1)


def test_a_view_that_reaches_over_more_than_one_binding(scheduler):
    x = scheduler.buffer((1300, 2**15), "f4")
    scheduler.copy_in(x[:, 5], ramp(1300))
    assert_array_equal(read(scheduler, x[::3, 4:7]), np.outer(ramp(1300)[::3], [0, 1, 0]))


@pytest.mark.parametrize("shift", [-3, 2, 4096])
def test_a_long_copy_within_one_buffer(gpu, shift):
    array = noise(2, 20 * MiB)
    x, here, there = gpu.upload(array, copy=True), np.s_[5000:-5000], np.s_[5000 + shift : shift - 5000]
    gpu.copy(x[here], x[there])
    array[there] = array[here].copy()
    same(read(gpu, x), array)


def test_a_failed_write_of_a_column_spoils_it_until_its_rows_are_written(scheduler):
    x = scheduler.buffer((4, 4), "f4")
    scheduler.copy_in(x[:2, 1], explode)
    scheduler.fill(x[:2, 0], 1)
    with pytest.raises(tg.NodeError, match="boom"):
        read(scheduler, x[1, 1])
    assert not read(scheduler, x[2:, 1]).any()
    scheduler.fill(x[:2], 2)
    assert read(scheduler, x[:, 1]).tolist() == [2, 2, 0, 0]


def test_views_between_two_devices():
    array = ramp(600).reshape(20, 30)
    with tg.Scheduler([tg.devices()[0]] * 2) as gpu:
        x, y = gpu.upload(array, device=0), gpu.buffer((20, 30), "f4", device=1)
        gpu.copy(x[:, ::2], y[:, 15:])
        assert_array_equal(read(gpu, y), np.hstack([np.zeros((20, 15)), array[:, ::2]]))


def test_an_object_that_has_only_dlpack(scheduler):
    class Exported:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    source, target = ramp(12).reshape(3, 4).T, np.zeros((4, 3), "f4")
    scheduler.copy_out(scheduler.upload(Exported(source)), Exported(target)).result()
    assert_array_equal(target, source)
