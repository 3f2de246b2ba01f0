"""A filter for any number of axes, and stores that watch how they are used."""

import threading
import time

import numpy as np
import scipy.ndimage

import taskgraph as tg

_CORRELATE = tg.Kernel("""
    struct Sizes { shape: vec3u, window: vec3u }
    var<uniform> sizes: Sizes;
    var<storage, read> x: array<i32>;
    var<storage, read_write> y: array<i32>;
    fn unravel(i: u32, shape: vec3u) -> vec3u {
        return vec3u(i / (shape.y * shape.z), i / shape.z % shape.y, i % shape.z);
    }
    @compute @workgroup_size(64)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        if id.x >= arrayLength(&y) { return; }
        let corner = unravel(id.x, sizes.shape) - sizes.window / 2u;
        var sum = 0;
        for (var tap = 0u; tap < sizes.window.x * sizes.window.y * sizes.window.z; tap++) {
            let at = min(corner + unravel(tap, sizes.window), sizes.shape - 1u);
            sum += i32(tap + 1u) * x[(at.x * sizes.shape.y + at.y) * sizes.shape.z + at.z];
        }
        y[id.x] = sum;
    }""")


def correlate(tile, x):
    """Each element of the window, which reaches over the whole halo, has a weight of its own."""
    window = [2 * axis.start + 1 for axis in tile.inner]
    sizes = {"shape": (1, 1, *x.shape)[-3:], "window": (1, 1, *window)[-3:]}
    y = tile.buffer(x.shape, "i4")
    tile.compute(_CORRELATE(x=x, y=y, sizes=sizes), threads=x.size)
    return y


def correlated(array, depth, boundary="reflect"):
    window = 2 * np.broadcast_to(depth, array.ndim) + 1
    weights = np.arange(1, window.prod() + 1).reshape(window)
    mode = {"mode": boundary} if isinstance(boundary, str) else {"mode": "constant", "cval": boundary}
    return scipy.ndimage.correlate(np.asarray(array, "i4"), weights, **mode)


def identity(tile, x):
    return x


def numbers(shape, seed=0, dtype="i4"):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


class Plain:
    """Has only what `map_tiles` asks of an array. It is not thread-safe, and counts its calls."""

    def __init__(self, array, chunks=None, pause=0):
        self.data, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.reads, self.writes, self._pause, self._busy = [], [], pause, threading.Lock()

    def __getitem__(self, box):
        self._use(self.reads, box)
        return self.data[box].copy()

    def __setitem__(self, box, value):
        self._use(self.writes, box)
        self.data[box] = value

    def is_busy(self):
        return self._busy.locked()

    def _use(self, calls, box):
        assert self._busy.acquire(blocking=False), "two threads use it at once"
        calls.append(box)
        time.sleep(self._pause)
        self._busy.release()
