"""What every format is read into, and written from."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ORIENTATION = 274
"""The tag's number, in EXIF and in TIFF."""


class ImageError(Exception):
    """A file cannot be read, or cannot be written as asked."""


class UnfitError(ImageError):
    """The output has no way to hold these pages."""


@dataclass(frozen=True)
class Picture:
    """One page."""

    pixels: Callable[[], Array]
    """Gives the array. A .npy file is mapped anew each time, so that its pages do not pile up in memory."""
    alpha: bool = False
    """Whether the last channel is opacity, which is not filtered."""
    nodata: np.number[Any] | None = None
    """The value that marks a missing sample, in the pixels' type."""
    profile: bytes | None = None
    dpi: tuple[float, float] | None = None
    duration: float | None = None
    """In milliseconds, for a frame of an animation."""
    tiff_options: dict[str, Any] = field(default_factory=dict)
    """What tifffile needs to write the page as it was."""

    def channels(self) -> Array:
        """The array as (rows, columns, channels)."""
        return np.atleast_3d(self.pixels())

    def holes(self, values: Array) -> Array:
        """Which of these samples are missing."""
        unusable = ~np.isfinite(values)
        return unusable if self.nodata is None else unusable | (values == self.nodata)

    def upright(self, orientation: object) -> "Picture":
        pixels, dpi = self.pixels(), self.dpi
        if orientation in (5, 6, 7, 8):
            pixels, dpi = pixels.swapaxes(0, 1), dpi and (dpi[1], dpi[0])
        if orientation in (2, 3, 6, 7):
            pixels = pixels[:, ::-1]
        if orientation in (3, 4, 7, 8):
            pixels = pixels[::-1]
        return replace(self, pixels=lambda: pixels, dpi=dpi)


class Stack(NamedTuple):
    """A file's pages. Each is decoded when it is reached."""

    pages: Iterator[Picture]
    shape: tuple[int, ...] = ()
    """The axes along which the pages lie, such as time and depth. A single image has none."""
    plays: int = 0
    """How often an animation runs, with 0 for ever."""
    tiff_options: dict[str, Any] | None = None
    """What tifffile needs to start a file like this one."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Fill = Callable[[Picture, Picture], None]
"""Sets the pixels of the second picture from those of the first."""


def filled(source: Picture, fill: Fill) -> Picture:
    """A new picture in memory."""
    model = source.pixels()
    pixels = np.empty(model.shape, model.dtype.newbyteorder("="))
    fill(source, target := replace(source, pixels=lambda: pixels))
    return target


def convert(values: Array, into: Array) -> None:
    """Integers and booleans are rounded and saturate. A float that does not fit is an error."""
    if into.dtype.kind == "b":
        values = values > 0.5
    elif into.dtype.kind != "f":
        bounds = np.iinfo(into.dtype)
        # The largest value of a wide integer would round up, and out of range, as a float.
        highest = np.floor(np.nextafter(values.dtype.type(bounds.max + 1), 0))
        values = np.rint(values).clip(bounds.min, highest)
    try:
        with np.errstate(over="raise"):
            into[...] = values
    except FloatingPointError:
        raise ImageError(f"some values are too large for {into.dtype.name}") from None


def visible(pixels: Array) -> Array:
    """Booleans as black and white bytes, which every viewer shows."""
    return pixels * np.uint8(255) if pixels.dtype == bool else pixels
