"""An upload of 4 KiB, a kernel and a download, one at a time."""

import asyncio
from collections.abc import Awaitable, Callable

import numpy as np

import taskgraph as tg
from benchmarks.harness import Runners, at_most, has, race, ratio
from benchmarks.peer_wgpu import ByHand
from benchmarks.workload import LIMIT, expected, kernel

TRIPS, ELEMENTS = 200, 1024
BLOCKING, AWAITED, BY_HAND = "taskgraph, blocking", "taskgraph, awaited", "hand-written wgpu-py, awaited"
CUPY, CUPY_KEPT = "blocking CuPy", "blocking CuPy, on an array that it keeps"


def run() -> None:
    # One event loop serves every run, so that its start-up is not timed.
    with tg.Scheduler(memory_limit=LIMIT) as gpu, asyncio.Runner() as runner:
        times = _race(gpu, runner.get_loop())
    ratio("awaited over hand-written wgpu-py", times[AWAITED] / times[BY_HAND])
    if CUPY in times:
        for name, short, target in ((BLOCKING, "blocking", 3.5), (AWAITED, "awaited", 5)):
            at_most(f"{short} over blocking CuPy", times[name] / times[CUPY], target)
            ratio(f"{short} over CuPy on an array that it keeps", times[name] / times[CUPY_KEPT])


def _race(gpu: tg.Scheduler, loop: asyncio.AbstractEventLoop) -> dict[str, float]:
    table = np.random.default_rng(0).random((TRIPS, ELEMENTS), np.float32)
    work, inputs, by_hand = kernel(1), list(table), ByHand(1).requests(ELEMENTS, 1)
    results: list[np.ndarray] = []

    def trip(values: np.ndarray) -> tg.Event:
        x = gpu.upload(values)
        gpu.compute(work(data=x), threads=x.size)
        return gpu.copy_out(x)

    async def awaited(request: Callable[[np.ndarray], Awaitable[np.ndarray]]) -> None:
        results.extend([await request(values) for values in inputs])

    def check(name: str) -> None:
        np.testing.assert_allclose(results, expected(table, 1), rtol=1e-5, err_msg=name)
        results.clear()

    runners: Runners = {
        BLOCKING: lambda: results.extend([trip(values).result() for values in inputs]),
        AWAITED: lambda: loop.run_until_complete(awaited(trip)),
        BY_HAND: lambda: loop.run_until_complete(awaited(by_hand)),
    }
    if has("cupy"):
        from benchmarks.peer_cupy import Requests

        peer = Requests(ELEMENTS, 1)
        runners[CUPY] = lambda: results.extend(map(peer.on_new, inputs))
        runners[CUPY_KEPT] = lambda: results.extend(map(peer.on_kept, inputs))
    return race(runners, check, repeats=9, per=TRIPS)
