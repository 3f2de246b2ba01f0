"""The chunk loop with a kernel that takes longer than the transfers, which should hide behind it."""

import time
from concurrent.futures import ThreadPoolExecutor

import taskgraph as tg
from benchmarks.harness import SOFTWARE, MiB, Runners, at_least, at_most, has, race, ratio
from benchmarks.peer_wgpu import ByHand
from benchmarks.workload import CHUNK, LIMIT, TOTAL, Data, kernel, run_loop
from taskgraph.driver.workers import copy_threads

OURS, UNWAVED, CHAIN = "taskgraph", "waves off", "taskgraph, a chain of four kernels"
STREAMS, RING = "CuPy, four streams", "CuPy, hand-written pinned ring"
WGSL_ALONE, CUDA_ALONE = "the WGSL kernels alone", "the CUDA kernels alone"
CHAIN_ALONE = "the chain's kernels alone"


def run() -> None:
    if SOFTWARE:
        print("  (skipped: a software adapter has no transfers to hide)")
        return
    rounds, data = _heavy_rounds(), Data()
    print(f" {rounds} rounds on {TOTAL // MiB} MiB, in chunks of {CHUNK // MiB} MiB, within {LIMIT}")
    chunks, whole, quarter = data.chunks(), kernel(rounds), kernel(rounds // 4)

    def check(name: str) -> None:
        if name not in (WGSL_ALONE, CUDA_ALONE, CHAIN_ALONE):
            data.check(rounds)

    with (
        tg.Scheduler(memory_limit=LIMIT) as gpu,
        tg.Scheduler(memory_limit=LIMIT, waves=False) as without_waves,
        ThreadPoolExecutor(copy_threads()) as copiers,
    ):
        runners: Runners = {
            WGSL_ALONE: ByHand(rounds).kernels_alone(CHUNK, len(chunks)),
            OURS: lambda: run_loop(gpu, chunks, whole),
            UNWAVED: lambda: run_loop(without_waves, chunks, whole),
            CHAIN_ALONE: ByHand(rounds // 4).kernels_alone(CHUNK, 4 * len(chunks)),
            CHAIN: lambda: run_loop(gpu, chunks, quarter, links=4),
        }
        if has("cupy"):
            from benchmarks.peer_cupy import FourStreams, PinnedRing, kernels_alone

            streams, ring = FourStreams(CHUNK, rounds), PinnedRing(CHUNK, rounds, copiers)
            runners[CUDA_ALONE] = kernels_alone(CHUNK, rounds, len(chunks))
            runners |= {STREAMS: lambda: streams(chunks), RING: lambda: ring(chunks)}
        times = race(runners, check, repeats=5)
    at_most("over its kernels alone", times[OURS] / times[WGSL_ALONE], 1.06)
    at_least("times as fast as with waves off", times[UNWAVED] / times[OURS], 1)
    at_most("the chain over its kernels alone", times[CHAIN] / times[CHAIN_ALONE], 1.15)
    if CUDA_ALONE in times:
        for peer in (STREAMS, RING):
            ratio(f"{peer}, over its kernels alone", times[peer] / times[CUDA_ALONE])


def _heavy_rounds() -> int:
    """As many as take about 130 ms over all the data."""
    trial = ByHand(4000).kernels_alone(CHUNK, TOTAL // CHUNK)
    trial()
    began = time.perf_counter()
    trial()
    return max(round(4000 * 0.132 / (time.perf_counter() - began) / 400), 1) * 400
