import numpy as np
import pytest

import taskgraph as tg
from taskgraph import ops
from tests.ops.support import (
    ROUNDS,
    assert_bits,
    assert_holds,
    awkward,
    dtypes,
    placed,
    skip_without_arithmetic,
    sum_dtypes,
    summable,
)


def lengths(rng):
    """Some fill a whole number of blocks or tiles."""
    return [
        0,
        1,
        2,
        1792,
        3840,
        3841,
        7680,
        *(int(rng.integers(most)) for _ in ROUNDS for most in (9000, 40_000)),
    ]


@dtypes("i1", "f4")
def test_running_sums_equal_numpys(gpu, rng, bindings, dtype):
    skip_without_arithmetic(gpu, dtype.replace("f2", "f4"))
    wide, final = sum_dtypes(dtype)
    for length in lengths(rng):
        values = summable(rng, length, dtype)
        assert_holds(gpu, ops.cumsum(gpu, placed(gpu, rng, values)), values.cumsum(dtype=wide).astype(final))


def test_running_sums_are_accurate_and_what_is_not_finite_spreads_only_forward(gpu, rng):
    values = rng.random(100_000, "f4")
    values[[90_001, 95_002]] = np.inf, np.nan
    found = gpu.copy_out(ops.cumsum(gpu, gpu.upload(values))).result()
    np.testing.assert_allclose(found, values.cumsum(dtype="f8"), rtol=5e-7)


@dtypes("f4")
def test_sorting_is_stable_and_keeps_bits(gpu, rng, bindings, dtype):
    for length in lengths(rng):
        values = awkward(rng, length, dtype)
        assert_bits(gpu, ops.sort(gpu, placed(gpu, rng, values)), values[np.argsort(values, kind="stable")])


@dtypes("f8")
def test_argsort_is_stable(gpu, rng, bindings, dtype):
    for length in lengths(rng):
        values = awkward(rng, length, dtype)
        assert_holds(
            gpu, ops.argsort(gpu, placed(gpu, rng, values)), np.argsort(values, kind="stable").astype("u4")
        )


def test_the_least_elements_travel_from_the_last_piece_to_the_first(gpu, small_bindings):
    values = np.arange(5 * 8192 + 3, dtype="f4")
    assert_holds(gpu, ops.sort(gpu, gpu.upload(values[::-1])), values)
    assert_holds(gpu, ops.sort(gpu, gpu.upload(values)), values)


@pytest.mark.parametrize("op", [ops.cumsum, ops.sort, ops.argsort])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_only_one_dimension_is_taken(gpu, op, shape):
    with pytest.raises(tg.UsageError, match="one dimension"):
        op(gpu, gpu.buffer(shape, "f4"))
