"""Reads and writes .npy files, which are mapped and never in memory whole."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .pictures import Array, Fill, ImageError, Picture, Stack, UnfitError


@contextmanager
def reading(path: Path) -> Iterator[Stack]:
    picture = Picture(_mapper(np.load(path, mmap_mode="r"), "r"))
    shape = picture.pixels().shape
    if len(shape) == 3 and shape[2] > max(4, shape[0]):
        raise ImageError(f"its shape {shape} is not (rows, columns, channels): move the channels to the end")
    yield Stack(iter([picture]))


def write(path: Path, stack: Stack, fill: Fill) -> None:
    """Several pages become the leading axes of one array."""
    first = next(stack.pages)
    model = first.pixels()
    # A mapped file that finds the disk full ends the process with a signal.
    if shutil.disk_usage(path.parent).free < (size := stack.size * model.nbytes):
        raise UnfitError(f"the disk has no room for {size:,} bytes")
    form = model.dtype, stack.shape + model.shape, np.isfortran(model) and not stack.shape
    whole = _mapper(np.lib.format.open_memmap(path, "w+", *form), "r+")
    for index, page in zip(np.ndindex(stack.shape), itertools.chain([first], stack.pages), strict=True):
        if (page.pixels().shape, page.pixels().dtype) != (model.shape, model.dtype):
            raise UnfitError("one array cannot hold pages of different shapes or types. Use .tif")
        fill(page, replace(page, pixels=lambda index=index: whole()[index]))


def _mapper(mapped: np.memmap[Any, Any], mode: str) -> Callable[[], Array]:
    """Maps the same file again. np.load would parse its header, which is not thread-safe on Python 3.11."""
    order = "F" if np.isfortran(mapped) else "C"
    return partial(np.memmap, mapped.filename, mapped.dtype, mode, mapped.offset, mapped.shape, order)
