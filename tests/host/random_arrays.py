"""Seeded random arrays in every layout that NumPy allows."""

import math
import random
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]

SCALARS = ["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16", "S3", "U2", "V5", "M8[s]"]


def random_dtype(rng: random.Random, depth: int = 2) -> DType:
    """A native dtype: a scalar, or a struct with padding, subarrays and nested structs."""
    if not depth or rng.random() < 0.6:
        return np.dtype(rng.choice(SCALARS))
    count = rng.randint(1, 3)
    formats = [np.dtype((random_dtype(rng, depth - 1), rng.choice([(), (), (2, 3)]))) for _ in range(count)]
    return _struct(rng, [f"f{i}" for i in range(count)], formats)


def host_dtype(rng: random.Random, dtype: DType) -> DType:
    """`dtype` as a host might hold it: the same, or with other byte orders and field offsets."""
    if rng.random() < 0.4:
        return dtype
    if dtype.subdtype:
        return np.dtype((host_dtype(rng, dtype.base), dtype.shape))
    if dtype.names:
        return _struct(rng, list(dtype.names), [host_dtype(rng, dtype[name]) for name in dtype.names])
    return dtype.newbyteorder()


def random_shape(rng: random.Random, longest: int = 6) -> tuple[int, ...]:
    """Up to four dimensions; sometimes 0-d or empty."""
    return tuple(0 if rng.random() < 0.03 else rng.randint(1, longest) for _ in range(rng.randint(0, 4)))


def random_array(
    rng: random.Random, shape: tuple[int, ...], dtype: DType, *, broadcast: bool = False
) -> Array:
    """Random bytes under permuted, stepped, reversed and unaligned axes. `.base` is all its memory.

    The array is a valid target unless `broadcast` allows strides of zero. Floats may be NaN, so compare
    with `field_bytes`.
    """
    strides, extent = [0] * len(shape), dtype.itemsize
    plain = rng.random() < 0.2
    for axis in reversed(range(len(shape))) if plain else rng.sample(range(len(shape)), len(shape)):
        if broadcast and rng.random() < 0.15:
            continue
        stride = extent if plain else extent * rng.choice([1, 1, 1, 2]) + rng.choice([0, 0, 0, 3])
        strides[axis] = stride if plain or rng.random() < 0.7 else -stride
        extent = stride * max(shape[axis], 1)
    offset = rng.choice([0, 0, 1, 3])
    memory = np.frombuffer(rng.randbytes(offset + extent), np.uint8).copy()
    offset += sum(-s * (n - 1) for s, n in zip(strides, shape, strict=True) if s < 0 and n)
    return np.ndarray(shape, dtype, memory, offset, strides)


def leaves(array: Array) -> list[Array]:
    """Views of every scalar field of `array`, or the array itself."""
    names = array.dtype.names
    return [array] if names is None else [leaf for name in names for leaf in leaves(array[name])]


def field_bytes(array: Array) -> bytes:
    """The values of `array` in a form that ignores strides, byte order and padding."""
    return b"".join(leaf.astype(leaf.dtype.newbyteorder("=")).tobytes() for leaf in leaves(array))


def addresses(array: Array) -> set[int]:
    """The address of every byte in the fields of `array`, by brute force."""
    found: set[int] = set()
    for leaf in leaves(array):
        starts = np.full(math.prod(leaf.shape), leaf.ctypes.data).reshape(leaf.shape)
        for index, stride in zip(np.indices(leaf.shape), leaf.strides, strict=True):
            starts += index * stride
        found.update((starts[..., None] + np.arange(leaf.itemsize)).ravel().tolist())
    return found


def _struct(rng: random.Random, names: list[str], formats: list[DType]) -> DType:
    gaps = rng.choice([[0], [0, 1, 4]])
    offsets, end = [0] * len(names), 0
    for i in sorted(range(len(names)), key=lambda i: rng.random() if len(gaps) > 1 else i):
        offsets[i] = end + rng.choice(gaps)
        end = offsets[i] + formats[i].itemsize
    spec: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": end + rng.choice(gaps)}
    dtype: DType = np.dtype(spec)
    return dtype
