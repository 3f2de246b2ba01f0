import itertools
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
from PIL import Image

import taskgraph as tg
from examples import filter_image
from tests.examples.images import assert_sharpened, noise, run

pytestmark = pytest.mark.usefixtures("image_folder")


def sharpened(gpu, image, alpha=False, sigma=2, amount=1, dtype=None, nodata=None):
    result = np.zeros_like(image, dtype)
    nodata = None if nodata is None else image.dtype.type(nodata)
    source = filter_image.Picture(lambda: image, alpha, nodata)
    target = filter_image.Picture(lambda: result, alpha, None if dtype else nodata)
    filter_image.sharpen(gpu, source, target, sigma, amount)
    return result


@pytest.fixture
def cut_axes(image_gpu, monkeypatch):
    """Gives the axes along which the latest image was cut, counted in the order in which it is stored."""
    regions, map_tiles = [], type(image_gpu).map_tiles

    def recording(gpu, function, *stores, **options):
        regions.clear()
        return map_tiles(
            gpu, lambda tile, x: regions.append(tile.region) or function(tile, x), *stores, **options
        )

    monkeypatch.setattr(type(image_gpu), "map_tiles", recording)
    return lambda: {axis for region in regions for axis, part in enumerate(region) if part.start}


def test_the_photograph_passes_through_a_limit_below_its_size(capsys, tmp_path):
    filter_image.main([])
    out, progress = capsys.readouterr()
    size, peak = map(float, re.findall(r"([\d.]+) MiB", out))
    assert 0 < peak <= 4 < size
    assert "against scipy.ndimage" in out
    assert "100%" in progress
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("shape", "dtype", "order", "cuts"),
    [
        ((301, 277), "f4", "C", {0}),
        ((190, 181, 3), ">u2", "F", {0, 2}),
        ((180, 190, 1), ">f8", "C", {0}),
        ((1, 1), "u1", "C", set()),
        ((3, 2, 3), "f2", "C", set()),
        ((2, 9001), "i2", "C", {1}),
        ((9001, 1), "i8", "C", {1}),
        ((20, 30, 6), "u4", "C", set()),
    ],
)
def test_npy(cut_axes, shape, dtype, order, cuts):
    np.save("in.npy", image := noise(shape, dtype).copy(order))
    run("in.npy", "out.npy", "--check")
    assert_sharpened(np.load("out.npy"), image)
    assert cut_axes() >= cuts


DTYPES = ["u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8", ">i2", ">f2", ">f4"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "alpha", "cuts"),
    [
        ((301, 37, 3), False, {0}),
        ((83, 203), False, {0, 1}),
        ((151, 133, 2), True, {0}),
        ((5, 3, 3), True, set()),
        ((1, 1), False, set()),
    ],
    ids=["strips", "rectangles", "alpha", "within-the-halo", "one-pixel"],
)
def test_every_type_with_rows_that_end_inside_a_word(
    image_gpu, cut_axes, monkeypatch, dtype, shape, alpha, cuts
):
    if cuts == {0, 1}:  # left to itself, map_tiles prefers strips
        choosing = type(image_gpu).map_tiles
        chunks = {"chunks": (47, 71, None)}
        monkeypatch.setattr(
            type(image_gpu), "map_tiles", lambda *given, **named: choosing(*given, **named | chunks)
        )
    image = noise(shape, dtype)
    assert_sharpened(sharpened(image_gpu, image, alpha), image, alpha)
    assert cut_axes() >= cuts


@pytest.mark.parametrize("dtype", ["u1", "f2"])
def test_both_transfer_routes(gpu, dtype):
    image = noise((21, 35, 3), dtype)
    assert_sharpened(sharpened(gpu, image), image)


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize(("down", "across"), [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_every_order_travels_as_it_is_stored(image_gpu, monkeypatch, axes, down, across):
    image = noise((99, 103, 4)).transpose(axes).copy().transpose(np.argsort(axes))[::down, ::across]
    sent, copy_in = [], tg.Tile._copy_in_picks

    def record(tile, buffer, source, *others):
        sent.append(source)
        copy_in(tile, buffer, source, *others)

    monkeypatch.setattr(tg.Tile, "_copy_in_picks", record)
    assert_sharpened(sharpened(image_gpu, image, alpha=True), image, alpha=True)
    assert len(sent) > 1
    assert all(np.shares_memory(tile, image) and tile[0].flags.c_contiguous for tile in sent)


@pytest.mark.parametrize("dtype", ["u1", "f4", "i8"])
@pytest.mark.parametrize(("shape", "sigma"), [((41, 39, 45), 2), ((3, 3, 301), 2), ((170, 165, 2), 10)])
def test_channels_that_do_not_fit_one_tile(image_gpu, cut_axes, dtype, shape, sigma):
    image = noise(shape, dtype)
    assert_sharpened(sharpened(image_gpu, image, True, sigma), image, True, sigma)
    assert 2 in cut_axes()


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
@pytest.mark.parametrize("sigma", [0.1, 2, filter_image.LARGEST_SIGMA])
def test_tiles_of_any_shape_fit_the_limit(image_gpu, monkeypatch, dtype, sigma):
    compute, calls = tg.Tile.compute, itertools.count()

    def only_the_first_tile(tile, call, threads):
        compute(tile, call, threads=0)  # refuses buffers that are too large together
        if next(calls) % 2:
            raise InterruptedError

    monkeypatch.setattr(tg.Tile, "compute", only_the_first_tile)
    for shape in [
        (1000, 1000, 3),
        (1, 10**6, 1),
        (10**6, 2, 1),
        (2, 2, 10**6),
        (90, 90, 999),
        (145, 145, 32),
    ]:
        source, target = (filter_image.Picture(partial(np.zeros, shape, dtype)) for _ in range(2))
        with pytest.raises(tg.NodeError) as stop:
            filter_image.sharpen(image_gpu, source, target, sigma, 1, progress=False)
        assert isinstance(stop.value.__cause__, InterruptedError)


@pytest.mark.parametrize("nodata", [None, 255])
def test_only_an_image_with_holes_pays_for_them(nodata):
    for kernel in filter_image._kernels(np.dtype("u1"), nodata):
        assert kernel.bindings["shares"].used == (nodata is not None)


def test_every_half_float_survives_the_device(image_gpu, cut_axes):
    bits = np.arange(1 << 16, dtype="u2").reshape(256, 256)
    image = np.dstack([bits, bits]).view("f2")
    result = sharpened(image_gpu, image, alpha=True, sigma=0.1)  # one tap, so nothing changes
    np.testing.assert_array_equal(result[..., 0], image[..., 0])
    np.testing.assert_array_equal(result[..., 1].view("u2"), bits)
    assert cut_axes()


@pytest.mark.parametrize(
    ("dtype", "scale"), [("u1", 1), ("i1", 1), ("u2", 1), ("i2", 1), ("i4", 1), ("f2", 1e4), ("f2", 1e-4)]
)
def test_the_device_rounds_as_numpy_does(image_gpu, cut_axes, dtype, scale):
    image = (noise((190, 191), dtype) * scale).astype("f4").astype(dtype)
    expected = np.empty_like(image)
    # With a nodata value, integers go through the same arithmetic as floats.
    nodata = None if dtype == "f2" else 100
    filter_image.convert(sharpened(image_gpu, image, dtype="f4", nodata=nodata), expected)
    result = sharpened(image_gpu, image, nodata=nodata)
    np.testing.assert_array_equal(result[expected != nodata], expected[expected != nodata])
    assert cut_axes()


def test_an_infinite_half_float_is_not_an_overflow(image_gpu):
    image = noise((40, 40), "f2")
    image[20, 20] = np.inf
    assert_sharpened(sharpened(image_gpu, image), image)


@pytest.mark.parametrize("sigma", [0.1, filter_image.LARGEST_SIGMA])
def test_every_halo_fits_the_smallest_limit(cut_axes, sigma):
    np.save("in.npy", image := noise((190, 210), "f4"))
    run("in.npy", "out.npy", "--sigma", str(sigma))
    assert_sharpened(np.load("out.npy"), image, sigma=sigma)
    assert cut_axes()


def test_a_nan_does_not_spread(cut_axes):
    image = noise((190, 190), "f4")
    np.fill_diagonal(image, np.nan)  # so that some lie in a halo
    np.save("in.npy", image)
    run("in.npy", "out.npy", "--check")
    assert_sharpened(np.load("out.npy"), image)
    assert cut_axes()


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [
        ("f2", None),
        ("f4", None),
        ("f8", None),
        ("u1", 255),
        ("i2", -9999),
        ("u4", 2**32 - 1),
        ("i8", 2**63 - 1),
        ("f2", 0),
        (">f4", np.finfo("f4").min),
        ("f8", np.finfo("f8").min),
    ],
)
def test_holes_stay_and_leave_their_neighbours_alone(image_gpu, cut_axes, dtype, nodata):
    image = noise((131, 83, 3), dtype)
    holes = noise(image.shape, "f4") < 0.1
    holes[:40, :40] = True  # wider than the halo,
    holes[20, 20] = False  # and with an island
    image = np.roll(image, 1)
    marks = [np.nan, np.inf, -np.inf] * (image.dtype.kind == "f") + [nodata] * (nodata is not None)
    image[holes] = np.resize(np.array(marks, dtype), holes.sum())
    assert_sharpened(sharpened(image_gpu, image, nodata=nodata), image, nodata=nodata)
    assert cut_axes() & {0, 1}


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("u1", 255), ("u1", 100), ("i2", -9999), ("i8", 0), ("f2", 0), ("f4", -8), ("f8", 8)],
)
@pytest.mark.parametrize("side", [-1, 1])
def test_no_sample_becomes_a_hole(image_gpu, dtype, nodata, side):
    side = -1 if nodata == 255 else side
    image = np.full((1, 2), nodata + 3 * side, dtype)
    image[0, 0] = nodata + side
    # The amount that takes the first sample to nodata. Floats need several tries to hit it exactly.
    exact = 0.5 / scipy.ndimage.gaussian_filter1d([0.0, 1.0], 2, mode="nearest")[0]
    for nudge in range(-6, 7) if image.dtype.kind == "f" else [0]:
        result = sharpened(image_gpu, image, amount=exact * (1 + nudge * 1e-7), nodata=nodata)[0, 0]
        assert result != nodata
        assert result == (pytest.approx(nodata, abs=1e-4) if image.dtype.kind == "f" else nodata + side)


@pytest.mark.parametrize("dtype", ["i4", "u8", "f4", "f8"])
def test_no_amount_changes_no_bit(image_gpu, dtype):
    image = noise((20, 30), dtype)
    np.testing.assert_array_equal(sharpened(image_gpu, image, amount=0), image)


def test_a_float_near_the_largest_does_not_become_a_hole(image_gpu):
    image = noise((20, 30), "f4") * np.finfo("f4").max
    assert sharpened(image_gpu, image).max() == np.finfo("f4").max


def test_booleans():
    np.save("in.npy", image := noise((41, 43), "f4") < 0.5)
    run("in.npy", "out.npy", "--amount", "-1", "--check")
    blurred = scipy.ndimage.gaussian_filter(1.0 * image, 2, mode="nearest")
    np.testing.assert_array_equal(np.load("out.npy"), blurred > 0.5, strict=True)
    for name in "out.png", "out.tif":
        run("in.npy", name)
        with Image.open(name) as result:
            np.testing.assert_array_equal(np.asarray(result), 255 * image)


@pytest.mark.parametrize("arguments", ["in.png", "--sigma 0", "--sigma nan", "--amount inf"])
def test_bad_options(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments.split())
    assert "error:" in capsys.readouterr().err


def test_a_wrong_result_fails_the_check():
    unchanged = filter_image.Picture(lambda: noise((20, 30)))
    with pytest.raises(filter_image.ImageError, match="differs from SciPy"):
        filter_image.compare_with_scipy(unchanged, unchanged, 2, 1)


def test_as_a_script_only_a_deep_png_needs_imagecodecs(monkeypatch):
    Image.fromarray(noise((20, 30, 3))).save("in.png")
    np.save("deep.npy", noise((20, 30, 3), "u2"))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    main = runpy.run_path(filter_image.__file__)["main"]
    main(["in.png", "out.tif"])
    assert Path("out.tif").exists()
    with pytest.raises(SystemExit, match="error: a 16-bit PNG needs imagecodecs"):
        main(["deep.npy", "out.png"])


@pytest.mark.parametrize(("dtype", "rows"), [("f4", 8192), ("f8", 4096)])
def test_npy_files_are_never_in_memory_whole(monkeypatch, dtype, rows):
    monkeypatch.setattr(tg.Tile, "compute", lambda *_, **__: None)  # slow in software, and touches no file

    def peak_after(name):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        filter_image.main([name, "out.npy", "--memory-limit", "16MiB", "--sigma", "0.1"])
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    np.save("small.npy", noise((300, 4096), dtype))
    size = np.lib.format.open_memmap("large.npy", "w+", dtype, (rows, 4096)).nbytes
    before = peak_after("small.npy")
    assert peak_after("large.npy") - before < size / 2
