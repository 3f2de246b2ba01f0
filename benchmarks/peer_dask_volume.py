"""The volume job as `dask.array.map_overlap` with CuPy. Voxels travel as they are stored."""

import threading
from typing import Any

import cupy
import dask
import dask.array as da
import numpy as np
from cupyx.scipy.ndimage import gaussian_filter

from examples.volume import BINS, RANGE, Statistics

_per_thread = threading.local()


def compile_kernels(blocks: da.Array, sigma: float, threshold: float) -> None:
    """On one thread. If Dask's threads all compile at once, CuPy takes minutes, or never ends."""
    corner = blocks.blocks[:2, :2, :2]
    with dask.config.set(scheduler="synchronous"):
        analyse(corner, np.empty(corner.shape, bool), sigma, threshold)


def analyse(blocks: da.Array, mask: Any, sigma: float, threshold: float) -> Statistics:
    """It has no memory limit, and gathers the statistics on the side, so that one pass is enough.

    The filter itself reflects at the volume's faces, which is far quicker than Dask's own `boundary`.
    """
    radius, found = int(4 * sigma + 0.5), Statistics()
    numblocks = blocks.numblocks  # Dask pickles the function to name it, so that must not hold the volume

    def measure(block: np.ndarray, block_id: tuple[int, ...]) -> np.ndarray:
        places = zip(block_id, numblocks, strict=True)
        inner = tuple(slice(radius if at else 0, -radius if at + 1 < count else None) for at, count in places)
        if not hasattr(_per_thread, "stream"):
            _per_thread.stream = cupy.cuda.Stream(non_blocking=True)
        with _per_thread.stream:
            blurred = gaussian_filter(cupy.asarray(block), sigma, output=np.float32)
            y = cupy.ascontiguousarray(blurred[inner])
            bright = y > threshold
            parts = cupy.histogram(y, BINS, RANGE)[0], y.sum(), y.min(), y.max(), cupy.count_nonzero(bright)
            found.add(*(part.get() for part in parts))
            return bright.get()

    options = {"chunks": blocks.chunks, "meta": np.empty((0,) * blocks.ndim, bool)}
    da.store(blocks.map_overlap(measure, radius, "none", trim=False, **options), mask, lock=False)
    return found
