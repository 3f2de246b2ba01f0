"""The volume job as `dask.array.map_overlap` with CuPy. Voxels travel as they are stored."""

import threading
from typing import Any

import cupy
import dask.array as da
import numpy as np
from cupyx.scipy.ndimage import gaussian_filter

from examples.volume import BINS, RANGE, Statistics

_per_thread = threading.local()


def analyse(volume: Any, mask: Any, sigma: float, threshold: float, chunks: tuple[int, ...]) -> Statistics:
    """It has no memory limit, and gathers the statistics on the side, so that one pass is enough."""
    radius, found = int(4 * sigma + 0.5), Statistics()

    def measure(block: np.ndarray) -> np.ndarray:
        if not hasattr(_per_thread, "stream"):
            _per_thread.stream = cupy.cuda.Stream(non_blocking=True)
        with _per_thread.stream:
            blurred = gaussian_filter(cupy.asarray(block), sigma, output=np.float32)
            y = cupy.ascontiguousarray(blurred[(slice(radius, -radius),) * block.ndim])
            bright = y > threshold
            parts = cupy.histogram(y, BINS, RANGE)[0], y.sum(), y.min(), y.max(), cupy.count_nonzero(bright)
            found.add(*(part.get() for part in parts))
            return bright.get()

    blocks = da.from_array(volume, chunks, name=False)
    options = {"chunks": blocks.chunks, "meta": np.empty((0,) * blocks.ndim, bool)}
    da.store(blocks.map_overlap(measure, radius, "reflect", trim=False, **options), mask, lock=False)
    return found
