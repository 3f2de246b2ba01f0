"""Reads and writes PNG, JPEG and WebP files, still or animated, with Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from .pictures import ORIENTATION, Array, Fill, ImageError, Picture, Stack, UnfitError, filled, visible


class Format(NamedTuple):
    name: str
    dtypes: tuple[str, ...]
    depths: tuple[int, ...]
    longest_side: int
    animates: bool
    options: dict[str, Any]


_PNG = Format("PNG", ("bool", "uint8", "uint16"), (1, 2, 3, 4), 1_000_000, True, {})
_JPEG = Format("JPEG", ("bool", "uint8"), (1, 3), 65_500, False, {"quality": 95})
_WEBP = Format("WebP", ("bool", "uint8"), (1, 2, 3, 4), 16_383, True, {"lossless": True, "exact": True})
FORMATS = {".png": _PNG, ".jpg": _JPEG, ".jpeg": _JPEG, ".webp": _WEBP}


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


@contextmanager
def reading(path: Path) -> Iterator[Stack]:
    with path.open("rb") as file:
        deep = file.read(25)[24:] == b"\x10"
    with opened(path) as image:
        # A JPEG's further frames are previews, and a PNG's default image stands in for its animation.
        frames = range(image.info.get("default_image", 0), getattr(image, "n_frames", 1))
        frames = frames[:1] if image.format == "MPO" else frames
        pixels = None
        if deep and image.format == "PNG":  # Pillow keeps only 8 bits of each colour
            if image.n_frames > 1:
                raise ImageError("it is a 16-bit animation, and only those of 8 bits are filtered")
            pixels = _deep_png_codec().png_decode(path.read_bytes())
        pages = (decode(image, frame, pixels) for frame in frames)
        yield Stack(pages, (len(frames),) if len(frames) > 1 else (), plays=image.info.get("loop", 1))


@contextmanager
def opened(path: Path) -> Iterator[PIL.Image.Image]:
    PIL.Image.MAX_IMAGE_PIXELS = None  # large images are the point
    # Given a name, Pillow would map the file, and then scrambles a rotated TIFF.
    with path.open("rb") as file:
        try:
            image = PIL.Image.open(file, formats=["PNG", "JPEG", "TIFF", "WEBP"])
        except PIL.UnidentifiedImageError:
            raise ImageError("it is not a .npy, PNG, JPEG, TIFF or WebP file") from None
        with image:
            yield image


def decode(image: PIL.Image.Image, frame: int, pixels: Array | None = None) -> Picture:
    """A frame as upright grey or RGB, with any alpha. `pixels` are used in place of Pillow's."""
    image.seek(frame)
    image.load()
    if pixels is None:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        pixels = np.asarray(image.convert(mode + "A" * image.has_transparency_data))
    dpi = tuple(map(float, image.info.get("dpi", (0, 0))))
    return Picture(
        lambda: pixels,
        alpha=pixels.shape[2:] in ((2,), (4,)),
        profile=None if image.mode in ("CMYK", "LAB") else image.info.get("icc_profile"),
        dpi=dpi if dpi[0] > 0 and dpi[1] > 0 else None,
        duration=image.info.get("duration"),
    ).upright(image.getexif().get(ORIENTATION))


# Writing


def write(path: Path, stack: Stack, fill: Fill) -> None:
    form, pages = FORMATS[path.suffix], []
    for page in stack.pages:
        _check_holds(form, page, stack.size)
        pages.append(filled(page, fill))
    first = pages[0]
    if _is_deep(first.channels()):
        path.write_bytes(_deep_png_codec().png_encode(first.channels()))
        return
    image, *others = map(_to_pillow, pages)
    options = form.options | {"icc_profile": first.profile}
    if first.dpi and max(first.dpi) < 1 << 16:  # a JPEG has 16 bits for it
        options["dpi"] = first.dpi
    if others:
        durations = [page.duration for page in pages]
        options |= {"save_all": True, "append_images": others, "duration": durations, "loop": stack.plays}
    image.save(path, **options)


def _check_holds(form: Format, page: Picture, pages: int) -> None:
    image = page.channels()
    height, width, depth = image.shape
    for fits, what in (
        (pages == 1 or (form.animates and page.duration is not None), f"{pages} images"),
        (image.dtype.name in form.dtypes, f"{image.dtype.name} pixels"),
        (depth in form.depths, f"{depth} channels"),
        (max(height, width) <= form.longest_side, f"a side of {max(height, width):,} pixels"),
    ):
        if not fits:
            raise UnfitError(f"{form.name} cannot hold {what}. Use .tif or .npy")
    if _is_deep(image):
        _deep_png_codec()  # fails now, and not after the filter has run


def _is_deep(image: Array) -> bool:
    """Whether it is beyond Pillow."""
    return image.dtype.name == "uint16" and image.shape[2] > 1


def _to_pillow(page: Picture) -> PIL.Image.Image:
    image = visible(page.channels())
    return PIL.Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
