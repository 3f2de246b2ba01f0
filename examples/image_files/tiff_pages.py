"""Makes a picture of a TIFF page's samples, which are not always its colours."""

from dataclasses import replace
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from . import tiff_tags
from .pictures import ORIENTATION, Array, Picture, convert

_GREY_OR_RGB = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)


def is_understood(page: TiffPage, for_tiff: bool) -> bool:
    """Whether `interpret` takes it. Pillow converts the rest, such as CMYK and faxes."""
    kind = _kind(page)
    if kind == PHOTOMETRIC.PALETTE:
        return page.samplesperpixel == 1
    # Pillow would stretch samples of a few bits to 8, and a map's tags speak of the stored values.
    is_map = "GDAL_NODATA" in page.tags or (for_tiff and tiff_tags.is_geographic(page))
    return page.is_mask or (
        kind in _GREY_OR_RGB and (page.bitspersample >= 8 or is_map or _is_measured(page, for_tiff))
    )


def interpret(page: TiffPage, stored: Array, for_tiff: bool, keep_layout: bool) -> Picture:
    kind, nodata, pixels = _kind(page), tiff_tags.nodata(page, stored), stored
    white = (1 << page.bitspersample) - 1 if stored.dtype.kind == "u" else 1
    extras = list(page.extrasamples)
    options: dict[str, Any] = {}

    if kind == PHOTOMETRIC.PALETTE and _is_measured(page, for_tiff):
        options["colormap"] = page.colormap
    elif kind == PHOTOMETRIC.PALETTE:
        palette = page.colormap.T if page.bitspersample > 8 else (page.colormap.T >> 8).astype(np.uint8)
        kind, pixels = PHOTOMETRIC.RGB, palette.take(stored, axis=0)
    elif kind == PHOTOMETRIC.MINISWHITE and stored.dtype.kind == "u" and not for_tiff:
        pixels = stored.copy()  # no other format has the mark. Signed samples and floats have no set white
        grey = np.atleast_3d(pixels)[..., 0]
        grey[...] = white - grey
    if extras[-1:] == [EXTRASAMPLE.ASSOCALPHA]:  # the colours have been multiplied by their opacity
        pixels, extras[-1] = pixels.copy(), EXTRASAMPLE.UNASSALPHA
        colours, opacity = pixels[..., :-1], pixels[..., -1:] / white
        convert(colours / np.where(opacity > 0, opacity, 1), colours)
    if nodata is not None and pixels is not stored:
        _restore_holes(np.atleast_3d(pixels), np.atleast_3d(stored), nodata)

    options |= {"photometric": kind, "extrasamples": extras or None}
    if stored.dtype == bool and pixels is stored:
        options["bitspersample"] = 1
    if keep_layout and page.samplesperpixel > 1:
        options["planarconfig"] = page.planarconfig
    alpha = page.is_mask or extras[-1:] == [EXTRASAMPLE.UNASSALPHA]
    picture = Picture(
        lambda: pixels, alpha, nodata, page.iccprofile, tiff_tags.dpi(page), tiff_options=options
    )
    if not keep_layout:
        picture = picture.upright(page.tags.valueof(ORIENTATION))
    return with_tags(page, picture, keep_layout)


def with_tags(page: TiffPage, picture: Picture, keep_layout: bool = False) -> Picture:
    """Unless the layout is kept, the picture is already upright."""
    orientation = page.tags.get(ORIENTATION)
    turned = not keep_layout and orientation is not None and orientation.value in (5, 6, 7, 8)
    same_shape = picture.channels().shape[2] == page.samplesperpixel and (
        keep_layout or picture.pixels().shape == page.shape
    )
    tags = tiff_tags.kept(page, reshaped=not same_shape)
    if keep_layout and orientation is not None:
        tags.append(orientation.astuple())
    options = {"extratags": tags, "subfiletype": page.subfiletype, **tiff_tags.resolution(page, turned)}
    return replace(picture, tiff_options=picture.tiff_options | options)


def _kind(page: TiffPage) -> int:
    decoded_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    return PHOTOMETRIC.RGB if decoded_to_rgb else page.photometric


def _is_measured(page: TiffPage, for_tiff: bool) -> bool:
    """A microscope's samples are measurements, and its palette only says how to show them."""
    return for_tiff and (page.parent.is_ome or page.parent.is_imagej)


def _restore_holes(colours: Array, stored: Array, nodata: np.number[Any]) -> None:
    """Puts `nodata` where it was before the samples were converted, and nowhere else."""
    if colours.dtype.kind == "f":
        colours[colours == nodata] = np.nextafter(nodata, np.inf)
    else:
        colours[colours == nodata] = nodata - 1 if nodata > 0 else nodata + 1
    np.copyto(colours, nodata, where=stored == nodata)
