"""Writes TIFF files, a page at a time."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from .pictures import Fill, Picture, Stack, filled, visible

LARGEST_CLASSIC = (1 << 32) - (1 << 25)
"""The bytes of pixels that 32-bit offsets reach, with room left for tags."""


def write(path: Path, stack: Stack, fill: Fill) -> None:
    first = next(stack.pages)
    options = stack.tiff_options or {"bigtiff": stack.size * first.pixels().nbytes > LARGEST_CLASSIC}
    with tifffile.TiffWriter(path, **options) as tiff:
        for page in itertools.chain([first], stack.pages):
            _write_page(tiff, filled(page, fill))


def _write_page(tiff: tifffile.TiffWriter, page: Picture) -> None:
    options = _plain_options(page) | page.tiff_options
    image = page.channels() if options.get("bitspersample") == 1 else visible(page.channels())
    if image.shape[2] == 1:
        image, options["planarconfig"] = image[..., 0], None
    elif options["planarconfig"] == tifffile.PLANARCONFIG.SEPARATE:
        image = np.moveaxis(image, -1, 0)
    tiff.write(image, metadata=None, **options)


def _plain_options(page: Picture) -> dict[str, Any]:
    depth = page.channels().shape[2]
    colours = 3 if depth in (3, 4) and depth - page.alpha >= 3 else 1
    extras = ["unspecified"] * (depth - colours - page.alpha) + ["unassalpha"] * page.alpha
    return {
        "photometric": "rgb" if colours == 3 else "minisblack",
        "planarconfig": tifffile.PLANARCONFIG.CONTIG,
        "extrasamples": extras or None,
        "iccprofile": page.profile,
        "resolution": page.dpi,
    }
