"""Reads the TIFF tags that still hold once a page is filtered."""

import re
import sys
from decimal import Decimal, InvalidOperation
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import DATATYPE, RESUNIT, TiffPage

from .pictures import Array

Tag = tuple[int, int, int, bytes, bool]

_DESCRIPTION = 270
_GDAL_METADATA = 42112
_GEOGRAPHIC = {
    "ModelPixelScaleTag",
    "ModelTiepointTag",
    "ModelTransformationTag",
    "GeoKeyDirectoryTag",
    "GeoDoubleParamsTag",
    "GeoAsciiParamsTag",
    "RPCCoefficientTag",
    "GDAL_METADATA",
    "GDAL_NODATA",
}
# Tags are listed, and not all copied, because an unknown one may hold offsets into the old file.
_KEPT = _GEOGRAPHIC | {
    "ImageDescription",
    "IJMetadata",
    "IJMetadataByteCounts",
    "DocumentName",
    "PageName",
    "PageNumber",
    "XPosition",
    "YPosition",
    "Make",
    "Model",
    "DateTime",
    "Artist",
    "Copyright",
}
_UUID_ELEMENT = re.compile(rb"<(?:\w+:)?UUID\b[^>]*?(?:/>|>[^<]*</(?:\w+:)?UUID>)")
_STATISTICS = re.compile(
    rb'[ \t]*<Item name="STATISTICS_(?:MINIMUM|MAXIMUM|MEAN|MEDIAN|STDDEV)"[^<]*</Item>\n?'
)


def is_geographic(page: TiffPage) -> bool:
    return any(name in page.tags for name in _GEOGRAPHIC)


def describe_layout(page: TiffPage) -> bool:
    """Whether the tags say what the rows, columns or channels are."""
    named_axes = page.is_shaped and '"axes"' in page.shaped_description
    return page.is_ome or page.is_imagej or named_axes or is_geographic(page)


def kept(page: TiffPage, reshaped: bool) -> list[Tag]:
    """`reshaped` says that the pixels no longer have the shape that the file gave them."""
    tags = [tag.astuple() for tag in page.tags if tag.name in _KEPT]
    descriptions = [tag[3] for tag in tags if tag[0] == _DESCRIPTION]
    if page.is_shaped and reshaped:
        descriptions = []
    elif page.is_ome and _spans_files(page):
        print("warning: the OME metadata describes other files too, and is left out", file=sys.stderr)
        descriptions = []
    elif page.is_ome:  # its UUID elements name the file of each plane, and would lead a reader to the input
        descriptions = [_UUID_ELEMENT.sub(b"", text) for text in descriptions]
    texts = [(_DESCRIPTION, text) for text in descriptions]
    # GDAL would trust the statistics of the unfiltered pixels.
    texts += [(_GDAL_METADATA, _STATISTICS.sub(b"", tag[3])) for tag in tags if tag[0] == _GDAL_METADATA]
    others = [tag for tag in tags if tag[0] not in (_DESCRIPTION, _GDAL_METADATA)]
    return others + [(code, DATATYPE.ASCII, 0, text, True) for code, text in texts]


def _spans_files(page: TiffPage) -> bool:
    try:
        root = ElementTree.fromstring(page.description)
    except ElementTree.ParseError:
        return False
    return len({uuid.text for uuid in root.iterfind(".//{*}TiffData/{*}UUID")}) > 1


def resolution(page: TiffPage, turned: bool) -> dict[str, Any]:
    """As the exact fractions, since ImageJ takes the size of a pixel from them."""
    x, y = (page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution"))
    if not all(isinstance(each, tuple) and len(each) == 2 and min(each) > 0 for each in (x, y)):
        return {"resolution": None}
    return {"resolution": (y, x) if turned else (x, y), "resolutionunit": page.resolutionunit}


def dpi(page: TiffPage) -> tuple[float, float] | None:
    if resolution(page, False)["resolution"] is None or page.resolutionunit == RESUNIT.NONE:
        return None
    return page.get_resolution(RESUNIT.INCH)


def nodata(page: TiffPage, pixels: Array) -> np.number[Any] | None:
    """None unless it is a finite value of the pixels' type. tifffile's own gives 0 in such cases."""
    first = page.parent.pages.first
    # The first page of a described stack speaks for the rest.
    in_its_stack = first.description and not page.description and page.shape == first.shape
    text = page.tags.valueof("GDAL_NODATA", first.tags.valueof("GDAL_NODATA") if in_its_stack else None)
    try:
        value = Decimal(str(text).replace(",", "."))
    except InvalidOperation:
        return None
    if not value.is_finite() or pixels.dtype.kind not in "uif":
        return None
    if pixels.dtype.kind != "f":
        bounds = np.iinfo(pixels.dtype)
        return pixels.dtype.type(int(value)) if bounds.min <= value <= bounds.max and not value % 1 else None
    with np.errstate(over="ignore"):
        rounded = pixels.dtype.type(value)
    # The type's extreme is a common choice, and is often written with too few digits.
    largest = np.finfo(pixels.dtype).max
    extreme = abs(abs(value) / Decimal(float(largest)) - 1) < 1e-5
    if extreme and not (np.isfinite(rounded) and rounded in pixels):
        return np.copysign(largest, rounded)
    return rounded if np.isfinite(rounded) else None
