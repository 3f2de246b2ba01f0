"""Tiny dependent kernels of one workgroup, from call to completion: the time for each."""

from collections.abc import Callable

import numpy as np

import taskgraph as tg
from benchmarks.harness import Runners, at_least, at_most, at_most_on_gpu, has, race, ratio
from benchmarks.peer_wgpu import ByHand, PassInTurns
from benchmarks.workload import LIMIT, STEP_SIZE, STEP_WGSL, expected, kernel

COUNT = 10_000  # even, so that turns end in the first buffer
OURS, CUPY = "taskgraph", "CuPy launches"
BY_HAND, CUDA_GRAPH = "the same pass, recorded by hand in wgpu-py", "CUDA graph replay"

Takers = dict[str, Callable[[], np.ndarray]]
"""For each runner, what gives its result and sets it back to zero."""

step = tg.Kernel(STEP_WGSL, name="step")
_rng = np.random.default_rng(0)


def run() -> None:
    with_cupy = has("cupy")
    with tg.Scheduler(memory_limit=LIMIT) as gpu:
        cupy_launch = _eager_in_turns(gpu, with_cupy)
        _eager_on_new_buffers(gpu, with_cupy)
        for replay in (_replay_in_turns, _replay_in_place):
            seconds = replay(gpu, with_cupy)
            if cupy_launch:
                at_least("replay, times as fast as CuPy launches", cupy_launch / seconds, 1)


def _eager_in_turns(gpu: tg.Scheduler, with_cupy: bool) -> float | None:
    """Gives CuPy's time for a launch."""
    print(f" {COUNT:,} eager kernels on two buffers in turns, each with a new parameter")
    pair, shifts = [gpu.buffer(STEP_SIZE, np.float32) for _ in range(2)], _new_shifts()

    def ours() -> None:
        before, after = pair
        for shift in shifts:
            gpu.compute(step(before=before, after=after, shift=shift), threads=STEP_SIZE)
            before, after = after, before
        gpu.wait_sync()

    def check(name: str) -> None:
        np.testing.assert_array_equal(takers[name](), _total(shifts), name)
        shifts[:] = _new_shifts()  # so that no cache of parameters can help the next run

    runners: Runners = {OURS: ours}
    takers: Takers = {OURS: lambda: _take(gpu, pair[0])}
    if with_cupy:
        from benchmarks.peer_cupy import TinyKernels

        peer = TinyKernels()
        runners[CUPY], takers[CUPY] = lambda: peer.in_turns(shifts), peer.take
    times = race(runners, check, per=COUNT)
    if with_cupy:
        at_most("eager in turns over CuPy", times[OURS] / times[CUPY], 1)
    return times.get(CUPY)


def _eager_on_new_buffers(gpu: tg.Scheduler, with_cupy: bool) -> None:
    print(f" {COUNT:,} times, eagerly: a new buffer, a kernel and a free")
    latest = gpu.buffer(STEP_SIZE, np.float32)

    def ours() -> None:
        nonlocal latest
        for _ in range(COUNT):
            after = gpu.buffer(STEP_SIZE, np.float32)
            gpu.compute(step(before=latest, after=after, shift=1.0), threads=STEP_SIZE)
            gpu.free(latest)
            latest = after
        gpu.wait_sync()

    runners: Runners = {OURS: ours}
    takers: Takers = {OURS: lambda: _take(gpu, latest)}
    if with_cupy:
        from benchmarks.peer_cupy import TinyKernels

        peer = TinyKernels()
        runners[CUPY], takers[CUPY] = lambda: peer.on_new_arrays(COUNT), peer.take
    times = race(runners, lambda name: np.testing.assert_array_equal(takers[name](), COUNT, name), per=COUNT)
    if with_cupy:
        at_most("new buffer, kernel and free over CuPy", times[OURS] / times[CUPY], 1.2)


def _replay_in_turns(gpu: tg.Scheduler, with_cupy: bool) -> float:
    print(f" Replay of {COUNT:,} kernels on two buffers in turns, each with its own parameter")
    shifts, graph = _new_shifts(), tg.Graph()
    pair = {name: gpu.buffer(STEP_SIZE, np.float32) for name in ("first", "second")}
    before, after = (graph.input(name, STEP_SIZE, np.float32) for name in pair)
    for shift in shifts:
        graph.compute(step(before=before, after=after, shift=shift), threads=STEP_SIZE)
        before, after = after, before
    plan, by_hand, total = graph.compile(), PassInTurns(shifts), _total(shifts)

    runners: Runners = {OURS: lambda: gpu.run(plan, pair).result(), BY_HAND: by_hand}
    takers: Takers = {OURS: lambda: _take(gpu, pair["first"]), BY_HAND: by_hand.take}
    if with_cupy:
        from benchmarks.peer_cupy import TinyKernels

        peer = TinyKernels()
        runners[CUDA_GRAPH], takers[CUDA_GRAPH] = peer.graph_in_turns(shifts), peer.take
    times = race(runners, lambda name: np.testing.assert_array_equal(takers[name](), total, name), per=COUNT)
    at_most("replay in turns over recording by hand", times[OURS] / times[BY_HAND], 1)
    if with_cupy:
        ratio("replay in turns over the CUDA graph", times[OURS] / times[CUDA_GRAPH])
    return times[OURS]


def _replay_in_place(gpu: tg.Scheduler, with_cupy: bool) -> float:
    print(f" Replay of {COUNT:,} kernels on one buffer with no parameter, which is the easiest case")
    work, graph, data = kernel(1), tg.Graph(), gpu.buffer(STEP_SIZE, np.float32)
    recorded = graph.input("data", STEP_SIZE, np.float32)
    for _ in range(COUNT):
        graph.compute(work(data=recorded), threads=STEP_SIZE)
    plan = graph.compile()

    def check(name: str) -> None:
        if name in takers:
            np.testing.assert_allclose(takers[name](), expected(0, COUNT), rtol=2e-3, err_msg=name)

    runners: Runners = {
        OURS: lambda: gpu.run(plan, {"data": data}).result(),
        BY_HAND: ByHand(1).kernels_alone(data.nbytes, COUNT),
    }
    takers: Takers = {OURS: lambda: _take(gpu, data)}
    if with_cupy:
        from benchmarks.peer_cupy import TinyKernels

        peer = TinyKernels()
        runners[CUDA_GRAPH], takers[CUDA_GRAPH] = peer.graph_in_place(COUNT), peer.take
    times = race(runners, check, per=COUNT)
    at_most("replay on one buffer over recording by hand", times[OURS] / times[BY_HAND], 1)
    at_most_on_gpu("replay on one buffer, µs", times[OURS] * 1e6, 3.5)
    return times[OURS]


def _new_shifts() -> list[float]:
    return _rng.random(COUNT, np.float32).tolist()


def _total(shifts: list[float]) -> np.float32:
    """Added one by one, as the kernels do, so that it is exact."""
    return np.cumsum(shifts, dtype=np.float32)[-1]


def _take(gpu: tg.Scheduler, buffer: tg.Buffer) -> np.ndarray:
    values = gpu.copy_out(buffer).result()
    gpu.fill(buffer, 0).result()
    return values
