"""Random shapes, and random ways to index them."""

import math

import numpy as np

DTYPES = ["u1", "i2", "u4", "i8", "V3", "c16"]


def random_shape(rng, most):
    ndim = rng.randint(1, 4)
    return tuple(rng.randint(1, max(round(most ** (1 / ndim)), 2)) for _ in range(ndim))


def random_array(seed, shape, dtype):
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).integers(0, 256, math.prod(shape) * dtype.itemsize, np.uint8)
    return raw.view(dtype).reshape(shape)


def random_key(rng, shape):
    """It has an ellipsis, so that NumPy gives a view and never a scalar."""
    entries = []
    for length in shape:
        ends = [rng.choice([None, None, rng.randint(-length - 1, length + 1)]) for _ in range(2)]
        as_integer = length and rng.random() < 0.2
        entries.append(
            rng.randrange(-length, length) if as_integer else slice(*ends, rng.choice([1, 1, 2, 3]))
        )
    place = rng.randint(0, len(shape))
    entries[place : place + rng.choice([0, 0, 1, 2])] = [...]
    if rng.random() < 0.2:
        entries.insert(rng.randint(0, len(entries)), None)
    return tuple(entries)


def same_shaped_keys(rng, shape):
    """Two keys that give views of one shape."""
    pairs = []
    for length in shape:
        count = rng.choice([length, max(length - 1, 1), rng.randint(1, length)])
        steps = [rng.randint(1, min((length - 1) // max(count - 1, 1), 3) or 1) for _ in range(2)]
        starts = [rng.randrange(length - (count - 1) * step) for step in steps]
        pairs.append([slice(at, at + count * step, step) for at, step in zip(starts, steps, strict=True)])
    return zip(*pairs, strict=True)
