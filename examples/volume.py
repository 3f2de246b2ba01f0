"""Blur a uint16 volume, threshold it, and take its histogram and statistics, all in one pass.

    python examples/volume.py INPUT.zarr MASK.zarr --threshold 20000 --memory-limit 256MiB
    python examples/volume.py     # a made-up volume of bright spots, checked against SciPy

The volume may be far larger than the device's memory, and than the host's. The mask is a new Zarr array
with the input's chunks. The histogram and the statistics are of the blurred volume.
"""

import argparse
import math
import shutil
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import taskgraph as tg

try:
    import scipy.ndimage
    import zarr
except ImportError as missing:
    sys.exit(f'error: {missing}. In the checkout, run: pip install ".[examples]"')

BINS, RANGE = 256, (0, 65536)
LARGEST_SIGMA = 10

# Along one axis, whose neighbours lie `stride` apart. What it gets wrong at a tile's ends is in the halo.
blur = tg.Kernel("""
    var<storage, read> x: array<f32>;
    var<storage, read> weights: array<f32>;
    var<storage, read_write> y: array<f32>;
    var<uniform> stride: u32;
    @compute @workgroup_size(256)
    fn blur(@builtin(global_invocation_id) id: vec3u) {
        let reach = arrayLength(&weights) / 2 * stride;
        if id.x < reach || id.x + reach >= arrayLength(&y) { return; }
        var sum = 0f;
        for (var tap = 0u; tap < arrayLength(&weights); tap++) {
            sum += weights[tap] * x[id.x - reach + tap * stride];
        }
        y[id.x] = sum;
    }""")
above = tg.ops.elementwise("mask = x > threshold")


@dataclass
class Statistics:
    histogram: Any = field(default_factory=lambda: np.zeros(BINS, np.int64))
    total: float = 0.0
    lowest: float = np.inf
    highest: float = -np.inf
    above: int = 0
    _lock: Any = field(default_factory=threading.Lock)

    def add(self, counts: Any, total: Any, lowest: Any, highest: Any, above: Any) -> None:
        """One tile's. They are gathered on the host, since a large volume would overflow 32 bits."""
        with self._lock:
            self.histogram += counts
            self.total, self.above = self.total + float(total), self.above + int(above)
            self.lowest, self.highest = min(self.lowest, float(lowest)), max(self.highest, float(highest))

    @property
    def mean(self) -> float:
        return float(self.total / self.histogram.sum())


def analyse(
    gpu: tg.Scheduler, volume: Any, mask: Any, sigma: float, threshold: float, progress: bool = False
) -> Statistics:
    radius = int(4 * sigma + 0.5)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    weights, found = gpu.upload((bell / bell.sum()).astype("f4")), Statistics()

    def measure(tile: tg.Tile, x: tg.Buffer) -> tg.Buffer:
        y = blurred(tile, tg.ops.cast(tile, x, "f4"), weights)
        counts, bright = tile.buffer(BINS, "u4"), tile.buffer(y.shape, bool)
        above(tile, mask=bright, x=y, threshold=threshold)
        tg.ops.histogram(tile, y, counts, RANGE)
        parts = (
            counts,
            tg.ops.sum(tile, y),
            tg.ops.min(tile, y),
            tg.ops.max(tile, y),
            tg.ops.sum(tile, bright),
        )
        tile.host(found.add, *map(tile.copy_out, parts))
        return bright

    gpu.map_tiles(measure, volume, mask, depth=radius, progress=progress).result()
    return found


def blurred(tile: tg.Tile, x: tg.Buffer, weights: tg.Buffer) -> tg.Buffer:
    """Without the halo. It overwrites `x`."""
    y, inner = tile.buffer(x.shape, "f4"), tile.buffer(x[tile.inner].shape, "f4")
    for axis in range(x.ndim):
        tile.compute(blur(x=x, y=y, weights=weights, stride=math.prod(x.shape[axis + 1 :])), threads=x.size)
        x, y = y, x
    tile.copy(x[tile.inner], inner)
    return inner


def spots(shape: tuple[int, ...], seed: int = 0) -> Any:
    """Bright spots in noise."""
    rng = np.random.default_rng(seed)
    centres = rng.random(shape, np.float32) < 1e-4
    bright = scipy.ndimage.maximum_filter(centres, 7)
    return rng.integers(0, 8000, shape, np.uint16) + bright * np.uint16(40_000)


def compare_with_scipy(volume: Any, mask: Any, found: Statistics, sigma: float, threshold: float) -> None:
    """Values within float32's rounding of the threshold, or of a bin's edge, may fall either way."""
    expected, rounding = scipy.ndimage.gaussian_filter(volume[...].astype(float), sigma), 0.05
    at_edges = np.count_nonzero((expected + rounding) % (RANGE[1] / BINS) < 2 * rounding)
    agrees = (
        ((mask[...] == (expected > threshold)) | (abs(expected - threshold) < rounding)).all()
        and found.above == np.count_nonzero(mask[...])
        and abs(found.histogram - np.histogram(expected, BINS, RANGE)[0]).sum() <= 2 * at_edges
        and np.allclose(
            [found.mean, found.lowest, found.highest],
            [f(expected) for f in (np.mean, np.min, np.max)],
            0,
            rounding,
        )
    )
    if not agrees:
        raise ValueError("the results differ from SciPy's")


def run(options: argparse.Namespace, path: Path, mask_path: Path, limit: str) -> None:
    volume = zarr.open_array(path, mode="r")
    if volume.dtype.newbyteorder("=") != np.uint16 or not volume.size:
        raise ValueError(f"{path} holds {volume.dtype} {volume.shape}, not a uint16 volume")
    if mask_path.exists():
        raise ValueError(f"{mask_path} exists: give the mask a new name")
    with tg.Scheduler(options.device, memory_limit=limit) as gpu:
        mask = zarr.create_array(mask_path, shape=volume.shape, dtype=bool, chunks=volume.chunks)
        start = time.perf_counter()
        try:
            found = analyse(gpu, volume, mask, options.sigma, options.threshold, sys.stderr.isatty())
        except BaseException:
            shutil.rmtree(mask_path)  # its missing chunks would read as False
            raise
        seconds = time.perf_counter() - start

    print(f"volume   {' x '.join(map(str, volume.shape))}, {volume.nbytes / 2**20:.1f} MiB")
    print(f"device   {gpu.devices[0]}")
    print(f"time     {seconds:.2f} s")
    print(f"memory   peak {gpu.stats().peak_device_bytes / 2**20:.2f} MiB on the device, limit {limit}")
    print(f"blurred  from {found.lowest:.1f} to {found.highest:.1f}, mean {found.mean:.1f}")
    print(f"above    {found.above:,} of {volume.size:,} voxels are above {options.threshold:g}")
    print(f"counts   {' '.join(map(str, found.histogram.reshape(16, -1).sum(1)))}, in steps of 4096")
    if options.check or options.input is None:
        compare_with_scipy(volume, mask, found, options.sigma, options.threshold)
        print("checked  against scipy.ndimage")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("input", nargs="?", type=Path, metavar="INPUT", help="a Zarr array")
    parser.add_argument("mask", nargs="?", type=Path, metavar="MASK", help="the Zarr array to make")
    parser.add_argument("--memory-limit", help="on the device (default: 256MiB)")
    parser.add_argument("--sigma", type=float, default=1.5, help="of the Gaussian, in voxels (default: 1.5)")
    parser.add_argument("--threshold", type=float, default=20_000.0, help="(default: 20000)")
    parser.add_argument("--device", help="part of an adapter's name (default: the best)")
    parser.add_argument(
        "--check", action="store_true", help="compare with SciPy, which loads the whole volume"
    )
    options = parser.parse_intermixed_args(argv)
    if options.input is not None and options.mask is None:
        parser.error("INPUT needs a MASK")
    if not 0 < options.sigma <= LARGEST_SIGMA:
        parser.error(f"--sigma is above 0, and at most {LARGEST_SIGMA}")
    try:
        if options.input is not None:
            return run(options, options.input, options.mask, options.memory_limit or "256MiB")
        with tempfile.TemporaryDirectory() as folder:
            zarr.create_array(
                path := Path(folder, "spots.zarr"), data=spots((100, 150, 160)), chunks=(32, 32, 64)
            )
            run(options, path, Path(folder, "mask.zarr"), options.memory_limit or "8MiB")
    except (tg.TaskGraphError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
