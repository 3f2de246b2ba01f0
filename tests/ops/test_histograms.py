import warnings

import numpy as np
import pytest

import taskgraph as tg
from taskgraph import ops
from tests.ops.support import ROUNDS, SWEEP, assert_holds, awkward, dtypes, placed


def numpys(values, bins, range):
    with warnings.catch_warnings(action="ignore"):
        return np.histogram(values, bins, range)[0].astype("u4")


def around_edges(rng, dtype, bins, range):
    """Each edge and its neighbours, among values of all kinds."""
    dtype = np.dtype(dtype)
    edges = np.linspace(float(range[0]), float(range[1]), bins + 1)
    with np.errstate(all="ignore"):
        points = np.append(edges, rng.uniform(edges[0], edges[-1], 3000)).astype(dtype)
        if dtype.kind == "f":
            points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
        elif dtype.kind != "b":
            points = np.concatenate([points, points + 1, points - 1])
    return rng.permutation(np.concatenate([points, awkward(rng, 1001, dtype)]))


def check(gpu, rng, dtype, bins, range):
    values = around_edges(rng, dtype, bins, range)
    before = rng.integers(0, 100, bins, "u4")
    x, counts = placed(gpu, rng, values), placed(gpu, rng, before)
    try:
        wanted = numpys(values, bins, range)
    except (ValueError, IndexError, OverflowError):
        return  # NumPy has no answer, as when f16 cannot tell the edges apart
    ops.histogram(gpu, x, counts, range)
    assert_holds(gpu, counts, before + wanted)


@dtypes("?", "i8", "f2", "f4")
def test_counts_equal_numpys(gpu, rng, bindings, dtype):
    ranges = [(0, 1), (0, 255), (0, 256), (-0.3, 0.9), (-100, 1000), (3, 3), (-1, 0), (0.25, 0.75), (-9, -5)]
    ranges += [(np.float64(0.1), np.float64(0.7)), (np.float32(0.1), np.float32(7))]
    ranges += [
        tuple(sorted((rng.standard_normal(2) * 10**power).tolist())) for _ in ROUNDS for power in (0, 2)
    ]
    if np.dtype(dtype).itemsize >= 4:
        ranges += [(0, 2**62), (-1e30, 1e30), (2**60, 2**60 + 2**50), (1e-30, 2e-30)]
    for range in ranges:
        check(gpu, rng, dtype, int(rng.choice([1, 2, 7, 10, 100, 255, 256])), range)


@dtypes("f4")
@pytest.mark.parametrize("bins", [257, 1025, 2049, 20_000] if SWEEP else [1000, 20_000])
def test_any_number_of_bins_is_counted(gpu, rng, bindings, dtype, bins):
    for range in [(0, 1), (-7.5, 40_000), (-50, 2)]:
        check(gpu, rng, dtype, bins, range)


@pytest.mark.parametrize("bins", [100, 5000])
def test_a_crowded_bin_loses_no_count(gpu, rng, bins):
    values = np.where(rng.random((400, 500)) < 0.9, 0.5, rng.random((400, 500))).astype("f4")
    counts = gpu.buffer(bins, "u4")
    for _ in range(2):
        ops.histogram(gpu, gpu.upload(values), counts, (0, 1))
    assert_holds(gpu, counts, 2 * numpys(values, bins, (0, 1)))


def test_nothing_is_counted_of_an_empty_buffer(gpu):
    counts = gpu.upload(np.arange(4, dtype="u4"))
    ops.histogram(gpu, gpu.buffer((0, 3), "f4"), counts, (0, 1)).result()
    assert_holds(gpu, counts, np.arange(4, dtype="u4"))


def test_the_counts_may_be_among_the_values(gpu, rng):
    values = rng.integers(0, 8, 100, "u4")
    x = gpu.upload(values, copy=True)
    ops.histogram(gpu, x, x[:8], (0, 8))
    values[:8] += numpys(values, 8, (0, 8))
    assert_holds(gpu, x, values)


@pytest.mark.parametrize("dtype", ["?", "f4"])
def test_the_range_may_be_what_min_and_max_gave(gpu, dtype):
    x, counts = gpu.upload(np.array([0, 1, 1], dtype)), gpu.buffer(2, "u4")
    ends = ops.min(gpu, x), ops.max(gpu, x)
    with pytest.raises(tg.UsageError, match="copy_out"):
        ops.histogram(gpu, x, counts, ends)
    ops.histogram(gpu, x, counts, [gpu.copy_out(end).result() for end in ends])
    assert_holds(gpu, counts, np.array([1, 2], "u4"))


@pytest.mark.parametrize(
    "range", [None, 1, (0, 1, 2), "01", (1, 0), (0, np.inf), (np.nan, 1), (0, 1e39), (0, 1j)]
)
def test_a_wrong_range_is_refused(gpu, range):
    with pytest.raises(tg.UsageError, match="range"):
        ops.histogram(gpu, gpu.buffer(3, "f4"), gpu.buffer(4, "u4"), range)


@pytest.mark.parametrize(("shape", "dtype"), [(4, "i4"), (0, "u4"), ((2, 2), "u4")])
def test_wrong_counts_are_refused(gpu, shape, dtype):
    with pytest.raises(tg.UsageError, match="counts"):
        ops.histogram(gpu, gpu.buffer(3, "f4"), gpu.buffer(shape, dtype), (0, 1))
