import array
import ctypes
import mmap
import random
import struct
import tracemalloc

import numpy as np
import pytest

from taskgraph.errors import UsageError
from taskgraph.host.arrays import as_array, as_source, as_target, fill_pattern, layout
from taskgraph.host.forms import Region
from tests.host.random_arrays import (
    addresses,
    field_bytes,
    host_dtype,
    leaves,
    random_array,
    random_dtype,
    random_shape,
)

U1, U4, U8, F4 = map(np.dtype, ["u1", "u4", "u8", "f4"])
RECORD = np.dtype({"names": ["id", "at"], "formats": ["u1", ("f4", 2)], "offsets": [0, 4], "itemsize": 16})
MASKED = np.ma.array([1, 2], F4, mask=[0, 1])


class Wrapper:
    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        return self.data


class OldWrapper(Wrapper):
    def __array__(self):
        return self.data


class Copier(Wrapper):
    def __array__(self, dtype=None, copy=None):
        return self.data.copy()


class CachedCopy(Wrapper):
    def __array__(self, dtype=None, copy=None):
        if copy is False:
            raise ValueError("only a copy is possible")
        return self.data


class Interface:
    def __init__(self, data):
        self.data, self.__array_interface__ = data, data.__array_interface__


def closed_mmap():
    with mmap.mmap(-1, 8) as memory:
        return memory


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (layout, (-1, F4), "negative length"),
        (layout, ((2, -1), F4), "negative length"),
        *[(layout, (s, F4), "sequence of ints") for s in (2.0, True, (2, np.True_), None, "", {2}, [[2]])],
        (layout, (2, None), "needs a dtype"),
        (layout, (2, "vec3f"), "'vec3f' is not a dtype"),
        *[(layout, (2, d), "references to objects") for d in ("O", "f4,O", ("O", 2), "T")],
        *[(layout, (2, d), "zero bytes") for d in ("S", "V0", [])],
        *[(as_array, (x,), "not array data") for x in ("12", None, {1: 2}, {1}, (i for i in ()), [1, "a"])],
        *[(as_array, (x,), "references to objects") for x in (np.array([None]), [1, None])],
        (as_array, ([[1], [2, 3]],), "ragged"),
        (as_array, (Wrapper(3),), "cannot be viewed as an array"),
        (as_array, (closed_mmap(),), "pass a NumPy array"),
        *[(as_array, (x,), r"masked.*\.filled") for x in (MASKED, [MASKED], Wrapper(MASKED), np.ma.masked)],
        (as_array, (np.ma.array(np.zeros(1, "u1,u1"), mask=[(0, 1)]),), "masked"),
        (as_source, (np.zeros(6, F4), (2, 3), F4), r"shape \(6,\).*shape \(2, 3\).*\.reshape"),
        (as_source, (1.0, (2,), F4), r"shape \(\).*shape \(2,\)"),
        (as_source, (np.zeros(2), (2,), F4), r"float64.*float32.*\.astype\('float32'\)"),
        (as_source, (np.zeros(2, "u1,2f4"), (2,), RECORD), r"\.astype"),
        (as_source, (np.zeros(2, [("id", "u2"), ("at", "f4", 2)]), (2,), RECORD), r"\.astype"),
        (as_source, (np.zeros(2, "V16"), (2,), RECORD), r"\.astype"),
        (as_source, (array.array("i", [1]), (1,), F4), r"\.astype"),
        (as_source, (bytes(7), (2,), F4), "7 bytes.*has 8"),
        (as_source, ([1, 1.5], (2,), U4), "1.5 does not fit uint32"),
        (as_source, ([1, 2], (2,), RECORD), "not a record with the fields id, at"),
        (as_source, ([[(1, 2)], []], (2, 1), RECORD), "ragged"),
        *[(as_target, (x, (1,), F4), "written in place") for x in ([0.0], (0.0,), np.float32(0))],
        (as_target, (bytes(4), (1,), F4), "read-only"),
        (as_target, (np.frombuffer(bytes(4), F4), (1,), F4), "read-only"),
        (as_target, (np.ndarray(2, F4, bytearray(8), 0, (0,)), (2,), F4), "overlap each other"),
        (as_target, (MASKED, (2,), F4), "masked"),
        *[(as_target, (w(np.zeros(1, F4)), (1,), F4), "hands back a copy") for w in (Copier, CachedCopy)],
        (as_target, (np.zeros(2), (2,), F4), r"target has dtype float64.*\.astype"),
        (as_target, (np.zeros(3, F4), (2,), F4), r"target has shape \(3,\)"),
        *[(fill_pattern, (x, (2,), U4), "does not fit") for x in (-1, 1.5, 2**32, 2**70, np.nan, 1j)],
        *[(fill_pattern, (x, (2,), U8), "does not fit") for x in (-1, np.int8(-1), 2**64, 2.0**64, np.inf)],
        *[(fill_pattern, (x, (2,), F4), "does not fit") for x in (1e39, 10**39, 10**400, 1j)],
        (fill_pattern, (2, (2,), np.dtype(bool)), "does not fit"),
        (fill_pattern, (b"abc", (2,), np.dtype("S2")), "does not fit"),
        *[(fill_pattern, (x, (2,), F4), "cannot be converted") for x in ("1", None, {"a": 1}, [1, None])],
        *[(fill_pattern, (x, (2, 4), F4), "trailing") for x in ([1, 2], [1], np.ones((1, 2, 4)))],
        (fill_pattern, (np.ones(4097), (2, 4097), F4), "16388 bytes.*copy_in"),
        *[(fill_pattern, (x, (2,), RECORD), "not a record") for x in (1, (1,), {"id": 1})],
        (fill_pattern, ((256, (0, 0)), (2,), RECORD), "256 does not fit uint8"),
        (fill_pattern, ((1, (1, 2, 3)), (2,), RECORD), r"field 'at' has shape \(2,\)"),
    ],
)
def test_misuse(function, args, message):
    with pytest.raises(UsageError, match=message):
        function(*args)


@pytest.mark.parametrize(
    ("given", "shape", "dtype"),
    [
        ((3, "f4"), (3,), F4),
        (((), ">u4"), (), U4),
        ((np.int8(0), np.uint8), (0,), U1),
        (([np.uint64(2), 3], (">f4", (4,))), (2, 3, 4), F4),
        ((np.array([2, 3]), RECORD.newbyteorder()), (2, 3), RECORD),
    ],
)
def test_layout(given, shape, dtype):
    assert layout(*given) == (shape, dtype)
    assert all(type(n) is int for n in layout(*given)[0])


@pytest.mark.parametrize(
    "wrap", [Wrapper, OldWrapper, Interface, memoryview, np.ma.array, np.ctypeslib.as_ctypes]
)
def test_wrappers_are_viewed(wrap):
    data = np.zeros((2, 3), F4)
    for view in as_array(wrap(data)), as_source(wrap(data), (2, 3), F4), as_target(wrap(data), (2, 3), F4):
        assert type(view) is np.ndarray
        assert addresses(view) == addresses(data)


def test_buffers_and_files_are_written_in_place(tmp_path):
    mapped = np.memmap(tmp_path / "data", F4, "w+", shape=2)
    raw = [bytearray(8), mmap.mmap(-1, 8), memoryview(bytearray(8))]
    for out in [*raw, array.array("f", [0, 0]), (ctypes.c_float * 2)(), mapped]:
        as_target(out, (2,), F4)[:] = 1, 2
        assert as_array(out).tobytes() == struct.pack("2f", 1, 2)


def test_bytes_are_numbers_or_reinterpreted():
    assert as_array(b"ab").tolist() == [97, 98]
    assert as_source(struct.pack("2f", 1, 2), (2, 1), F4).tolist() == [[1], [2]]
    assert as_source(b"", (0, 3), RECORD).shape == (0, 3)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([1, 2.0, True], U4),
        ([[0.1, np.inf], [np.nan, 2**70]], F4),
        ([2**64 - 1, 1], U8),
        ([2**53 + 1, 1.0], U8),
        (range(3), U1),
        (5, F4),
        ([], U4),
        ([], RECORD),
        ([(1, (2, 3)), (4, (5, 6))], RECORD),
        ([(1, 2), (3, 4)], RECORD),
    ],
)
def test_python_values_are_converted(value, dtype):
    expected = np.array(value, dtype)
    assert field_bytes(as_source(value, expected.shape, dtype)) == field_bytes(expected)


def test_fields_are_matched_by_name():
    source = np.array([((2, 3), 1)], [("at", ">f4", 2), ("id", "u1")])
    view = as_source(source, (1,), RECORD)
    assert np.shares_memory(view, source)
    assert field_bytes(view) == field_bytes(np.array([(1, (2, 3))], RECORD))


def test_any_layout_is_accepted_without_a_copy():
    rng = random.Random(0)
    for _ in range(200):
        shape, dtype = random_shape(rng, 3), random_dtype(rng)
        given = random_array(rng, shape, host_dtype(rng, dtype))
        for view in as_source(given, shape, dtype), as_target(given, shape, dtype):
            assert addresses(view) == addresses(given)
            assert field_bytes(view) == field_bytes(given)


def test_a_target_is_refused_exactly_when_it_overlaps_itself():
    rng = random.Random(1)
    for _ in range(1000):
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))
        out = np.ndarray(shape, U4, bytearray(600), 300, [rng.randint(-30, 30) for _ in shape])
        if len(addresses(out)) == out.nbytes:
            assert as_target(out, shape, U4) is out
        else:
            with pytest.raises(UsageError, match="overlap each other"):
                as_target(out, shape, U4)


@pytest.mark.parametrize(
    ("value", "shape", "dtype", "pattern"),
    [
        (5, (3,), F4, struct.pack("f", 5)),
        (-0.0, (), F4, struct.pack("f", -0.0)),
        (7.0, (3,), U4, struct.pack("I", 7)),
        (True, (3,), np.dtype(bool), b"\1"),
        ([1, 2, 3, 255], (8, 8, 4), U1, b"\1\2\3\xff"),
        (np.arange(4).reshape(2, 2).T, (8, 2, 2), U1, b"\0\2\1\3"),
        (np.zeros(9999), (2, 9999), F4, b"\0"),
        *[(0, (3,), np.dtype(dtype), b"\0") for dtype in (F4, RECORD, "c8", "U2", "V3", "M8[s]")],
        *[
            (value, (3,), RECORD, struct.pack("B3x2f4x", 1, 2, 3))
            for value in [
                (1, (2, 3)),
                {"at": [2, 3], "id": 1},
                np.frombuffer(struct.pack("B3s2f4s", 1, b"pad", 2, 3, b"more"), RECORD)[0],
            ]
        ],
        ([(1, 0), (2, 0)], (3, 2), RECORD, struct.pack("B15xB15x", 1, 2)),
    ],
)
def test_fill_pattern(value, shape, dtype, pattern):
    assert fill_pattern(value, shape, dtype) == pattern


def sample(array):
    return Region(array, array.dtype, True).form.sample(array)


def test_sample_sees_both_ends_but_no_padding():
    rng = random.Random(2)
    for _ in range(200):
        given = random_array(rng, random_shape(rng, 4), random_dtype(rng), broadcast=True)
        before = sample(given)
        assert (before == b"") == (given.size == 0)
        outside = np.ones(given.base.size, bool)
        outside[[address - given.base.ctypes.data for address in addresses(given)]] = False
        given.base[outside] ^= 0xFF
        assert sample(given) == before
        for end in (0, -1) if given.size else ():
            leaf = rng.choice(leaves(given))
            leaf[(*[end] * leaf.ndim, None)].view(U1)[:] ^= 1
            assert sample(given) != before
            before = sample(given)


@pytest.mark.parametrize("shape", [(15, 15), (16, 16), (31, 15), (1024, 1024), (1000, 4)])
def test_sample_spreads_over_rows_and_columns(shape):
    for coordinate in np.indices(shape, U4):
        assert len(set(np.frombuffer(sample(coordinate), U4))) >= 4


@pytest.mark.parametrize("dtype", ["f4", "V1000000", [("big", "f4", 250_000)]])
def test_sample_makes_no_large_temporary(dtype):
    given = np.zeros(4_000_000, U1).view(dtype).reshape(2, -1).T
    tracemalloc.start()
    try:
        sample(given)
        assert tracemalloc.get_traced_memory()[1] < 50_000
    finally:
        tracemalloc.stop()
