"""Finds the pages of a TIFF file: plain, multi-page, OME, ImageJ or GeoTIFF."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, TiffFile, TiffPage

from . import photos, tiff_pages, tiff_tags
from .pictures import Array, ImageError, Picture, Stack
from .tiff_writer import LARGEST_CLASSIC

Pages = list[tuple[TiffPage, int]]
"""Pages, each with the number of blocks of its size that lie at its offset."""


@contextmanager
def reading(path: Path, for_tiff: bool) -> Iterator[Stack]:
    with ExitStack() as files:
        tiff = files.enter_context(TiffFile(path))
        pages = _find_pages(tiff, for_tiff)
        shape = _stack_shape(tiff, pages)
        size = sum(blocks * page.nbytes * (1 if page.colormap is None else 3) for page, blocks in pages)
        # ImageJ cannot open a BigTIFF, and needs no offset but the first.
        big = tiff.is_bigtiff or (size > LARGEST_CLASSIC and not (tiff.is_imagej and len(pages) == 1))

        def pictures() -> Iterator[Picture]:
            image = None
            for page, blocks in pages:
                if tiff_pages.is_understood(page, for_tiff):
                    yield from _pictures(page, blocks, for_tiff, stacked=bool(shape))
                elif blocks * page.imagedepth == 1:
                    image = image or files.enter_context(photos.opened(path))
                    yield tiff_pages.with_tags(page, photos.decode(image, page.index))
                else:
                    raise ImageError("it holds a volume that is not grey, RGB or indexed")

        # Tags are copied as bytes, so the byte order must stay.
        yield Stack(pictures(), shape, tiff_options={"bigtiff": big, "byteorder": tiff.byteorder})


def _find_pages(tiff: TiffFile, for_tiff: bool) -> Pages:
    pages = [page.aspage() for page in tiff.pages]
    # tifffile only logs a link that leads nowhere, and the pages after it would be lost.
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if not pages or any(tiff.filehandle.read(tiff.tiff.offsetsize)):
        raise ImageError(f"it is damaged or cut short, at page {len(pages) + 1}")
    if not (for_tiff and tiff.is_ome):  # OME refers to pages by number, so all must stay
        # Previews would be out of date.
        pages = [page for page in pages if not page.is_reduced and (for_tiff or not page.is_mask)] or pages[
            :1
        ]
    # A large stack may have tags for its first plane alone, with the other planes straight after it.
    sizes = {series.keyframe.offset: series.size for series in tiff.series if series.is_truncated}
    return [(page, sizes.get(page.offset, page.size) // page.size) for page in pages]


def _stack_shape(tiff: TiffFile, pages: Pages) -> tuple[int, ...]:
    """The axes that the metadata gives, if the pages lie in their order."""
    count = sum(blocks * page.imagedepth for page, blocks in pages)
    if count == 1:
        return ()
    series = tiff.series[0]
    axes = series.shape[: -3 if series.keyframe.samplesperpixel > 1 else -2]
    in_order = len(pages) == 1 or [page and page.offset for page in series] == [
        page.offset for page, _ in pages
    ]
    return axes if in_order and math.prod(axes) == count else (count,)


def _pictures(page: TiffPage, blocks: int, for_tiff: bool, stacked: bool) -> Iterator[Picture]:
    tiff = page.parent
    # Such metadata counts on the rows, columns and channels staying where they are.
    keep_layout = for_tiff and (stacked or tiff_tags.describe_layout(page))
    for number, plane in enumerate(_planes(page, blocks)):
        picture = tiff_pages.interpret(page, plane, for_tiff, keep_layout)
        run = {
            "contiguous": number > 0 or tiff.is_imagej,  # ImageJ reads on from the first plane
            "truncate": blocks > 1 and (tiff.is_imagej or tiff.is_shaped),
        }
        yield replace(picture, tiff_options=picture.tiff_options | run)


def _planes(page: TiffPage, blocks: int) -> Iterator[Array]:
    """Each as (rows, columns), or (rows, columns, channels)."""
    file = page.parent.filehandle
    channels = (page.samplesperpixel,) if page.samplesperpixel > 1 else ()
    for number in range(blocks):
        if number == 0:
            block = _decoded(page)
        else:
            file.seek(page.dataoffsets[0] + number * page.nbytes)
            block = file.read_array(page.parent.byteorder + page.dtype.char, page.size)
        # The first axis is that of channels stored as planes.
        for plane in np.moveaxis(block.reshape(page.shaped), 0, -1):
            yield plane.reshape(page.imagelength, page.imagewidth, *channels)


def _decoded(page: TiffPage) -> Array:
    """With the holes that a file has without storing their samples. tifffile may give 0 for those."""
    if not all(page.databytecounts):  # a sparse file leaves out the tiles that hold only nodata
        nodata = tiff_tags.nodata(page, np.empty(0, page.dtype))
        page.nodata = page.nodata if nodata is None else nodata.item()
    block: Array = page.asarray()
    if page.compression == COMPRESSION.LERC and block.dtype.kind == "f":
        _restore_nans(page, block.reshape(page.shaped))
    return block


def _restore_nans(page: TiffPage, block: Array) -> None:
    """LERC keeps them in a mask beside each tile or strip."""
    import imagecodecs  # only some files need it, and tifffile has just used it

    for data, number in page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts):
        values, valid = imagecodecs.lerc_decode(data, masks=True) if data else (None, None)
        if valid is None:
            continue
        _, (plane, z, y, x, _), (_, height, width, _) = page.decode(None, number)
        part = block[plane, z, y : y + height, x : x + width]
        inside = np.s_[: part.shape[0], : part.shape[1]]
        if valid.ndim == 3:  # channels whose masks differ are stored as planes, which tifffile scrambles
            part[...], valid = np.moveaxis(values, 0, -1)[inside], np.moveaxis(valid, 0, -1)
        part[~valid[inside]] = np.nan
