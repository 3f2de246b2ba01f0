"""Sharpen an image that is larger than the device's memory limit, tile by tile.

    python examples/filter_image.py INPUT OUTPUT --memory-limit 16MiB
    python examples/filter_image.py     # a photograph from scikit-image, checked against SciPy

The filter is an unsharp mask, x + amount * (x - gaussian(x)), in float32, with the edges repeated.
NaN, infinity and a GeoTIFF's nodata value stay where they are, and do not affect their neighbours.

Files are .npy, PNG, JPEG, WebP or TIFF. A .npy file holds (rows, columns) or (rows, columns, channels),
and is never in memory whole. Stacks and animations are filtered page by page. The result keeps the
input's type of pixel, its alpha channel, and its colour profile and resolution (except in a PNG of
several 16-bit channels). From TIFF to TIFF it also keeps georeferencing, and OME and ImageJ metadata.
Otherwise palettes become RGB, CMYK becomes 8-bit RGB, grey of fewer than 8 bits becomes 8-bit, and EXIF
rotation is applied.

Pixels travel to the device and back as they are stored, and the kernels in filter_image.wgsl convert
them. Only types wider than 32 bits are converted on the host. image_files/ reads and writes files.
"""

import argparse
import math
import sys
import time
from dataclasses import replace
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import taskgraph as tg

try:
    import scipy.ndimage
    from tqdm import tqdm

    if __package__:
        from .image_files import (
            Array,
            ImageError,
            Narrowed,
            Picture,
            Widened,
            convert,
            filled,
            reading,
            write,
        )
    else:
        sys.path.append(str(Path(__file__).parent))  # runpy and `python -P` leave it out
        from image_files import Array, ImageError, Narrowed, Picture, Widened, convert, filled, reading, write
except ImportError as missing:
    sys.exit(f'error: {missing}. In the checkout, run: pip install ".[images]"')

SHADER = Path(__file__).with_suffix(".wgsl")
MiB = 1 << 20
LARGEST_SIGMA = 10
"""Its halo still leaves room in a tile under the smallest memory limit."""
_BYTES_A_SAMPLE = 32  # a tile's four buffers take up to half of it, and staging needs some too


# The filter


def sharpen(
    gpu: tg.Scheduler, source: Picture, target: Picture, sigma: float, amount: float, progress: bool = True
) -> None:
    radius = int(4 * sigma + 0.5)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    weights = gpu.upload((bell / bell.sum()).astype(np.float32), name="weights")
    overflowed = gpu.buffer(1, np.uint32, name="overflowed")
    source, target = _as_stored(source, target)
    image, out, nodata = _for_the_device(source, target)
    blur_columns, sharpen_rows = _kernels(image.dtype.newbyteorder("="), nodata)
    raw = f"u{image.dtype.itemsize}"  # the kernels take every type as its bits

    def sharpen_tile(tile: tg.Tile, x: tg.Buffer) -> tg.Buffer:
        (height, width, depth), row = x[tile.inner].shape, x[0].size
        colours = depth - (source.alpha and tile.region[2].stop == image.shape[2])
        layout = {"size": (row, len(x)), "corner": (radius * depth, radius), "inner": (width * depth, height)}
        layout |= {"depth": depth, "colours": colours, "amount": amount}
        sums = {name: tile.buffer((height, row), np.float32) for name in ("blurred", "shares")}
        sharp = tile.buffer((height, width, depth), raw)
        shared = {"tile": layout, "weights": weights, "pixels": x.view(raw), **sums}
        tile.compute(blur_columns(**shared), threads=(math.ceil(x[0].nbytes / 4), height))
        tile.compute(sharpen_rows(**shared, sharp=sharp, overflowed=overflowed), threads=sharp.size)
        return sharp.view(x.dtype)

    channels = _channels_in_a_tile(source, radius, gpu.memory_limit)
    tiles = {"chunks": (None, None, channels), "depth": (radius, radius, 0)}
    gpu.map_tiles(sharpen_tile, image, out, **tiles, boundary="nearest", progress=progress).result()

    if image.dtype.name == "float16" and gpu.copy_out(overflowed).result()[0]:
        raise ImageError("some values are too large for float16")


def _as_stored(source: Picture, target: Picture) -> tuple[Picture, Picture]:
    """Both, flipped and transposed so that the source's rows run forwards in memory, and are quick to copy.

    The filter is symmetric, so its result is the same.
    """
    image = source.channels()
    flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in image.strides[:2])
    down, across, _ = _distances(image)
    axes = (1, 0, 2) if down < across else (0, 1, 2)

    def turned(picture: Picture) -> Picture:
        return replace(picture, pixels=lambda: picture.channels()[flips].transpose(axes))

    return turned(source), turned(target)


def _channels_in_a_tile(picture: Picture, radius: int, limit: int | None) -> int | None:
    """Channels need no halo, so a tile gives them up before it is mostly halo. None leaves the choice."""
    image = picture.channels()
    _, between_pixels, between_channels = _distances(image)
    if between_channels > between_pixels:  # stored apart, so several would be interleaved on the host
        return 1
    if limit is None:
        return None
    area = math.prod(min(length, 4 * radius + 1) + 2 * radius for length in image.shape[:2])
    most = max(limit // _BYTES_A_SAMPLE // area, 1)
    return most if most < image.shape[2] else None


def _distances(image: Array) -> list[float]:
    """The bytes between neighbours along each axis. An axis of length one has any stride, so it goes last."""
    return [abs(step) if n > 1 else math.inf for n, step in zip(image.shape, image.strides, strict=True)]


def _for_the_device(source: Picture, target: Picture) -> tuple[Array | Narrowed, Array | Widened, int | None]:
    """What to read and to write, and the bits of the nodata value if the kernels will meet it."""
    image, out = source.channels(), target.channels()
    if image.itemsize > 4 or image.dtype.name != out.dtype.name:
        narrowed = Narrowed(source)
        return narrowed, Widened(narrowed, target), None
    return image, out, None if source.nodata is None else int(source.nodata.view(f"u{image.itemsize}"))


@cache
def _kernels(dtype: np.dtype[Any], nodata: int | None) -> tuple[tg.Kernel, tg.Kernel]:
    constants = {
        "BITS": 8 * dtype.itemsize,
        "SIGNED": dtype.kind == "i",
        "FLOAT": dtype.kind == "f",
        "BOOLEAN": dtype.kind == "b",
        "HAS_NODATA": nodata is not None,
        "NODATA": nodata or 0,
    }
    defines = {
        "HOLES": dtype.kind == "f" or nodata is not None,
        "REPORT_OVERFLOW": dtype == np.float16,  # tiles that all write one flag have to take turns
    }
    kernel = partial(tg.Kernel, SHADER, constants=constants, defines=defines)
    return kernel(entry_point="blur_columns"), kernel(entry_point="sharpen_rows")


def compare_with_scipy(source: Picture, target: Picture, sigma: float, amount: float) -> float:
    """The largest difference. Raises if rounding cannot explain it."""
    before, after, worst = source.channels(), target.channels(), 0.0
    blur = partial(scipy.ndimage.gaussian_filter, sigma=sigma, mode="nearest", output=float)
    for channel in range(before.shape[2]):
        stored, result = before[..., channel], after[..., channel]
        kept = source.holes(stored) | (source.alpha and channel == before.shape[2] - 1)
        if not np.array_equal(result[kept], stored[kept], equal_nan=True):
            raise ImageError(f"the result differs from SciPy's in the holes or alpha of channel {channel}")
        plane = np.where(kept, 0, stored.astype(float))
        mean = blur(plane)
        if kept.any():
            np.divide(mean, blur(~kept), out=mean, where=~kept)
        convert(np.where(kept, 0, plane + amount * (plane - mean)), expected := np.empty_like(result))
        difference = np.abs(result.astype(float) - expected).max(where=~kept, initial=0)
        precision = max(1e-5, float(np.finfo(after.dtype).eps)) if after.dtype.kind == "f" else 1e-5
        allowed = precision * (1 + 2 * abs(amount)) * np.abs(plane).max()
        if not difference <= allowed + (after.dtype.kind != "f"):
            raise ImageError(f"the result differs from SciPy's by {difference:g} in channel {channel}")
        worst = max(worst, difference)
    return worst


# The command


class Filtered(NamedTuple):
    """What the report needs of a page."""

    form: str
    nbytes: int
    seconds: float
    difference: float


def run(options: argparse.Namespace) -> None:
    sample = options.input is None
    path = Path(str(resources.files("skimage") / "data" / "retina.jpg")) if sample else options.input
    limit = ("4MiB" if sample else "256MiB") if options.memory_limit is None else options.memory_limit
    checked = sample or options.check
    pages: list[Filtered] = []

    def fill(source: Picture, target: Picture) -> None:
        start = time.perf_counter()
        sharpen(gpu, source, target, options.sigma, options.amount, progress=stack.size == 1)
        seconds = time.perf_counter() - start
        difference = compare_with_scipy(source, target, options.sigma, options.amount) if checked else 0
        height, width, depth = (image := source.channels()).shape
        form = f"{width} x {height} x {depth} {image.dtype.name}"
        pages.append(Filtered(form, image.nbytes, seconds, difference))
        bar.update()

    with reading(path, options.output) as stack:
        if not sample and options.output.exists() and options.output.samefile(path):
            raise ImageError(f"{options.output} is the input: give the output another name")
        with (
            tg.Scheduler(options.device, memory_limit=limit) as gpu,
            tqdm(total=stack.size, unit="page", disable=stack.size == 1) as bar,
        ):
            if sample:
                filled(next(stack.pages), fill)
            else:
                write(options.output, stack, fill)

    forms, sizes, times, differences = zip(*pages, strict=True)
    form = forms[0] if len(set(forms)) == 1 else "several shapes or types"
    count = f"{len(pages)} pages of " if len(pages) > 1 else ""
    print(f"image    {path.name}: {count}{form}, {sum(sizes) / MiB:.1f} MiB")
    print(f"device   {gpu.devices[0]}")
    print(f"time     {sum(times):.2f} s")
    print(f"memory   peak {gpu.stats().peak_device_bytes / MiB:.2f} MiB on the device, limit {limit}")
    if checked:
        print(f"checked  against scipy.ndimage: the largest difference is {max(differences):g}")
    if not sample:
        print(f"wrote    {options.output}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("input", nargs="?", type=Path, metavar="INPUT")
    parser.add_argument("output", nargs="?", type=Path, metavar="OUTPUT", help="its suffix picks the format")
    parser.add_argument("--memory-limit", help="on the device, from 1MiB (default: 256MiB)")
    parser.add_argument("--sigma", type=float, default=2.0, help="of the Gaussian, in pixels (default: 2)")
    parser.add_argument("--amount", type=float, default=1.0, help="-1 gives the plain blur (default: 1)")
    parser.add_argument("--device", help="part of an adapter's name (default: the best)")
    parser.add_argument(
        "--check", action="store_true", help="compare with SciPy, which loads the whole image"
    )
    options = parser.parse_intermixed_args(argv)
    if options.input is not None and options.output is None:
        parser.error("INPUT needs an OUTPUT")
    if not 0 < options.sigma <= LARGEST_SIGMA:
        parser.error(f"--sigma is above 0, and at most {LARGEST_SIGMA}")
    if not -1 <= options.amount <= 100:
        parser.error("--amount is from -1 to 100")
    try:
        run(options)
    except (ImageError, tg.TaskGraphError, OSError, MemoryError) as error:
        in_a_transfer = isinstance(error, tg.NodeError) and isinstance(error.__cause__, ImageError)
        sys.exit(f"error: {error.__cause__ if in_a_transfer else error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
