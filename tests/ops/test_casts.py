import itertools

import numpy as np
import pytest

import taskgraph as tg
from taskgraph import ops
from tests.ops.support import DTYPES, SWEEP, any_bits, assert_bits, assert_holds, awkward, placed

USUAL = "i1>u4 u2>f4 u4>i4 f2>f4 f4>f2 f4>u1 f4>i4 f4>? u8>f4 i8>i1 f4>f8 f8>f2 f8>i8"
PAIRS = list(itertools.product(DTYPES, DTYPES)) if SWEEP else [pair.split(">") for pair in USUAL.split()]


def hard_values(rng, dtype):
    """Those at and beside the limits of each type, and the ties of each rounding."""
    dtype = np.dtype(dtype)
    if dtype.itemsize <= 2:
        return (
            np.arange(2 if dtype.kind == "b" else 256**dtype.itemsize)
            .astype(f"u{dtype.itemsize}")
            .view(dtype)
        )
    if dtype.kind == "f":
        fractions = [1, 1.5, 1.25, *(1 + k * 2.0**-places for places in (11, 24) for k in (1, 3, -0.5))]
        with np.errstate(over="ignore"):
            ties = np.append(np.outer(fractions, 2.0 ** np.arange(-152, 130)), np.arange(300) + 0.5).astype(
                dtype
            )
            near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0)])
        ordinary = (rng.standard_normal(4000) * 2.0 ** rng.integers(-30, 66, 4000)).astype(dtype)
        return np.concatenate([near, -near, ordinary, awkward(rng, 4000, dtype)])
    ties = [
        (1 << top) + (k << top >> places) for top in range(64) for places in (11, 24, 53) for k in (0, 1, 3)
    ]
    near = [sign * (tie + step) % 2**64 for tie in [*ties, 65520] for step in (-1, 0, 1) for sign in (1, -1)]
    shifted = any_bits(rng, 4000, dtype) >> rng.integers(0, 8 * dtype.itemsize, 4000).astype(dtype)
    return np.concatenate([np.array(near, "u8").astype(dtype), shifted, awkward(rng, 1000, dtype)])


def expected(values, dtype):
    dtype = np.dtype(dtype)
    with np.errstate(all="ignore"):
        if dtype.kind in "bf":
            return values.astype(dtype)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        exact = [
            0 if value != value else round(min(max(value, low), high)) for value in values.ravel().tolist()
        ]
        return np.array(exact, dtype).reshape(values.shape)


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_a_cast_rounds_to_even_and_saturates(gpu, rng, source, target):
    values = hard_values(rng, source)
    wanted, found = expected(values, target), gpu.copy_out(ops.cast(gpu, gpu.upload(values), target)).result()
    np.testing.assert_array_equal(found, wanted, strict=True)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(wanted))


def test_every_half_survives_the_way_through_f32(gpu):
    halves = np.arange(65536, dtype="u2").view("f2")
    assert_bits(gpu, ops.cast(gpu, ops.cast(gpu, gpu.upload(halves), "f4"), "f2"), halves)


@pytest.mark.parametrize(("source", "target"), [("u2", "f4"), ("f4", "u1"), ("f8", "f2"), ("i1", "i1")])
def test_any_shape_and_view_is_cast(gpu, rng, bindings, source, target):
    for shape in [(), (0,), (3, 0), (1,), (7,), (3, 5, 7), (2049,), (131, 157)]:
        values = any_bits(rng, shape, source)
        x = placed(gpu, rng, values)
        result = ops.cast(gpu, x, target)
        assert result is not x and result.base is None
        assert_holds(gpu, result, expected(values, target))


def test_the_last_word_is_padded_with_zeros(gpu):
    whole_word = tg.Kernel("""
        var<storage> x: array<u32>;
        var<storage, read_write> y: u32;
        @compute @workgroup_size(1) fn main() { y = x[0]; }""")
    word = gpu.buffer((), "u4")
    gpu.compute(whole_word(x=ops.cast(gpu, gpu.upload(np.ones(64, "f4"))[:3], "u1"), y=word), threads=1)
    assert gpu.copy_out(word).result() == 0x010101


@pytest.mark.parametrize("dtype", ["c8", "no such type", None, "U3", [("a", "f4")], 3])
def test_an_unknown_dtype_is_refused(gpu, dtype):
    with pytest.raises(tg.UsageError, match="cast converts to bool, integers"):
        ops.cast(gpu, gpu.buffer(3, "f4"), dtype)
