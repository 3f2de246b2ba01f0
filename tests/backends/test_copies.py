"""Each executor's copies of strided arrays, against NumPy and against each other.

Each direction is checked alone, with raw bytes at the other end, since faults can cancel in a round trip.
"""

import math
import random

import numpy as np
import pytest

import taskgraph as tg
from taskgraph.backends.mailbox import NATIVE
from taskgraph.backends.webgpu import device
from taskgraph.host.forms import Region, address_of
from tests.api.support import PATIENCE, KiB, MiB, noise
from tests.host.random_arrays import field_bytes, host_dtype, leaves, random_array, random_dtype, random_shape

PADDED = np.dtype({"names": ["a", "b"], "formats": ["u2", "f8"], "offsets": [0, 4], "itemsize": 14})
SHUFFLED = np.dtype({"names": ["a", "b"], "formats": [">u2", "f8"], "offsets": [11, 1], "itemsize": 16})

# The buffer's dtype, the host's, and a view of a 3-d array in C order.
LAYOUTS = {
    "contiguous": ("f4", "f4", lambda a: a),
    "long rows": ("f4", "f4", lambda a: a[:, 1:]),
    "transposed": ("f4", "f4", lambda a: a.T),
    "transposed pixels": ("u1", "u1", lambda a: a.swapaxes(0, 1)),
    "planes": ("u2", "u2", lambda a: a.transpose(2, 0, 1)),
    "reversed": ("f8", "f8", lambda a: a[::-1, ::-1, ::-1]),
    "stepped": ("c16", "c16", lambda a: a[:, :, ::2]),
    "byte-swapped": ("f4", ">f4", lambda a: a),
    "byte-swapped and transposed": ("c8", ">c8", lambda a: a.T),
    "padded": (PADDED, PADDED, lambda a: a[:, ::-1]),
    "other offsets": (PADDED, SHUFFLED, lambda a: a.swapaxes(0, 1)),
}


@pytest.fixture(scope="module", params=[MiB, None], ids=["small blocks", "large blocks"])
def schedulers(request):
    """One on each executor. Under the limit, staging blocks are 64 KiB at most, and end inside elements."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "executor_for", lambda adapter: "python")
        twin = tg.Scheduler(memory_limit=request.param)
    with twin, tg.Scheduler(memory_limit=request.param) as usual:
        assert twin.stats().executor == "python"
        assert usual.stats().executor == ("native" if NATIVE else "python")
        yield usual, twin


def on_a_copy(array):
    """The same layout, over a copy of all its memory."""
    offset = array.ctypes.data - array.base.ctypes.data
    return np.ndarray(array.shape, array.dtype, array.base.copy(), offset, array.strides)


def with_padding(array):
    return np.frombuffer(array.view(f"V{array.itemsize}").tobytes(), "u1")


def check_upload(schedulers, source, dtype):
    packed = []
    for gpu in schedulers:
        x = gpu.buffer(source.shape, dtype)
        gpu.copy_in(x, source)
        packed.append(gpu.copy_out(x, with_padding).result(PATIENCE))
        gpu.free(x)
        same = field_bytes(np.ndarray(source.shape, dtype, packed[-1])) == field_bytes(source)
        assert same, (gpu.stats().executor, source.shape, source.strides, source.dtype, dtype)
    np.testing.assert_array_equal(*packed, "the executors differ in the padding")


def check_download(schedulers, target, dtype):
    """All of the target's memory is compared, so a write to a gap or to padding shows."""
    packed = noise(target.size, target.size * dtype.itemsize).tobytes()
    expected = on_a_copy(target)
    for to, values in zip(leaves(expected), leaves(np.ndarray(target.shape, dtype, packed)), strict=True):
        to[...] = values
    for gpu in schedulers:
        x, actual = gpu.buffer(target.shape, dtype), on_a_copy(target)
        gpu.copy_in(x, packed)
        gpu.copy_out(x, actual).result(PATIENCE)
        gpu.free(x)
        same = np.array_equal(actual.base, expected.base)
        assert same, (gpu.stats().executor, target.shape, target.strides, target.dtype, dtype)


def check_random(schedulers, rng, shape, dtype):
    check_upload(schedulers, random_array(rng, shape, host_dtype(rng, dtype), broadcast=True), dtype)
    check_download(schedulers, random_array(rng, shape, host_dtype(rng, dtype)), dtype)


@pytest.mark.parametrize("seed", range(3))
def test_small_random_arrays(schedulers, seed):
    rng = random.Random(seed)
    for _ in range(40):
        check_random(schedulers, rng, random_shape(rng, 4), random_dtype(rng))


@pytest.mark.parametrize("seed", range(3))
def test_random_arrays_over_several_blocks_or_parts(schedulers, seed):
    rng = random.Random(seed)
    for _ in range(6):
        dtype, shape = random_dtype(rng, 1), [rng.randint(2, 70), rng.randint(1, 5)]
        shape.insert(rng.randrange(3), 600 * KiB // (math.prod(shape) * dtype.itemsize))
        check_random(schedulers, rng, tuple(shape), dtype)


@pytest.mark.parametrize("name", LAYOUTS)
def test_common_layouts(schedulers, name):
    dtype, on_host, view = np.dtype(LAYOUTS[name][0]), np.dtype(LAYOUTS[name][1]), LAYOUTS[name][2]
    shape = (67, 600 * KiB // (67 * 3 * dtype.itemsize), 3)
    array = view(np.ndarray(shape, on_host, noise(0, math.prod(shape) * on_host.itemsize)))
    check_upload(schedulers, array, dtype)
    check_download(schedulers, array, dtype)


@pytest.mark.parametrize("shape", [(), (301,), (499, 1)], ids=["element", "row", "column"])
def test_broadcast_sources(schedulers, shape):
    values = np.arange(1, 1 + math.prod(shape), dtype="u4").reshape(shape)
    check_upload(schedulers, np.broadcast_to(values, (499, 301)), values.dtype)


PADDINGS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def check_halo(schedulers, source, depth, boundary):
    """One tile, whose halo lies all beyond the edges."""
    positions = [
        np.pad(np.arange(n), halo, PADDINGS[boundary]) for n, halo in zip(source.shape, depth, strict=True)
    ]
    for gpu in schedulers:
        tiles, options = [], {"chunks": -1, "depth": depth, "boundary": boundary}
        gpu.map_tiles(lambda tile, x, keep=tiles.append: keep(tile.copy_out(x)), source, **options).result(
            PATIENCE
        )
        same = field_bytes(tiles[0].result()) == field_bytes(source[np.ix_(*positions)])
        assert same, (gpu.stats().executor, source.shape, source.strides, source.dtype, options)


@pytest.mark.parametrize("boundary", PADDINGS)
def test_halos_of_small_random_arrays(schedulers, boundary):
    rng = random.Random(boundary)
    for _ in range(15):
        shape = tuple(rng.randint(1, 6) for _ in range(rng.randint(1, 3)))
        source = random_array(rng, shape, host_dtype(rng, random_dtype(rng, 1)), broadcast=True)
        check_halo(schedulers, source, [rng.choice([0, 1, 7]) for _ in shape], boundary)


@pytest.mark.parametrize("name", LAYOUTS)
def test_halos_of_common_layouts(schedulers, name):
    rng, on_host, view = random.Random(name), np.dtype(LAYOUTS[name][1]), LAYOUTS[name][2]
    shape = (37, 300 * KiB // (37 * 9 * on_host.itemsize), 9)
    array = view(np.ndarray(shape, on_host, noise(0, math.prod(shape) * on_host.itemsize)))
    for depth in (2, 3, 0), (1, 2, 2):
        check_halo(schedulers, array, depth, rng.choice(list(PADDINGS)))


def test_an_address_is_the_one_that_numpy_states(tmp_path):
    rng = random.Random(0)
    arrays = [random_array(rng, random_shape(rng), random_dtype(rng), broadcast=True) for _ in range(100)]
    mapped = np.memmap(tmp_path / "data", "f4", "w+", shape=100)
    for array in (*arrays, mapped[7:], np.frombuffer(b"read-only", "u1"), np.ma.zeros(3), np.empty(0)):
        assert address_of(array) == Region(array, array.dtype, False).address == array.ctypes.data
