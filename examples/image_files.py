"""Reads and writes the .npy, PNG, JPEG and TIFF files of filter_image.py."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import tifffile
from numpy.typing import NDArray

Array = NDArray[Any]


class ImageError(Exception):
    """A file cannot be read, or cannot be written as asked."""


@dataclass(frozen=True)
class Picture:
    pixels: Callable[[], Array]
    """Gives the array. A .npy file is mapped anew each time, so that its pages do not pile up in memory."""
    alpha: bool = False
    """Whether the last channel is opacity, which is not filtered."""
    profile: bytes | None = None

    def channels(self) -> Array:
        """The array as (rows, columns, channels)."""
        return np.atleast_3d(self.pixels())


def convert(values: Array, into: Array) -> None:
    """Integers are rounded and saturate. A float that does not fit is an error."""
    if into.dtype.kind != "f":
        bounds = np.iinfo(into.dtype)
        # The largest value of a wide integer would round up, and out of range, as a float.
        highest = np.floor(np.nextafter(values.dtype.type(bounds.max + 1), 0))
        values = np.rint(values).clip(bounds.min, highest)
    try:
        with np.errstate(over="raise"):
            into[...] = values
    except FloatingPointError:
        raise ImageError(f"some values are too large for {into.dtype.name}") from None


def _deep_png_codec() -> ModuleType:
    """Imported late, so that other files need no imagecodecs."""
    try:
        import imagecodecs
    except ImportError:
        raise ImageError(
            'a 16-bit PNG needs imagecodecs. In the checkout, run: pip install ".[images]"'
        ) from None
    return imagecodecs


# Reading

_ORIENTATION = 274  # the tag's number, in EXIF and in TIFF


def read(path: Path) -> Picture:
    """The file's content decides how it is read, not its name."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
        if head.startswith(b"\x93NUMPY"):
            picture = _read_npy(path)
        elif head.startswith((b"II", b"MM")):
            picture = _read_tiff(path)
        else:
            picture = _read_with_pillow(path, deep_png=head[1:4] == b"PNG" and head[24:25] == b"\x10")
    except PIL.UnidentifiedImageError:
        raise ImageError(f"cannot read {path}: it is not a .npy, PNG, JPEG or TIFF file") from None
    except Exception as error:  # each decoder has its own errors for a damaged file
        raise ImageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    pixels = picture.pixels()
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "uif":
        raise ImageError(
            f"{path} holds {pixels.dtype} {pixels.shape}, but an image is integers or floats, "
            "as (rows, columns) or (rows, columns, channels), and is not empty"
        )
    return picture


def _read_npy(path: Path) -> Picture:
    picture = Picture(_mapper(np.load(path, mmap_mode="r"), "r"))
    shape = picture.pixels().shape
    if len(shape) == 3 and shape[2] > max(4, shape[0]):
        raise ImageError(f"its shape {shape} is not (rows, columns, channels): move the channels to the end")
    return picture


def _mapper(mapped: np.memmap[Any, Any], mode: str) -> Callable[[], Array]:
    """Maps the same file again. np.load would parse its header, which is not thread-safe on Python 3.11."""
    order = "F" if np.isfortran(mapped) else "C"
    return partial(np.memmap, mapped.filename, mapped.dtype, mode, mapped.offset, mapped.shape, order)


def _read_tiff(path: Path) -> Picture:
    with tifffile.TiffFile(path) as tiff:
        if (count := sum(not (page.is_reduced or page.is_mask) for page in tiff.pages)) != 1:
            raise ImageError(f"it holds {count} images, and only single images are filtered")
        page = tiff.pages.first
        if page.axes not in ("YX", "YXS", "SYX") or tiff.series[0].size > page.size:
            raise ImageError("it holds a volume, and only single images are filtered")
        kind = tifffile.PHOTOMETRIC(page.photometric).name
        if kind == "YCBCR" and page.compression == tifffile.COMPRESSION.JPEG:
            kind = "RGB"  # once decoded
        deep_palette = kind == "PALETTE" and page.bitspersample > 8
        if not (deep_palette or (kind in ("MINISBLACK", "MINISWHITE", "RGB") and page.bitspersample >= 8)):
            return _read_with_pillow(path, deep_png=False)

        pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
        if deep_palette:
            pixels = page.colormap.T[pixels]
        white = (1 << page.bitspersample) - 1 if pixels.dtype.kind == "u" else 1
        if kind == "MINISWHITE":
            grey = np.atleast_3d(pixels)[..., 0]
            grey[...] = white - grey
        last = page.extrasamples[-1] if page.extrasamples else tifffile.EXTRASAMPLE.UNSPECIFIED
        if last == tifffile.EXTRASAMPLE.ASSOCALPHA:  # the colours have been multiplied by their opacity
            colours, opacity = pixels[..., :-1], pixels[..., -1:] / white
            convert(colours / np.where(opacity > 0, opacity, 1), colours)
        pixels = _upright(pixels, page.tags.valueof(_ORIENTATION))
        return Picture(lambda: pixels, last != tifffile.EXTRASAMPLE.UNSPECIFIED, page.iccprofile)


def _read_with_pillow(path: Path, deep_png: bool) -> Picture:
    PIL.Image.MAX_IMAGE_PIXELS = None  # large images are the point
    # Given a name, Pillow would map the file, and then scrambles a rotated TIFF.
    with path.open("rb") as file, PIL.Image.open(file, formats=["PNG", "JPEG", "TIFF"]) as image:
        if image.format == "PNG" and image.n_frames > 1:
            raise ImageError("it is an animation, and only single images are filtered")
        image.load()
        if deep_png:  # Pillow keeps only 8 bits of each colour
            pixels = _deep_png_codec().png_decode(path.read_bytes())
        else:
            mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
            pixels = np.asarray(image.convert(mode + "A" * image.has_transparency_data))
        pixels = _upright(pixels, image.getexif().get(_ORIENTATION))
        profile = None if image.mode in ("CMYK", "LAB") else image.info.get("icc_profile")
    return Picture(lambda: pixels, pixels.shape[2:] in ((2,), (4,)), profile)


def _upright(pixels: Array, orientation: object) -> Array:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


# Writing


class Format(NamedTuple):
    name: str
    dtypes: tuple[str, ...]
    depths: tuple[int, ...]
    longest_side: int


_PNG = Format("PNG", ("uint8", "uint16"), (1, 2, 3, 4), 1_000_000)
_JPEG = Format("JPEG", ("uint8",), (1, 3), 65_500)
_NARROW_FORMATS = {".png": _PNG, ".jpg": _JPEG, ".jpeg": _JPEG}
_SUFFIXES = (".npy", *_NARROW_FORMATS, ".tif", ".tiff")


def in_memory_like(source: Picture) -> Picture:
    model = source.pixels()
    pixels = np.empty(model.shape, model.dtype.newbyteorder("="))
    return replace(source, pixels=lambda: pixels)


@contextmanager
def writing(path: Path, source: Picture) -> Iterator[Picture]:
    """A picture to fill. It takes the place of `path` only once it is whole."""
    model, suffix, place = source.pixels(), path.suffix.lower(), path.resolve()
    _check_holds(path, source.channels())
    if place.exists() and not place.is_file():
        raise ImageError(f"cannot write {path}: it is not a plain file")
    try:
        with tempfile.TemporaryDirectory(dir=place.parent, prefix=".filter_image-") as folder:
            draft = Path(folder, "draft" + suffix)
            if suffix == ".npy":
                # A mapped file that finds the disk full ends the process with a signal.
                if shutil.disk_usage(folder).free < model.nbytes:
                    raise ImageError(f"cannot write {path}: the disk has no room for {model.nbytes:,} bytes")
                form = model.dtype, model.shape, np.isfortran(model)
                yield replace(source, pixels=_mapper(np.lib.format.open_memmap(draft, "w+", *form), "r+"))
            else:
                yield (target := in_memory_like(source))
                _encode(draft, target)
            draft.replace(place)
    except OSError as error:
        raise ImageError(f"cannot write {path}: {error.strerror or error}") from error


def _check_holds(path: Path, image: Array) -> None:
    suffix, (height, width, depth) = path.suffix.lower(), image.shape
    if suffix not in _SUFFIXES:
        raise ImageError(f"cannot write {path}: its name must end in one of {', '.join(_SUFFIXES)}")
    if (narrow := _NARROW_FORMATS.get(suffix)) is None:
        return
    for fits, what in (
        (image.dtype.name in narrow.dtypes, f"{image.dtype.name} pixels"),
        (depth in narrow.depths, f"{depth} channels"),
        (max(height, width) <= narrow.longest_side, f"a side of {max(height, width):,} pixels"),
    ):
        if not fits:
            raise ImageError(f"cannot write {path}: {narrow.name} cannot hold {what}. Use .tif or .npy")
    if image.dtype.name == "uint16" and depth > 1:
        _deep_png_codec()  # fails now, and not after the filter has run


def _encode(path: Path, picture: Picture) -> None:
    depth = picture.channels().shape[2]
    pixels = picture.channels()[..., 0] if depth == 1 else picture.channels()
    if path.suffix not in _NARROW_FORMATS:
        colours = 3 if depth in (3, 4) and depth - picture.alpha >= 3 else 1
        extras = ["unspecified"] * (depth - colours - picture.alpha) + ["unassalpha"] * picture.alpha
        tifffile.imwrite(
            path,
            pixels,
            photometric="rgb" if colours == 3 else "minisblack",
            planarconfig="contig" if depth > 1 else None,
            extrasamples=extras or None,
            iccprofile=picture.profile,
        )
    elif pixels.dtype == np.uint16 and depth > 1:
        path.write_bytes(_deep_png_codec().png_encode(pixels))
    else:
        PIL.Image.fromarray(pixels).save(path, quality=95, icc_profile=picture.profile)
