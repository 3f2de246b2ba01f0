import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

from taskgraph.host import strided
from taskgraph.host.strided import gather, scatter
from tests.host.random_arrays import (
    addresses,
    field_bytes,
    host_dtype,
    random_array,
    random_dtype,
    random_shape,
)


@pytest.fixture(params=["default", "tiny"])
def rng(request, monkeypatch):
    """A generator; "tiny" also makes small arrays take the paths of large ones."""
    if request.param == "tiny":
        monkeypatch.setattr(strided, "_BLOCK_BYTES", 400)
        monkeypatch.setattr(strided, "_LONG_ROW_BYTES", 4)
        monkeypatch.setattr(strided, "_SMALL_SIZE", 2)
    return random.Random(request.param)


def shuffled_ranges(rng, nbytes):
    ranges = list(pairwise([0, *sorted(rng.randint(0, nbytes) for _ in range(4)), nbytes]))
    return rng.sample(ranges, len(ranges))


def test_gather_matches_ascontiguousarray_and_leaves_nothing_stale(rng):
    for _ in range(400):
        dtype = random_dtype(rng)
        array = random_array(rng, random_shape(rng, 4), host_dtype(rng, dtype), broadcast=True)
        array.flags.writeable = False
        nbytes = array.size * dtype.itemsize
        ranges = shuffled_ranges(rng, nbytes)
        results = [np.full(nbytes + 1, stale, np.uint8)[1:] for stale in (0x11, 0xEE)]
        for packed in results:
            for start, stop in ranges:
                gather(array, dtype, start, packed[start:stop])
        assert results[0].tobytes() == results[1].tobytes()
        assert field_bytes(results[0].view(dtype)) == field_bytes(np.ascontiguousarray(array, dtype))


def test_scatter_stores_every_field_and_nothing_else(rng):
    for _ in range(400):
        dtype = random_dtype(rng)
        array = random_array(rng, random_shape(rng, 4), host_dtype(rng, dtype))
        before = array.base.copy()
        data = np.frombuffer(rng.randbytes(array.size * dtype.itemsize + 1), np.uint8)[1:]
        for start, stop in shuffled_ranges(rng, len(data)):
            scatter(array, dtype, start, data[start:stop])
        assert field_bytes(array) == field_bytes(data.view(dtype))
        changed = np.flatnonzero(array.base != before) + array.base.ctypes.data
        assert set(changed.tolist()) <= addresses(array)


def test_scatter_spares_the_fields_that_a_view_leaves_out():
    records = np.ones(5, "u4,u4,u4")
    view = records[["f0", "f2"]]
    scatter(view, view.dtype, 0, np.zeros(60, np.uint8))
    assert records.tolist() == [(0, 1, 0)] * 5


@pytest.mark.parametrize("dtype", [">c16", "<f8", ">u2,>f8,u1"])
def test_threads_that_share_elements_all_land(dtype):
    array = np.zeros(200, dtype)[::2]
    native = array.dtype.newbyteorder("=")
    data = np.frombuffer(random.Random(0).randbytes(array.nbytes), np.uint8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: scatter(array, native, i, data[i : i + 3]), range(0, len(data), 3)))
    assert field_bytes(array) == field_bytes(data.view(native))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a.T,
        lambda a: a[1:, 1:],
        lambda a: a.reshape(-1)[::-1],
        lambda a: a.reshape(4, -1).T,
        lambda a: a.view(a.dtype.newbyteorder()),
    ],
)
def test_large_arrays_round_trip_without_a_large_temporary(view):
    dtype = np.dtype("u4")
    source = view(np.arange(1500 * 1200, dtype=dtype).reshape(1500, 1200))
    target = view(np.zeros((1500, 1200), dtype))
    packed = np.empty(source.nbytes, np.uint8)
    tracemalloc.start()
    try:
        gather(source, dtype, 0, packed)
        scatter(target, dtype, 0, packed)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.1 * 2**20
    assert np.array_equal(packed.view(dtype), source.ravel())
    assert np.array_equal(target, source)
