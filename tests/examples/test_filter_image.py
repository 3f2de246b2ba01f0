import itertools
import re
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import scipy.ndimage
import tifffile
from PIL import Image, ImageCms, ImageOps

import taskgraph as tg
from examples import filter_image


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def small_gpu():
    """Shared, so that each type's kernels compile once. Without spilling, too large a tile fails."""
    with tg.Scheduler(memory_limit="1MiB", spill=False) as gpu:
        yield gpu


def noise(shape, dtype="u1"):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        return random.random(shape).astype(dtype)
    info = np.iinfo(dtype)
    return random.integers(info.min, info.max, shape, dtype.newbyteorder("="), endpoint=True).astype(dtype)


def run(*arguments):
    filter_image.main(["--memory-limit", "1MiB", *arguments])


def sharpened(gpu, image, alpha=False, sigma=2, amount=1, dtype=None):
    result = np.zeros_like(image, dtype)
    source, target = filter_image.Picture(lambda: image, alpha), filter_image.Picture(lambda: result, alpha)
    filter_image.sharpen(gpu, source, target, sigma, amount)
    return result


def assert_sharpened(result, image, alpha=False, sigma=2):
    assert (result.shape, result.dtype.name) == (image.shape, image.dtype.name)
    exact = image.astype(float)
    expected = 2 * exact - scipy.ndimage.gaussian_filter(exact, sigma, mode="nearest", axes=(0, 1))
    if alpha:
        np.testing.assert_array_equal(result[..., -1], image[..., -1])
        expected[..., -1] = exact[..., -1]
    if image.dtype.kind == "f":
        tolerance = max(1e-5, 2 * np.finfo(image.dtype).eps)
    else:
        info = np.iinfo(image.dtype)
        expected, tolerance = expected.clip(info.min, info.max), 0.501 + 2e-6 * info.max
    np.testing.assert_allclose(result.astype(float), expected, rtol=0, atol=tolerance)


def assert_read_as(path, pixels, alpha=False):
    picture = filter_image.read(path)
    np.testing.assert_array_equal(picture.pixels(), pixels, strict=True)
    assert picture.alpha == alpha


def test_the_photograph_passes_through_a_limit_below_its_size(capsys, tmp_path):
    filter_image.main([])
    out, progress = capsys.readouterr()
    size, peak = map(float, re.findall(r"([\d.]+) MiB", out))
    assert 0 < peak <= 4 < size
    assert "against scipy.ndimage" in out
    assert "100%" in progress
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [
        ((301, 277), "f4", "C"),
        ((150, 131, 3), ">u2", "F"),
        ((130, 140, 1), ">f8", "C"),
        ((1, 1), "u1", "C"),
        ((3, 2, 3), "f2", "C"),
        ((2, 9001), "i2", "C"),
        ((9001, 1), "i8", "C"),
        ((20, 30, 6), "u4", "C"),
    ],
)
def test_npy(shape, dtype, order):
    np.save("in.npy", image := noise(shape, dtype).copy(order))
    run("in.npy", "out.npy", "--check")
    assert_sharpened(np.load("out.npy"), image)


DTYPES = ["u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8", ">i2", ">f2", ">f4"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "alpha"),
    [((401, 37, 3), False), ((83, 703), False), ((131, 133, 2), True), ((5, 3, 3), True), ((1, 1), False)],
    ids=["strips", "rectangles", "alpha", "within-the-halo", "one-pixel"],
)
def test_every_type_with_rows_that_end_inside_a_word(small_gpu, dtype, shape, alpha):
    image = noise(shape, dtype)
    assert_sharpened(sharpened(small_gpu, image, alpha), image, alpha)


@pytest.mark.parametrize("dtype", ["u1", "f2"])
def test_both_transfer_routes(gpu, dtype):
    image = noise((21, 35, 3), dtype)
    assert_sharpened(sharpened(gpu, image), image)


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize(("down", "across"), [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_every_order_travels_as_it_is_stored(small_gpu, monkeypatch, axes, down, across):
    image = noise((127, 131, 4)).transpose(axes).copy().transpose(np.argsort(axes))[::down, ::across]
    sent, copy_in = [], tg.Scope.copy_in

    def record(scope, buffer, source, **options):
        if len(buffer.shape) == 3:
            sent.append(source)
        return copy_in(scope, buffer, source, **options)

    monkeypatch.setattr(tg.Scope, "copy_in", record)
    assert_sharpened(sharpened(small_gpu, image, alpha=True), image, alpha=True)
    assert len(sent) > 1
    assert all(np.shares_memory(tile, image) and tile[0].flags.c_contiguous for tile in sent)


@pytest.mark.parametrize("dtype", ["u1", "f4", "i8"])
@pytest.mark.parametrize(("shape", "sigma"), [((41, 39, 45), 2), ((3, 3, 9001), 2), ((170, 165, 2), 10)])
def test_channels_that_do_not_fit_one_tile(small_gpu, dtype, shape, sigma):
    image = noise(shape, dtype)
    assert_sharpened(sharpened(small_gpu, image, True, sigma), image, True, sigma)


@pytest.mark.parametrize("limit", ["1MiB", "256MiB", None])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_tiles_of_any_shape_fit_the_device(limit, dtype):
    shapes = [(16384, 16384, 3), (1, 10**7, 1), (10**7, 2, 1), (2, 2, 10**7), (200, 200, 999), (150, 9999, 4)]
    with tg.Scheduler(memory_limit=limit) as gpu:
        samples = filter_image._most_samples(gpu, np.dtype(dtype))
    blur_columns, sharpen_rows = filter_image._kernels(np.dtype(dtype))
    for shape, radius in itertools.product(shapes, [0, 8, 40]):
        axes = filter_image._cut(np.broadcast_to(np.uint8(0), shape), radius, samples)
        height, width, depth = (max(span.outer.stop - span.outer.start for span in axis) for axis in axes)
        assert height * width * depth <= samples <= 65535 * sharpen_rows.workgroup_size[0]
        assert width * depth <= 65535 * blur_columns.workgroup_size[0]
        assert height <= 65535 * blur_columns.workgroup_size[1]


def test_every_half_float_survives_the_device(small_gpu):
    bits = np.arange(1 << 16, dtype="u2").reshape(256, 256)
    image = np.dstack([bits, bits]).view("f2")
    result = sharpened(small_gpu, image, alpha=True, sigma=0.1)  # one tap, so nothing changes
    np.testing.assert_array_equal(result[..., 0], np.where(np.isinf(image), np.nan, image)[..., 0])
    np.testing.assert_array_equal(result[..., 1].view("u2"), bits)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("u1", 1), ("i1", 1), ("u2", 1), ("i2", 1), ("i4", 1), ("f2", 1e4), ("f2", 1e-4)]
)
def test_the_device_rounds_as_numpy_does(small_gpu, dtype, scale):
    image = noise((150, 151), dtype) * scale
    expected = np.empty_like(image)
    filter_image.convert(sharpened(small_gpu, image, dtype="f4"), expected)
    np.testing.assert_array_equal(sharpened(small_gpu, image), expected)


def test_an_infinite_half_float_is_not_an_overflow(small_gpu):
    image = noise((40, 40), "f2")
    image[20, 20] = np.inf
    with np.errstate(invalid="ignore"):
        assert_sharpened(sharpened(small_gpu, image), image)


@pytest.mark.parametrize("sigma", [0.1, filter_image.LARGEST_SIGMA])
def test_every_halo_fits_the_smallest_limit(sigma):
    np.save("in.npy", image := noise((150, 170), "f4"))
    run("in.npy", "out.npy", "--sigma", str(sigma))
    assert_sharpened(np.load("out.npy"), image, sigma=sigma)


def test_a_nan_spreads_only_as_far_as_the_halo():
    image = noise((140, 140), "f4")
    image[110, 110] = np.nan
    np.save("in.npy", image)
    run("in.npy", "out.npy", "--check")
    assert_sharpened(np.load("out.npy"), image)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_png_keeps_its_depth_and_alpha(tmp_path, dtype, depth):
    image = noise((33, 41, depth), dtype).squeeze()
    (tmp_path / "in.png").write_bytes(imagecodecs.png_encode(image))
    run("in.png", "out.PNG")
    assert_sharpened(imagecodecs.png_decode((tmp_path / "out.PNG").read_bytes()), image, depth in (2, 4))


@pytest.mark.parametrize(
    ("name", "stored", "options", "shown"),
    [
        ("in.png", "1", {}, "L"),
        ("in.png", "P", {}, "RGB"),
        ("in.png", "P", {"transparency": 0}, "RGBA"),
        ("in.jpg", "L", {"progressive": True}, "L"),
        ("in.jpg", "CMYK", {}, "RGB"),
        ("in.tif", "1", {"compression": "group4"}, "L"),
        ("in.tif", "P", {"compression": "tiff_lzw"}, "RGB"),
        ("in.tif", "CMYK", {}, "RGB"),
        ("in.tif", "RGBA", {"compression": "packbits"}, "RGBA"),
    ],
)
def test_files_are_read_as_a_viewer_shows_them(tmp_path, name, stored, options, shown):
    Image.fromarray(noise((20, 30, 3))).convert(stored).save(name, **options)
    with Image.open(name) as image:
        assert_read_as(tmp_path / name, np.asarray(image.convert(shown)), shown == "RGBA")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "mode"), [("in.jpg", "RGB"), ("in.tif", "RGB"), ("in.tif", "P")])
def test_exif_orientation_is_applied(tmp_path, name, mode, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    stored = Image.fromarray(noise((20, 30, 3))).convert(mode)
    stored.save(name, exif=exif)
    stored.save("plain" + name)
    with Image.open("plain" + name) as plain:
        shown = plain.convert("RGB")
    shown.getexif()[274] = orientation
    assert_read_as(tmp_path / name, np.asarray(ImageOps.exif_transpose(shown)))


@pytest.mark.parametrize("name", ["out.jpeg", "out.png", "out.tiff"])
def test_the_colour_profile_is_kept(name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.new("RGB", (30, 20), (200, 100, 50)).save("in.jpg", icc_profile=profile)
    run("in.jpg", name)
    with Image.open(name) as result:
        assert result.info["icc_profile"] == profile
        np.testing.assert_allclose(np.asarray(result), np.full((20, 30, 3), (200, 100, 50)), atol=3)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((40, 50), "f4", {"compression": "zlib", "predictor": True}),
        ((40, 50), "i2", {"byteorder": ">", "bigtiff": True}),
        ((40, 3), "u2", {"compression": "lzw", "tile": (16, 16)}),
        ((3, 40, 50), "u2", {"photometric": "rgb", "planarconfig": "separate", "compression": "zstd"}),
        ((40, 50, 4), "u2", {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        ((40, 50, 2), "u1", {"photometric": "minisblack", "extrasamples": ["unassalpha"]}),
        ((40, 50, 7), "u2", {"photometric": "minisblack", "planarconfig": "contig"}),
    ],
)
def test_tiff(tmp_path, shape, dtype, options):
    tifffile.imwrite("in.tif", image := noise(shape, dtype), **options)
    run("in.tif", "out.tif")
    image = np.moveaxis(image, 0, -1) if options.get("planarconfig") == "separate" else image
    assert_sharpened(tifffile.imread("out.tif"), image, "extrasamples" in options)
    assert filter_image.read(tmp_path / "out.tif").alpha == ("extrasamples" in options)


def test_tiff_whose_samples_are_not_its_colours(tmp_path):
    palette, indices = noise((3, 65536), "u2"), noise((20, 30), "u2")
    tifffile.imwrite("palette.tif", indices, colormap=palette)
    assert_read_as(tmp_path / "palette.tif", np.dstack([channel[indices] for channel in palette]))
    multiplied = np.array([[(10, 20, 51, 51), (0, 0, 0, 0)]], "u1")
    tifffile.imwrite("multiplied.tif", multiplied, photometric="rgb", extrasamples=["assocalpha"])
    assert_read_as(tmp_path / "multiplied.tif", np.array([[(50, 100, 255, 51), (0, 0, 0, 0)]], "u1"), True)
    tifffile.imwrite("white.tif", image := noise((20, 30), "u2"), photometric="miniswhite")
    assert_read_as(tmp_path / "white.tif", 65535 - image)
    tifffile.imwrite("jpeg.tif", image := np.full((32, 48, 3), (200, 100, 50), "u1"), compression="jpeg")
    np.testing.assert_allclose(filter_image.read(tmp_path / "jpeg.tif").pixels().astype(int), image, atol=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.png out.png", "No such file"),
        ("text.png out.png", "not a .npy, PNG, JPEG or TIFF"),
        ("half.npy out.npy", "cannot read"),
        ("half.png out.png", "cannot read"),
        ("half.tif out.png", "cannot read"),
        ("pages.tif out.tif", "5 images"),
        ("line.npy out.npy", "rows, columns"),
        ("empty.npy out.npy", "not empty"),
        ("complex.npy out.npy", "integers or floats"),
        ("planes.npy out.npy", "channels to the end"),
        ("huge.npy out.npy", "too large for float32"),
        ("bright.npy out.npy", "too large for float16"),
        ("huge.npy out.png", "PNG cannot hold float64"),
        ("in.png out.jpg", "JPEG cannot hold 4 channels"),
        ("wide.npy out.jpg", "JPEG cannot hold a side"),
        ("in.png out.gif", "must end in"),
        ("in.png absent/out.png", "cannot write"),
        ("in.png folder.png", "not a plain file"),
        ("in.npy in.npy", "is the input"),
        ("in.npy link.npy", "is the input"),
        ("in.png out.png --memory-limit 1KiB", "smallest limit"),
        ("in.png out.png --memory-limit plenty", "not a size"),
        ("in.png out.png --device nonesuch", "no adapter"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(tmp_path, arguments, message):
    image = noise((20, 30, 4))
    arrays = {"in": image, "line": image.ravel(), "empty": image[:0], "complex": image * 1j}
    arrays |= {"planes": image.T, "huge": image * 1e300, "wide": noise((1, 70_000))}
    arrays["bright"] = (image * 250.0).astype("f2")
    for name, array in arrays.items():
        np.save(name, array)
    Image.fromarray(image).save("in.png")
    tifffile.imwrite("in.tif", image)
    tifffile.imwrite("pages.tif", noise((5, 20, 30)))
    for suffix in ("npy", "png", "tif"):
        (tmp_path / f"half.{suffix}").write_bytes((tmp_path / f"in.{suffix}").read_bytes()[:1200])
        (tmp_path / f"out.{suffix}").write_text("an earlier result")
    (tmp_path / "text.png").write_text("no picture")
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "link.npy").symlink_to("in.npy")

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}

    before = files()
    with pytest.raises(SystemExit, match=message) as refusal:
        run(*arguments.split())
    assert "\n" not in refusal.value.code
    assert files() == before


@pytest.mark.parametrize("arguments", ["in.png", "--sigma 0", "--sigma nan", "--amount inf"])
def test_bad_options(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments.split())
    assert "error:" in capsys.readouterr().err


def test_a_wrong_result_fails_the_check():
    unchanged = filter_image.Picture(lambda: noise((20, 30)))
    with pytest.raises(filter_image.ImageError, match="differs from SciPy"):
        filter_image.compare_with_scipy(unchanged, unchanged, 2, 1)


def test_only_a_deep_png_needs_imagecodecs(tmp_path):
    Image.fromarray(noise((20, 30, 3))).save("in.png")
    np.save("deep.npy", noise((20, 30, 3), "u2"))
    program = f"""if True:
        import runpy, sys
        sys.modules["imagecodecs"] = None
        main = runpy.run_path({filter_image.__file__!r})["main"]
        main(["in.png", "out.tif"])
        main(["deep.npy", "out.png"])
        """
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert (tmp_path / "out.tif").exists()
    assert errors.splitlines()[-1].startswith("error: a 16-bit PNG needs imagecodecs")


@pytest.mark.parametrize(("dtype", "rows"), [("f4", 8192), ("f8", 4096)])
def test_npy_files_are_never_in_memory_whole(dtype, rows):
    np.save("small.npy", noise((300, 4096), dtype))
    size = np.lib.format.open_memmap("large.npy", "w+", dtype, (rows, 4096)).nbytes
    program = f"""if True:
        import re, runpy
        main = runpy.run_path({filter_image.__file__!r})["main"]
        for name in "small.npy", "large.npy":
            main([name, "out.npy", "--memory-limit", "16MiB", "--sigma", "0.3"])
            print(re.search("VmHWM.*", open("/proc/self/status").read())[0])
        """
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    before, after = (1024 * int(kib) for kib in re.findall(r"VmHWM:\s*(\d+)", out))
    assert after - before < size / 2
