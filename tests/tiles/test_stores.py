"""`map_tiles` on Zarr, HDF5, mapped files and stores of the user's own."""

import math
import random
import tracemalloc

import h5py
import numpy as np
import psutil
import pytest
import zarr
from numpy.testing import assert_array_equal

import taskgraph as tg
from taskgraph.tiles.job import Job
from taskgraph.units import RESERVE
from tests.api.support import MiB
from tests.tiles.support import Plain, correlate, correlated, identity, numbers

ARRAY = numbers((24, 40))


def regions_of(scope, source, out=None, **options):
    regions = []
    scope.map_tiles(lambda tile, x: (regions.append(tile.region), x)[1], source, out, **options).result()
    return regions


@pytest.mark.parametrize("layout", [{"chunks": (16, 32)}, {"chunks": (4, 4), "shards": (24, 20)}], ids=str)
def test_tiles_that_share_a_chunk_of_zarr_are_all_written(scope, tmp_path, layout):
    out = zarr.create_array(tmp_path / "out", shape=ARRAY.shape, dtype="i4", **layout)
    scope.map_tiles(correlate, ARRAY, out, chunks=(8, 8), depth=1).result()
    assert_array_equal(out[...], correlated(ARRAY, 1))


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize(
    "layout",
    [
        {"fill_value": 7},
        {"fill_value": 7, "shards": (8, 16)},
        {"fill_value": 7, "zarr_format": 2, "order": "F", "dtype": ">i4"},
        {"fill_value": None, "zarr_format": 2},
    ],
    ids=str,
)
def test_missing_chunks_of_zarr_show_nothing_of_earlier_tiles(scope, tmp_path, layout, depth):
    source = zarr.create_array(tmp_path / "in", shape=(96, 40), chunks=(4, 8), **{"dtype": "i4", **layout})
    expected = np.full(source.shape, layout["fill_value"] or 0, "i4")
    for written in np.s_[:28], np.s_[60:64, 8:16]:
        source[written] = expected[written] = 1 + numbers(expected[written].shape)
    out = scope.map_tiles(correlate, source, chunks=(8, 16), depth=depth).result()
    assert_array_equal(out, correlated(expected, depth))


def test_a_store_may_keep_a_view_of_what_it_is_given(scope):
    class Keeping(Plain):
        def __setitem__(self, box, value):
            self.writes.append((box, value[::-1]))

    out = Keeping(np.empty_like(ARRAY))
    scope.map_tiles(identity, ARRAY, out, chunks=(4, 8)).result()
    assert len(out.writes) == 30
    for box, kept in out.writes:
        assert_array_equal(kept[::-1], ARRAY[box])


def test_later_tiles_reuse_the_host_arrays_of_earlier_ones(scope, monkeypatch):
    source = zarr.create_array({}, data=numbers((8 * 200, 64)), chunks=(8, 64))
    out, made, empty = Plain(np.empty(source.shape, "i4")), [], np.empty
    monkeypatch.setattr("taskgraph.tiles.job.cores", lambda: 2)
    monkeypatch.setattr(np, "empty", lambda *args, **kw: made.append(a := empty(*args, **kw)) or a)
    scope.map_tiles(correlate, source, out, chunks=(8, 64), depth=1).result()
    assert 0 < sum(array.nbytes == 8 * 64 * 4 for array in made) < 100  # of 200 each way
    assert_array_equal(out.data, correlated(source[...], 1))


def test_hdf5_from_one_dataset_to_another(scope, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("in", data=ARRAY.astype(">i4"), chunks=(5, 7), compression="gzip")
        scope.map_tiles(
            correlate, file["in"], file.create_dataset("out", ARRAY.shape, "i4"), chunks=9, depth=2
        ).result()
        assert_array_equal(file["out"], correlated(ARRAY, 2))


def test_chosen_tiles_are_whole_chunks_of_out(scope):
    shape = 700, 900
    source, out = Plain(numbers(shape), (64, 64)), Plain(np.zeros(shape, "i4"), (50, 70))
    regions = regions_of(scope, source, out, depth=3)
    assert len(regions) > 4 and not any(rows.start % 50 or columns.start % 70 for rows, columns in regions)
    assert_array_equal(out.data, source.data)


@pytest.mark.parametrize(("order", "whole"), [("C", 1), ("F", 0)])
def test_chosen_tiles_follow_the_order_in_memory(scope, order, whole):
    regions = regions_of(scope, np.zeros((600, 600), "i4", order))
    assert len(regions) > 1 and all(region[whole] == slice(0, 600) for region in regions)


def test_each_chunk_is_read_once_though_halos_reach_into_it(scope):
    source = Plain(numbers((32, 32, 32)), (8, 8, 8))
    result = scope.map_tiles(correlate, source, chunks=8, depth=1).result()
    assert_array_equal(result, correlated(source.data, 1))
    assert len(source.reads) == 64 and all(source.data[box].shape == (8, 8, 8) for box in source.reads)


def test_a_store_that_is_not_thread_safe_gets_one_call_at_a_time_even_from_two_jobs(scope):
    source, out = Plain(ARRAY, pause=0.002), Plain(np.zeros_like(ARRAY), pause=0.002)
    first, second = (
        scope.map_tiles(identity, source, out, chunks=8),
        scope.map_tiles(identity, source, chunks=8),
    )
    assert_array_equal([first.result().data, second.result()], [ARRAY, ARRAY])


def test_reading_and_writing_overlap(scope):
    busy, together = set(), []

    class Watched(Plain):
        def _use(self, calls, box):
            busy.add(self)
            super()._use(calls, box)
            together.append(len(busy))
            busy.remove(self)

    source, out = Watched(numbers(80), pause=0.003), Watched(np.zeros(80, "i4"), pause=0.003)
    assert_array_equal(scope.map_tiles(identity, source, out, chunks=1).result().data, source.data)
    assert max(together) == 2


def opened_twice(kind, folder):
    if kind == "numpy":
        return (array := ARRAY.copy()), array[...]
    if kind == "memmap":
        np.save(folder / "a.npy", ARRAY)
        return np.load(folder / "a.npy", "r"), np.load(folder / "a.npy", "r+")
    if kind == "zarr":
        zarr.open_group(folder).create_array("a", data=ARRAY, chunks=(10, 10))
        return zarr.open_group(folder)["a"], zarr.open_array(folder / "a")
    if kind == "wrapped zarr":
        array = zarr.create_array(folder, data=ARRAY, chunks=(10, 10))
        return zarr.open_array(zarr.storage.WrapperStore(array.store)), array
    if kind == "hdf5":
        file = h5py.File(folder / "a.h5", "w")
        return file.create_dataset("a", data=ARRAY), file["a"]
    return (Plain(ARRAY.copy(), (5, 5)),) * 2


@pytest.mark.parametrize("kind", ["numpy", "memmap", "zarr", "wrapped zarr", "hdf5", "plain"])
def test_out_can_be_the_source_only_without_a_halo(scope, tmp_path, kind):
    def twice(tile, x):
        return tile.upload(2 * ARRAY[tile.region])

    source, out = opened_twice(kind, tmp_path)
    with pytest.raises(tg.UsageError, match="overlaps the source"):
        scope.map_tiles(correlate, source, out, depth=1)
    with pytest.raises(tg.UsageError, match="of out overlap"):
        scope.map_tiles(identity, ARRAY, (out, out))
    scope.map_tiles(twice, source, out, chunks=8)
    assert_array_equal(scope.map_tiles(correlate, source, depth=1).result(), correlated(2 * ARRAY, 1))


@pytest.mark.parametrize("kind", ["numpy", "memmap"])
def test_a_shifted_out_is_refused_and_one_that_lies_apart_is_not(scope, tmp_path, kind):
    source, out = opened_twice(kind, tmp_path)
    with pytest.raises(tg.UsageError, match="overlaps the source"):
        scope.map_tiles(identity, source[1:], out[:-1])
    scope.map_tiles(correlate, source[:12], out[12:], depth=1).result()
    assert_array_equal(out[12:], correlated(ARRAY[:12], 1))


def test_a_read_only_store_is_refused_as_out(scope, tmp_path):
    zarr.create_array(tmp_path / "a", data=ARRAY)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = ARRAY
    with h5py.File(tmp_path / "a.h5") as file:
        for out in zarr.open_array(tmp_path / "a", mode="r"), file["a"]:
            with pytest.raises(tg.UsageError, match="read-only"):
                scope.map_tiles(identity, ARRAY, out)


def test_the_error_for_a_damaged_chunk_says_where_it_is(scope, tmp_path):
    source = zarr.create_array(tmp_path, data=ARRAY, chunks=(8, 8))
    (tmp_path / "c" / "1" / "2").write_bytes(b"damaged")
    with pytest.raises(tg.NodeError, match=r"read source\[8:16, 16:24\]"):
        scope.map_tiles(identity, source, chunks=8).result()


def test_a_chosen_tile_fits_with_its_result_wherever_a_small_one_would():
    rng = random.Random(0)
    for _ in range(150):
        shape = [rng.choice([3, 200, 999, 8000]) for _ in range(rng.randint(1, 3))]
        depth, limit = [rng.choice([0, 1, 8, 40, 200]) for _ in shape], rng.choice([1, 4, 64]) * MiB
        source = np.broadcast_to(np.float32(0), shape)
        if 3 * 4 * math.prod(2 * halo + 1 for halo in depth) < limit - RESERVE:
            job = Job(
                identity, rng.choice([source, Plain(source, [64] * len(shape))]), None, None, depth, 0, limit
            )
            assert 2 * 4 * job.grid.largest <= limit - RESERVE, (shape, depth, limit)


def test_host_memory_does_not_grow_with_the_array(scope):
    class Endless:
        dtype, chunks = np.dtype("u1"), (64, 256)

        def __init__(self, rows):
            self.shape = rows, 1024

        def __getitem__(self, box):
            return np.zeros([axis.stop - axis.start for axis in box], "u1")

        def __setitem__(self, box, value):
            pass

    tracemalloc.start()
    try:
        scope.map_tiles(
            identity, Endless(128 * 160), Endless(128 * 160), chunks=(128, -1), depth=(1, 0)
        ).result()
        assert tracemalloc.get_traced_memory()[1] < 14 * MiB  # of 20 each way
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_a_mapped_file_does_not_stay_in_memory_and_keeps_its_changes(scope, tmp_path, mode):
    np.lib.format.open_memmap(path := tmp_path / "a.npy", "w+", "u1", (48, MiB))
    out = np.load(path, mode)
    scope.map_tiles(identity, np.broadcast_to(np.uint8(3), out.shape), out, chunks=(1, -1)).result()
    resident = sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))
    assert (mode == "c" or resident < 24 * MiB) and (out == 3).all()
