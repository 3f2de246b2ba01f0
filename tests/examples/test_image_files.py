import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps, ImageSequence

from examples import image_files
from tests.examples.images import assert_sharpened, noise, run

pytestmark = pytest.mark.usefixtures("image_folder")


def read(path):
    with image_files.reading(path) as stack:
        [page] = stack.pages
    return page


def assert_read_as(path, pixels, alpha=False):
    picture = read(path)
    np.testing.assert_array_equal(picture.pixels(), pixels, strict=True)
    assert picture.alpha == alpha


def tags(name, *codes):
    with tifffile.TiffFile(name) as tiff:
        return [[page.aspage().tags.valueof(code) for code in codes] for page in tiff.pages]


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
    assert read(tmp_path / "out.tif").alpha == ("extrasamples" in options)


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
    np.testing.assert_allclose(read(tmp_path / "jpeg.tif").pixels().astype(int), image, atol=3)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u1"])
def test_min_is_white_keeps_its_values_and_its_mark(dtype):
    image = np.full((20, 30), 100, dtype)
    tifffile.imwrite("in.tif", image, photometric="miniswhite")
    run("in.tif", "out.tif", "--amount", "0")
    np.testing.assert_array_equal(tifffile.imread("out.tif"), image, strict=True)
    assert tags("out.tif", 262) == [[tifffile.PHOTOMETRIC.MINISWHITE]]
    run("in.tif", "out.npy", "--amount", "0")
    assert (np.load("out.npy") == (155 if dtype == "u1" else 100)).all()


GEO_TAGS = [
    (33550, "d", 3, (30.0, 30.0, 0.0)),
    (33922, "d", 6, (0, 0, 0, 440720.0, 3751320.0, 0)),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 1026, 34737, 7, 0)),
    (34736, "d", 1, 298.257),
    (34737, "s", 0, "WGS 84|"),
    (42112, "s", 0, '<GDALMetadata><Item name="unit">\u00b5m</Item></GDALMetadata>'.encode()),
]


@pytest.mark.parametrize(
    ("dtype", "text", "nodata", "order"),
    [
        ("i2", "-9999", -9999, "<"),
        ("i2", "-9999.0", -9999, ">"),
        ("f4", "-3.40282e+38", np.finfo("f4").min, "<"),
        ("f4", "nan", np.nan, ">"),
        ("f8", "-9999.9", -9999.9, "<"),
        ("u2", "-9999", None, "<"),
    ],
)
def test_geotiff(dtype, text, nodata, order):
    image = noise((2, 30, 40)).astype(dtype)
    if nodata is not None:
        image[0, 10:20, 5:] = nodata
    extras = [*GEO_TAGS, (42113, "s", 0, text)]
    options = {"planarconfig": "separate", "resolution": ((10, 3), (7, 2)), "resolutionunit": "centimeter"}
    with tifffile.TiffWriter("in.tif", byteorder=order) as tiff:
        tiff.write(image, extratags=extras, metadata=None, **options)
        tiff.write(image[:, ::2, ::2], subfiletype=1, metadata=None, **options)
    run("in.tif", "out.tif", "--check")
    assert_sharpened(tifffile.imread("out.tif"), image, nodata=nodata, axes=(1, 2))
    codes = [282, 283, 296, *(tag[0] for tag in extras)]
    assert tags("out.tif", *codes) == tags("in.tif", *codes)[:1]


@pytest.mark.parametrize("nodata", [-9999, np.finfo("f4").min, np.nan])
def test_tiles_that_a_sparse_file_leaves_out_are_holes(tmp_path, nodata):
    image = noise((16, 32), "f4")
    image[:, 16:] = nodata
    options = {"tile": (16, 16), "extratags": [(42113, "s", 0, str(float(nodata)))]}
    tifffile.imwrite("in.tif", iter([image[:, :16], None]), shape=image.shape, dtype="f4", **options)
    assert_read_as(tmp_path / "in.tif", image)


@pytest.mark.parametrize("has_one_mask", [True, False])
def test_lerc_keeps_its_nans(tmp_path, has_one_mask):
    image = noise((16, 32, 3), "f4")
    image[image[..., 0] < 0.2 if has_one_mask else image < 0.2] = np.nan

    def encoded(tile):  # as libtiff does it
        tile = tile if has_one_mask else np.moveaxis(tile, -1, 0).copy()
        valid = ~np.isnan(tile[..., 0] if has_one_mask else tile)
        return imagecodecs.lerc_encode(np.nan_to_num(tile), masks=valid, planar=not has_one_mask)

    tiles = map(encoded, np.hsplit(image, 2))
    options = {"tile": (16, 16), "compression": "lerc", "photometric": "rgb"}
    tifffile.imwrite("in.tif", tiles, shape=(13, 27, 3), dtype="f4", **options)
    assert_read_as(tmp_path / "in.tif", image[:13, :27])


def test_a_map_of_few_bits_keeps_its_values():
    image = noise((20, 30)) >> 4
    packed = (image[:, ::2] << 4 | image[:, 1::2]).tobytes()
    extras = [(42113, "s", 0, "15")]
    tifffile.imwrite("in.tif", iter([packed + bytes(300)]), shape=image.shape, dtype="u1", extratags=extras)
    with tifffile.TiffFile("in.tif", mode="r+") as tiff:
        tiff.pages.first.tags["BitsPerSample"].overwrite(4)
        tiff.pages.first.tags["StripByteCounts"].overwrite(len(packed))
    run("in.tif", "out.tif")
    assert_sharpened(tifffile.imread("out.tif"), image, nodata=15)


def test_statistics_of_the_unfiltered_pixels_are_dropped():
    xml = '<GDALMetadata>\n{}  <Item name="unit">m</Item>\n</GDALMetadata>'
    statistics = '  <Item name="STATISTICS_MAXIMUM" sample="0">255</Item>\n'
    tifffile.imwrite("in.tif", noise((20, 30)), extratags=[(42112, "s", 0, xml.format(statistics))])
    run("in.tif", "out.tif")
    assert tags("out.tif", 42112) == [[xml.format("")]]


def test_nodata_on_the_first_page_holds_for_the_whole_stack():
    image = noise((2, 20, 30), "i2")
    image[:, 5:9] = -9999
    tifffile.imwrite("in.tif", image, extratags=[(42113, "s", 0, "-9999", True)])
    run("in.tif", "out.tif")
    assert_sharpened(tifffile.imread("out.tif"), image, nodata=-9999, axes=(1, 2))


def test_a_palette_keeps_its_holes(tmp_path):
    palette = np.zeros((3, 256), "u2")
    palette[:, :3] = np.array([(9, 9, 9), (0, 50, 60), (70, 80, 90)]).T * 257
    tifffile.imwrite(
        "in.tif", np.array([[0, 1, 2]], "u1"), colormap=palette, extratags=[(42113, "s", 0, "0")]
    )
    assert_read_as(tmp_path / "in.tif", np.array([[(0, 0, 0), (1, 50, 60), (70, 80, 90)]], "u1"))


def test_a_mask_is_kept_as_it_is():
    image, mask = noise((20, 30)), noise((20, 30)) > 50
    with tifffile.TiffWriter("in.tif") as tiff:
        tiff.write(image, metadata=None)
        tiff.write(mask, photometric="mask", subfiletype=4, metadata=None)
    run("in.tif", "out.tif", "--amount", "-1")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.pages[1].is_mask
        np.testing.assert_array_equal(tiff.pages[1].asarray(), mask, strict=True)


IMAGEJ = {"spacing": 2.5, "unit": "um", "Labels": list("abcdef"), "Info": "d\u00e9tails"}


@pytest.mark.parametrize(
    ("axes", "shape", "options", "metadata"),
    [
        ("QYX", (5, 20, 30), {}, None),
        ("TZYX", (2, 2, 20, 30), {"compression": "zlib"}, {"note": "kept"}),
        ("ZYX", (2, 20, 30), {"truncate": True}, {}),
        ("ZYX", (2, 32, 32), {"volumetric": True, "tile": (16, 16)}, {}),
        ("ZCYX", (3, 2, 20, 30), {"imagej": True, "byteorder": ">"}, IMAGEJ),
        ("ZCYX", (3, 2, 20, 30), {"imagej": True, "truncate": True}, IMAGEJ),
        ("TYXS", (2, 20, 30, 3), {"imagej": True}, {"finterval": 0.5}),
        (
            "TCYX",
            (2, 2, 20, 30),
            {"ome": True},
            {"PhysicalSizeX": 0.25, "Channel": {"Name": ["\u03b1", "b"]}},
        ),
        ("ZSYX", (2, 3, 20, 30), {"ome": True, "photometric": "rgb", "planarconfig": "separate"}, {}),
    ],
)
def test_stacks_keep_their_axes_and_metadata(axes, shape, options, metadata):
    image, plane = noise(shape), (axes.index("Y"), axes.index("X"))
    metadata = {} if metadata is None else metadata | {"axes": axes}
    tifffile.imwrite("in.tif", image, resolution=(4, 5), metadata=metadata, **options)
    run("in.tif", "out.tif")
    with tifffile.TiffFile("in.tif") as before, tifffile.TiffFile("out.tif") as after:
        [series] = after.series
        assert (series.axes, series.kind) == (axes, before.series[0].kind)
        assert_sharpened(result := series.asarray(), image, axes=plane)
        for name in "shaped_metadata", "imagej_metadata", "ome_metadata":
            assert getattr(after, name) == getattr(before, name)
        assert after.pages.first.resolution == (4, 5)
        assert not after.is_imagej or series.dataoffset, "ImageJ needs the planes in one piece"
    run("in.tif", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), np.moveaxis(result, 1, -1) if "SY" in axes else result)


def test_imagej_keeps_its_lookup_table():
    image, table = noise((2, 20, 30)), noise((3, 256), "u2")
    tifffile.imwrite("in.tif", image, imagej=True, colormap=table)
    run("in.tif", "out.tif")
    assert_sharpened(tifffile.imread("out.tif"), image, axes=(1, 2))
    np.testing.assert_array_equal(tags("out.tif", 320)[0][0], table)


@pytest.mark.parametrize("ome", [False, True])
def test_pages_of_different_shapes_and_types(ome):
    images = [noise((20, 30), "u2"), noise((9, 11, 3)), noise((15, 7), "f4")]
    with tifffile.TiffWriter("in.tif", ome=ome) as tiff:
        for image in images:
            tiff.write(image)
    run("in.tif", "out.tif", "--check")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.is_ome == ome
        for series, image in zip(tiff.series, images, strict=True):
            assert_sharpened(series.asarray(), image)


def test_pages_that_need_converting():
    pages = [
        Image.fromarray(noise((20 + n, 30, 3))).convert(mode) for n, mode in enumerate(["1", "CMYK", "P"])
    ]
    pages[0].save("in.tif", save_all=True, append_images=pages[1:], dpi=(204, 98))
    run("in.tif", "out.tif")
    for number, (page, mode) in enumerate(zip(pages, ["L", "RGB", "RGB"], strict=True)):
        assert_sharpened(tifffile.imread("out.tif", key=number), np.asarray(page.convert(mode)))
    assert tags("out.tif", 282, 283) == 3 * [[(204, 1), (98, 1)]]


@pytest.mark.parametrize("second", ["in", "other"])
def test_ome_metadata_never_leads_to_unfiltered_planes(capsys, second):
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="{z}"><UUID FileName="{name}.tif">{name}</UUID></TiffData>'
        for z, name in enumerate(["in", second])
    )
    xml = f"""<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="in">
        <Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint8"
        SizeX="30" SizeY="20" SizeZ="2" SizeC="1" SizeT="1">{planes}</Pixels></Image></OME>"""
    tifffile.imwrite("in.tif", image := noise((2, 20, 30)), description=xml, metadata=None)
    run("in.tif", "out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert_sharpened(tiff.asarray(), image, axes=(1, 2))
        assert ".tif" not in tiff.pages.first.description
        assert tiff.is_ome == (second == "in") == ("left out" not in capsys.readouterr().err)


@pytest.mark.parametrize(("source", "output"), [("in.png", "out.tif"), ("in.tif", "out.jpg")])
def test_resolution_is_kept_between_formats(source, output):
    Image.fromarray(noise((20, 30))).save(source, dpi=(300, 150))
    run(source, output)
    with Image.open(output) as result:
        assert tuple(map(float, result.info["dpi"])) == pytest.approx((300, 150), abs=0.02)


@pytest.mark.parametrize(("depth", "lossless"), [(3, False), (4, True)])
def test_webp(depth, lossless):
    Image.fromarray(noise((20, 30, depth))).save("in.webp", lossless=lossless)
    run("in.webp", "out.webp")
    with Image.open("in.webp") as before, Image.open("out.webp") as after:
        assert_sharpened(np.asarray(after), np.asarray(before), depth == 4)


@pytest.mark.parametrize(("source", "output"), [("in.webp", "out.png"), ("in.png", "out.webp")])
def test_animations_keep_their_timing(source, output):
    images, durations = noise((3, 20, 30, 3)), [40, 70, 100]
    first, *others = map(Image.fromarray, images)
    first.save(source, save_all=True, append_images=others, duration=durations, loop=2, lossless=True)
    run(source, output)
    with Image.open(output) as result:
        assert result.info["loop"] == 2
        for frame, image, duration in zip(ImageSequence.Iterator(result), images, durations, strict=True):
            assert_sharpened(np.asarray(frame.convert("RGB")), image)
            assert frame.info["duration"] == duration


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.png out.png", "No such file"),
        ("text.png out.png", "not a .npy, PNG, JPEG, TIFF or WebP"),
        ("half.npy out.npy", "cannot read"),
        ("half.png out.png", "cannot read"),
        ("half.tif out.png", "cannot read"),
        ("half-pages.tif out.tif", "cut short"),
        ("pages.tif out.png", "PNG cannot hold 5 images"),
        ("uneven.tif out.npy", "different shapes"),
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
    (tmp_path / "half-pages.tif").write_bytes((tmp_path / "pages.tif").read_bytes()[:1200])
    for page in image, image[1:]:
        tifffile.imwrite("uneven.tif", page, append=True)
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
