"""Seeded data for the tests of ops.

Compiling shaders takes most of their time, so by default each property runs on a few dtypes. With
OPS_SWEEP=1 it runs on all, with more seeds. OPS_DEVICE names the adapter.
"""

import os
import zlib

import numpy as np
import pytest

SWEEP = bool(os.environ.get("OPS_SWEEP"))
DEVICE = os.environ.get("OPS_DEVICE")
DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
ROUNDS = range(4 if SWEEP else 1)
_FEATURES = {"f2": "shader-f16", "f8": "shader-f64", "i8": "shader-int64", "u8": "shader-int64"}


def dtypes(*usual):
    return pytest.mark.parametrize("dtype", DTYPES if SWEEP else usual)


def seeded(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def skip_without_arithmetic(gpu, dtype):
    if dtype in _FEATURES and _FEATURES[dtype] not in gpu.devices[0].features:
        pytest.skip(f"the device lacks {_FEATURES[dtype]}")


def any_bits(rng, shape, dtype):
    """Values from the whole range, so also NaNs with any payload, and subnormal numbers."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    data = rng.integers(0, 256, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    return data.view(dtype).reshape(shape)


def specials(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind != "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([low, low + 1, 0, 1, high - 1, high], dtype)
    limits = np.finfo(dtype)
    values = np.array([0, 1, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal], dtype)
    return np.concatenate([values, -values])


def awkward(rng, count, dtype):
    """Any bits, among many repeats of the special values."""
    return np.where(rng.random(count) < 0.3, rng.choice(specials(dtype), count), any_bits(rng, count, dtype))


def summable(rng, shape, dtype):
    """Their sums are exact in any order: integers wrap around, and the floats are small and whole."""
    if np.dtype(dtype).kind != "f":
        return any_bits(rng, shape, dtype)
    return np.asarray(rng.integers(-3, 4, shape)).astype(dtype)


def sum_dtypes(dtype):
    """What a sum is added up in, and what it ends as."""
    dtype = np.dtype(dtype)
    wide = np.dtype(f"{dtype.kind.replace('b', 'u')}{max(dtype.itemsize, 4)}")
    return wide, dtype if dtype.kind == "f" else wide


def placed(gpu, rng, array):
    """A buffer that holds the array: a whole one, a view that starts anywhere, or a view with gaps."""
    manner = rng.integers(3) if array.ndim else 0
    if manner == 0:
        return gpu.upload(array, copy=True)
    if manner == 1:
        start = int(rng.integers(1, 9))
        around = gpu.upload(any_bits(rng, start + array.size + 3, array.dtype))
        view = around[start : start + array.size].reshape(array.shape)
    else:
        around = gpu.upload(any_bits(rng, (*array.shape[:-1], 2 * array.shape[-1] + 1), array.dtype))
        view = around[..., 1::2]
    gpu.copy_in(view, array, copy=True)
    return view


def assert_holds(gpu, buffer, expected):
    np.testing.assert_array_equal(gpu.copy_out(buffer).result(), expected, strict=True)


def assert_bits(gpu, buffer, expected):
    assert buffer.dtype == expected.dtype
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(gpu.copy_out(buffer).result().view(bits), expected.view(bits), strict=True)
