import itertools

import numpy as np
import pytest

import taskgraph as tg
from taskgraph import ops
from tests.ops.support import (
    DTYPES,
    ROUNDS,
    SWEEP,
    any_bits,
    assert_holds,
    dtypes,
    placed,
    skip_without_arithmetic,
    specials,
    sum_dtypes,
    summable,
)

SHAPES = [(), (1,), (33,), (8193,), (70, 257), (3, 9001), (9001, 3), (5, 4100), (2, 300, 65), (1, 7, 1, 2)]
EXTREMES = (
    list(itertools.product(["min", "max"], DTYPES))
    if SWEEP
    else [("min", "f4"), ("max", "i1"), ("max", "f8")]
)


def shapes_and_axes(rng):
    drawn = [tuple((2 ** rng.uniform(0, 15 / n, n)).astype(int).tolist()) for _ in ROUNDS for n in (1, 2, 3)]
    for shape in SHAPES + drawn:
        yield shape, [None, *(axis - len(shape) * int(rng.integers(2)) for axis in range(len(shape)))]


@dtypes("i1", "u8", "f2", "f4")
def test_sums_equal_numpys(gpu, rng, bindings, dtype):
    skip_without_arithmetic(gpu, dtype.replace("f2", "f4"))
    wide, final = sum_dtypes(dtype)
    for shape, axes in [*shapes_and_axes(rng), ((0,), [None, 0]), ((3, 0), [None, 0, 1])]:
        values = summable(rng, shape, dtype)
        x = placed(gpu, rng, values)
        for axis in axes:
            assert_holds(gpu, ops.sum(gpu, x, axis), values.sum(axis, wide).astype(final))


@dtypes("f4")
def test_dot_products_equal_numpys(gpu, rng, bindings, dtype):
    skip_without_arithmetic(gpu, dtype.replace("f2", "f4"))
    wide, final = sum_dtypes(dtype)
    for shape in [(), (0,), (5,), (20_001,), (31, 300)]:
        a, b = summable(rng, shape, dtype), summable(rng, shape, dtype)
        x, y = placed(gpu, rng, a), placed(gpu, rng, b)
        assert_holds(gpu, ops.dot(gpu, x, y), np.vdot(a.astype(wide), b.astype(wide)).astype(final))
        with np.errstate(over="ignore"):
            assert_holds(gpu, ops.dot(gpu, x, x), np.vdot(a.astype(wide), a.astype(wide)).astype(final))


@pytest.mark.parametrize(("name", "dtype"), EXTREMES)
def test_extremes_equal_numpys(gpu, rng, bindings, name, dtype):
    for shape, axes in shapes_and_axes(rng):
        values = any_bits(rng, shape, dtype)
        values[values != values] = 0
        values.reshape(-1)[rng.integers(values.size, size=3)] = rng.choice(specials(dtype), 3)
        x = placed(gpu, rng, values)
        for axis in axes:
            assert_holds(gpu, getattr(ops, name)(gpu, x, axis), getattr(np, name)(values, axis))


@dtypes("f4")
def test_special_values_win_as_in_numpy(gpu, dtype):
    pairs = np.stack(np.meshgrid(specials(dtype), specials(dtype)), axis=-1)
    assert_holds(gpu, ops.min(gpu, gpu.upload(pairs), -1), pairs.min(-1))
    assert_holds(gpu, ops.max(gpu, gpu.upload(pairs), -1), pairs.max(-1))


def test_a_sum_is_accurate_and_the_same_on_every_run(gpu, rng):
    values = rng.random((250_000, 2), "f4")
    x = gpu.upload(values)
    for axis in (None, 0):
        first, *others = (gpu.copy_out(ops.sum(gpu, x, axis)).result() for _ in range(3))
        np.testing.assert_allclose(first, values.sum(axis, "f8"), rtol=3e-7)
        assert all(np.array_equal(first, other) for other in others)


def test_halves_add_up_in_f32(gpu):
    values = np.repeat(np.array([60_000, 1, -60_000], "f2"), [10, 5000, 10])
    assert_holds(gpu, ops.sum(gpu, gpu.upload(values)), np.float16(5000))


def test_only_an_empty_axis_has_no_extreme(gpu):
    x = gpu.buffer((3, 0), "f4")
    assert_holds(gpu, ops.max(gpu, x, 0), np.zeros(0, "f4"))
    for axis in (None, 1):
        with pytest.raises(tg.UsageError, match="min needs at least one element"):
            ops.min(gpu, x, axis)


@pytest.mark.parametrize("axis", [2, -3, (0, 1), 0.0, True])
def test_a_wrong_axis_is_refused(gpu, axis):
    with pytest.raises(tg.UsageError, match="axis"):
        ops.sum(gpu, gpu.buffer((2, 3), "f4"), axis)


@pytest.mark.parametrize(("shape", "dtype"), [(4, "f4"), (3, "i4"), ((3, 1), "f4")])
def test_dot_refuses_unlike_buffers(gpu, shape, dtype):
    with pytest.raises(tg.UsageError, match="one shape and dtype"):
        ops.dot(gpu, gpu.buffer(3, "f4"), gpu.buffer(shape, dtype))
