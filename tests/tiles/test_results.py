"""`map_tiles` against scipy.ndimage and NumPy."""

import itertools
import random

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import taskgraph as tg
from tests.tiles.support import Plain, correlate, correlated, identity, numbers

BOUNDARIES = ["reflect", "mirror", "nearest", "wrap", 7]
PADDING = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


def stored(rng, array):
    """In one of the forms that arrays come in."""
    chunks = tuple(rng.randint(1 + length // 4, length + 1) for length in array.shape)
    swapped = array.astype(array.dtype.newbyteorder())
    kind = rng.randrange(6)
    if kind == 5:
        return zarr.create_array({}, data=array, chunks=chunks, compressors=None)
    return [
        array,
        np.asfortranarray(swapped),
        np.flip(np.flip(array).copy()),
        Plain(swapped),
        Plain(array, chunks),
    ][kind]


def random_chunks(rng, shape):
    return tuple(rng.choice([-1, None, rng.randint(1 + length // 4, length + 2)]) for length in shape)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_a_filter_equals_scipy(scope, boundary):
    rng = random.Random(str(boundary))
    for seed in range(12):
        ndim = rng.randint(1, 3)
        shape = tuple(rng.randint(3, (300, 40, 12)[ndim - 1]) for _ in range(ndim))
        array, depth = numbers(shape, seed), tuple(rng.randint(0, 2) for _ in shape)
        out = rng.choice([None, stored(rng, np.zeros_like(array))])
        options = {"chunks": random_chunks(rng, shape), "depth": depth, "boundary": boundary}
        result = scope.map_tiles(correlate, stored(rng, array), out, **options).result()
        assert out is None or result is out
        assert_array_equal(result[...], correlated(array, depth, boundary), f"{shape} {options}")


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_each_tile_holds_its_part_of_the_padded_array_even_if_the_halo_is_longer_than_that(scope, boundary):
    rng = random.Random(str(boundary))
    for seed in range(12):
        shape = tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 2)))
        array = numbers(shape, seed, rng.choice(["u1", "i2", "f2", "f8", "c8"]))
        depth, tiles = [rng.choice([0, 1, 3, 11]) for _ in shape], []
        mode = {"mode": PADDING[boundary]} if boundary in PADDING else {"constant_values": boundary}
        padded = np.pad(array, [(halo, halo) for halo in depth], **mode)

        def keep(tile, x, tiles=tiles):
            tiles.append((tile.region, tile.inner, tile.copy_out(x)))

        options = {"chunks": random_chunks(rng, shape), "depth": depth, "boundary": boundary}
        assert scope.map_tiles(keep, stored(rng, array), **options).result() is None
        assert sum(array[region].size for region, _, _ in tiles) == array.size
        for region, inner, event in tiles:
            with_halo = tuple(
                slice(a.start, a.stop + 2 * halo) for a, halo in zip(region, depth, strict=True)
            )
            assert_array_equal(event.result(), padded[with_halo], strict=True)
            assert_array_equal(event.result()[inner], array[region])


@pytest.mark.parametrize("waves", [False, True])
@pytest.mark.parametrize(("limit", "spill"), [("1MiB", True), ("1MiB", False), ("3MiB", True)])
def test_an_array_that_is_larger_than_the_limit(limit, spill, waves):
    array = numbers((70, 90, 131))
    source = Plain(array, (16, 16, 64)) if waves else array
    with tg.Scheduler(memory_limit=limit, spill=spill, waves=waves) as gpu:
        result = gpu.map_tiles(correlate, source, depth=(1, 0, 1)).result()
    assert_array_equal(result, correlated(array, (1, 0, 1)))
    assert gpu.stats().peak_device_bytes <= gpu.memory_limit and not gpu.stats().spilled_bytes


@pytest.mark.parametrize("form", [np.asarray, Plain])
def test_ragged_tiles_take_no_blocks_of_their_own(form):
    def sizes_of_blocks(shape):
        array = numbers(shape)
        with tg.Scheduler(memory_limit="8MiB", waves=False) as gpu:
            result = gpu.map_tiles(correlate, form(array), chunks=40, depth=1).result()
            assert_array_equal(result, correlated(array, 1))
            blocks = gpu._runner.engine.devices[0].ledger.blocks
            return {block.size for block in blocks if block.use == "buffer" and block.size & block.size - 1}

    assert sizes_of_blocks((101, 113)) == {42 * 42 * 4}  # apart from temporaries, which are powers of two


def test_a_ragged_tiles_buffers_have_their_own_length_and_start_as_zeros(scope):
    add_length = tg.Kernel("""
        var<storage, read_write> y: array<u32>;
        @compute @workgroup_size(1)
        fn main(@builtin(global_invocation_id) id: vec3u) { y[id.x] += arrayLength(&y); }""")

    def lengths(tile, x):
        y = tile.buffer(x.shape, "u4")
        tile.compute(add_length(y=y), threads=y.size)
        return y

    assert scope.map_tiles(lengths, numbers(13), chunks=5).result().tolist() == [5] * 10 + [3] * 3


def test_tiles_whose_buffers_differ_for_other_reasons_still_fit(scope):
    def function(tile, x):
        lengths = (700_000, 10) if tile.region[0].start else (10, 700_000)
        one, other = (tile.buffer(length, "f4") for length in lengths)
        tile.copy(one[:1], other[:1])
        return x

    assert_array_equal(scope.map_tiles(function, numbers(11), chunks=4).result(), numbers(11))


def test_the_function_is_called_once_for_each_tile_in_c_order(scope):
    regions = []
    scope.map_tiles(lambda tile, x: regions.append(tile.region), numbers((10, 31)), chunks=(4, 3)).result()
    rows, columns = (
        [slice(at, min(at + step, n)) for at in range(0, n, step)] for n, step in [(10, 4), (31, 3)]
    )
    assert regions == list(itertools.product(rows, columns))


def test_several_sources_and_outs(scope):
    def swap(tile, x, y):
        assert isinstance(tile, tg.Tile) and isinstance(tile, tg.Scope)
        return y[tile.inner], correlate(tile, x)

    one, other = numbers((20, 30)), numbers((20, 30), 1, "u1")
    given = Plain(np.zeros((20, 30), "u1"), (7, 7)), np.zeros((20, 30), ">i4")
    assert scope.map_tiles(swap, (one, Plain(other)), given, chunks=8, depth=1).result() is given
    for first, second in given, scope.map_tiles(swap, (one, other), chunks=8, depth=1).result():
        assert_array_equal(first[...], other)
        assert_array_equal(second, correlated(one, 1))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)])
@pytest.mark.parametrize("form", [np.asarray, Plain])
def test_tiny_and_empty_arrays(scope, shape, form):
    array, out = np.full(shape, 5, "u2"), form(np.zeros(shape, "u2"))
    assert scope.map_tiles(identity, form(array), out, depth=2).result() is out
    assert_array_equal(out[...], array)


def test_two_devices():
    array = numbers((40, 50))
    with tg.Scheduler([tg.devices()[0]] * 2) as gpu:
        assert_array_equal(gpu.map_tiles(correlate, array, chunks=16, depth=2).result(), correlated(array, 2))


def test_the_progress_bar_counts_tiles(scope, capsys):
    scope.map_tiles(identity, numbers(50), chunks=10, progress=True).result()
    assert "5/5" in capsys.readouterr().err


MISTAKES = {
    "a list": ({"source": [1, 2]}, "source is a list"),
    "a buffer": ({"source": tg.Graph().buffer((4, 6), "i4")}, "Buffer"),
    "no source": ({"source": ()}, "needs a source"),
    "objects": ({"source": np.zeros(3, object)}, "references to objects"),
    "masked entries": ({"source": np.ma.masked_less(numbers((4, 6)), 50)}, "masked"),
    "another shape": ({"out": np.zeros((6, 4), "i4")}, r"\(4, 6\), \(6, 4\)"),
    "read-only out": ({"out": np.frombuffer(bytes(96), "i4").reshape(4, 6)}, "read-only"),
    "negative depth": ({"depth": -1}, "depth="),
    "too few depths": ({"depth": (1,)}, "each of the 2 axes"),
    "fractional chunks": ({"chunks": 2.5}, "chunks="),
    "empty chunks": ({"chunks": (0, 2)}, "chunks="),
    "unknown boundary": ({"boundary": "constant"}, "'wrap', or a number"),
    "boundary that does not fit": ({"boundary": 0.5}, "0.5 does not fit int32"),
    "no function": ({"function": 3}, "plain function"),
    "after a buffer": ({"after": 3}, "after="),
}


@pytest.mark.parametrize(("options", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_raise_at_the_call(scope, options, message):
    with pytest.raises(tg.UsageError, match=message):
        scope.map_tiles(**{"function": identity, "source": numbers((4, 6))} | options)


@pytest.mark.parametrize("options", [{"chunks": -1}, {"depth": 10**6}], ids=str)
def test_a_tile_that_cannot_fit_is_refused_at_the_call(scope, options):
    with pytest.raises(tg.MemoryLimitError, match="with its halo"):
        scope.map_tiles(identity, np.broadcast_to(0, (10**5, 10**5)), **options)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tile, x: None, "1 out, but its function returned 0"),
        (lambda tile, x: x[1:], r"shape \(5, 8\).*\(6, 8\), or \(4, 6\)"),
        (lambda tile, x: x.view("f4"), "float32.*int32.*cast"),
        (lambda tile, x: np.zeros(3), "returns a Buffer"),
        (lambda tile, x: tile.copy_out(x).result(), "waits for its own scheduler"),
        (lambda tile, x: tile.map_tiles(identity, np.zeros(3)), "function of another"),
    ],
)
def test_mistakes_of_the_function_fail_the_event(scope, function, message):
    with pytest.raises(tg.UsageError, match=rf"test_results\.py:\d+.*{message}"):
        scope.map_tiles(function, numbers((4, 6)), numbers((4, 6)), depth=1).result()
