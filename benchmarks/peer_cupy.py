"""The same work in CuPy: as it is usually written, and as an expert would tune it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import cupy
import cupyx
import numpy as np

from benchmarks.workload import CUDA, STEP_CUDA, STEP_SIZE, Chunks

_BLOCK = (256,)
_PART = 1 << 20  # elements: 4 MiB


@cache
def _work(rounds: int) -> cupy.RawKernel:
    """The rounds are known to the compiler, as they are in WGSL."""
    return cupy.RawKernel(f"#define ROUNDS {rounds}u\n{CUDA}", "work")


class _Lane:
    """A stream and an array, with the launch's arguments made once."""

    def __init__(self, nbytes: int, rounds: int) -> None:
        self.array, self.stream = cupy.empty(nbytes // 4, np.float32), cupy.cuda.Stream(non_blocking=True)
        self.kernel = _work(rounds)
        self.launch = (self.array.size // 256,), _BLOCK, (self.array, np.uint32(self.array.size))

    def enqueue(self, source: np.ndarray, target: np.ndarray) -> None:
        with self.stream:
            self.array.set(source, stream=self.stream)
            self.kernel(*self.launch)
            self.array.get(stream=self.stream, out=target, blocking=False)


def kernels_alone(nbytes: int, rounds: int, launches: int) -> Callable[[], None]:
    lane = _Lane(nbytes, rounds)
    with lane.stream:
        lane.array.fill(0)

    def launch_all() -> None:
        with lane.stream:
            for _ in range(launches):
                lane.kernel(*lane.launch)
        lane.stream.synchronize()

    return launch_all


class FourStreams:
    def __init__(self, nbytes: int, rounds: int) -> None:
        self._lanes = [_Lane(nbytes, rounds) for _ in range(4)]

    def __call__(self, chunks: Chunks) -> None:
        for index, (source, target) in enumerate(chunks):
            self._lanes[index % 4].enqueue(source, target)
        cupy.cuda.Device().synchronize()


class PinnedRing:
    """Eight lanes, each with a stream, a thread and pinned buffers that a shared pool of threads copies."""

    def __init__(self, nbytes: int, rounds: int, copiers: ThreadPoolExecutor) -> None:
        self._copiers = copiers
        self._lanes = [
            (_Lane(nbytes, rounds), *(cupyx.empty_pinned(nbytes // 4, np.float32) for _ in "io"))
            for _ in range(8)
        ]
        self._drivers = ThreadPoolExecutor(len(self._lanes))

    def __call__(self, chunks: Chunks) -> None:
        count = len(self._lanes)
        list(self._drivers.map(lambda i: self._drive(i, chunks[i::count]), range(count)))

    def _drive(self, index: int, chunks: Chunks) -> None:
        lane, going_up, coming_down = self._lanes[index]
        for source, target in chunks:
            self._copy(going_up, source)
            lane.enqueue(going_up, coming_down)
            lane.stream.synchronize()
            self._copy(target, coming_down)

    def _copy(self, target: np.ndarray, source: np.ndarray) -> None:
        list(self._copiers.map(np.copyto, target.reshape(-1, _PART), source.reshape(-1, _PART)))


class Requests:
    """An upload, some kernels and a download, which blocks."""

    def __init__(self, elements: int, kernels: int) -> None:
        self._kernel, self._kernels = _work(1), kernels
        self._grid, self._length = (elements // 256,), np.uint32(elements)
        self._kept = cupy.empty(elements, np.float32)

    def on_new(self, values: np.ndarray) -> np.ndarray:
        """Each request has its own array from the pool, as it has its own buffer in the library."""
        return self._answer(cupy.asarray(values))

    def on_kept(self, values: np.ndarray) -> np.ndarray:
        self._kept.set(values)
        return self._answer(self._kept)

    def _answer(self, array: cupy.ndarray) -> np.ndarray:
        for _ in range(self._kernels):
            self._kernel(self._grid, _BLOCK, (array, self._length))
        return array.get()


class TinyKernels:
    """Dependent kernels of one block, on one stream. Each run ends with its result in the first array."""

    def __init__(self) -> None:
        self._step, self._length = cupy.RawKernel(STEP_CUDA, "add_shift"), np.uint32(STEP_SIZE)
        self._stream = cupy.cuda.Stream(non_blocking=True)
        with self._stream:
            self._pair = [cupy.zeros(STEP_SIZE, np.float32) for _ in range(2)]

    def in_turns(self, shifts: list[float]) -> None:
        self._launch_in_turns(shifts)
        self._stream.synchronize()

    def on_new_arrays(self, count: int) -> None:
        step, length, one, before = self._step, self._length, np.float32(1), self._pair[0]
        with self._stream:
            for _ in range(count):
                after = cupy.empty(STEP_SIZE, np.float32)
                step((1,), _BLOCK, (before, after, one, length))
                before = after
        self._pair[0] = before
        self._stream.synchronize()

    def graph_in_turns(self, shifts: list[float]) -> Callable[[], None]:
        return self._graph(lambda: self._launch_in_turns(shifts))

    def graph_in_place(self, count: int) -> Callable[[], None]:
        def launch_all() -> None:
            with self._stream:
                for _ in range(count):
                    _work(1)((1,), _BLOCK, (self._pair[0], self._length))

        return self._graph(launch_all)

    def take(self) -> np.ndarray:
        """The first array's values, which go back to zero."""
        with self._stream:
            values = self._pair[0].get()
            self._pair[0].fill(0)
        self._stream.synchronize()
        return values

    def _launch_in_turns(self, shifts: list[float]) -> None:
        step, length, (before, after) = self._step, self._length, self._pair
        with self._stream:
            for shift in shifts:
                step((1,), _BLOCK, (before, after, np.float32(shift), length))
                before, after = after, before

    def _graph(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        launch_all()  # compiles, which is best kept out of a capture
        self.take()
        self._stream.begin_capture()
        launch_all()
        graph = self._stream.end_capture()

        def replay() -> None:
            graph.launch(self._stream)
            self._stream.synchronize()

        return replay
