"""Reads and writes the files of filter_image.py, page by page."""

from .files import reading, write
from .pictures import Array, Fill, ImageError, Picture, Stack, convert, filled
from .wide import Narrowed, Widened

__all__ = [
    "Array",
    "Fill",
    "ImageError",
    "Narrowed",
    "Picture",
    "Stack",
    "Widened",
    "convert",
    "filled",
    "reading",
    "write",
]
