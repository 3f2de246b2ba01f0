"""Copy in, compute, copy out and free, from and to NumPy arrays."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

import taskgraph as tg
from benchmarks.harness import (
    SOFTWARE,
    KiB,
    MiB,
    Runners,
    at_least,
    at_most,
    at_most_on_gpu,
    has,
    race,
    resident_mib,
    show,
)
from benchmarks.peer_wgpu import ByHand
from benchmarks.workload import CHUNK, LIMIT, TOTAL, Data, declare_loop, kernel, run_loop
from taskgraph.driver.workers import copy_threads

OURS, BUSY, TRACED = "taskgraph", "taskgraph, while the caller runs pure Python", "taskgraph, traced"
SMALL, PLAIN = "taskgraph, in chunks of 1 MiB", "plain wgpu-py loop"
STREAMS, RING = "CuPy, four streams", "CuPy, hand-written pinned ring"
BARE, WGSL_ALONE, CUDA_ALONE = (
    "two bare threaded host copies",
    "the WGSL kernels alone",
    "the CUDA kernels alone",
)
TINY_TOTAL, TINY_CHUNK = 64 * MiB, 64 * KiB


def run() -> None:
    with_cupy = has("cupy")
    with tg.Scheduler(memory_limit=LIMIT) as gpu, ThreadPoolExecutor(copy_threads()) as copiers:
        _large_chunks(gpu, copiers, with_cupy)
        _tiny_chunks(gpu, with_cupy)
        show("peak device memory", f"{gpu.stats().peak_device_bytes / MiB:.0f} MiB")
    if SOFTWARE:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            grown, share = fresh.submit(_footprint).result()
        at_most("MiB by which the process grows", grown, 64)
        at_most("share of the run spent declaring", share, 0.1)


def _large_chunks(gpu: tg.Scheduler, copiers: ThreadPoolExecutor, with_cupy: bool) -> None:
    print(f" {TOTAL // MiB} MiB each way, in chunks of {CHUNK // MiB} MiB, within {LIMIT}")
    data, work, by_hand = Data(), kernel(1), ByHand(1)
    chunks, small, parts = data.chunks(), data.chunks(MiB), data.chunks(4 * MiB)

    def busy() -> None:
        declare_loop(gpu, chunks, work)
        done = gpu.room(0)
        while not done.done():
            sum(range(200))
        gpu.wait_sync()  # raises what failed

    def traced() -> None:
        with gpu.trace():
            declare_loop(gpu, chunks, work)

    def check(name: str) -> None:
        if name != BARE:
            data.check(1)

    runners: Runners = {
        BARE: lambda: [list(copiers.map(lambda pair: np.copyto(pair[1], pair[0]), parts)) for _ in range(2)],
        OURS: lambda: run_loop(gpu, chunks, work),
        TRACED: traced,
        BUSY: busy,
        SMALL: lambda: run_loop(gpu, small, work),
    }
    plain: Runners = {PLAIN: lambda: by_hand.chunk_loop(chunks)}
    floors: Runners = {WGSL_ALONE: by_hand.kernels_alone(CHUNK, len(chunks))}
    if with_cupy:
        from benchmarks.peer_cupy import FourStreams, PinnedRing, kernels_alone

        streams, ring = FourStreams(CHUNK, 1), PinnedRing(CHUNK, 1, copiers)
        runners |= {STREAMS: lambda: streams(chunks), RING: lambda: ring(chunks)}
        floors[CUDA_ALONE] = kernels_alone(CHUNK, 1, len(chunks))
    if SOFTWARE:
        times = race(runners | plain, check, repeats=5)
    else:  # the plain loop is too slow there to run as often
        times = race(runners, check, repeats=9) | race(plain, check, repeats=2)
    race(floors, repeats=3)

    if with_cupy:
        at_least("times as fast as CuPy on four streams", times[STREAMS] / times[OURS], 3.3)
        at_least("times as fast as the pinned ring", times[RING] / times[OURS], 1.15)
    if SOFTWARE:
        at_most("over the plain loop", times[OURS] / times[PLAIN], 1)
    else:
        at_least("times as fast as the plain loop", times[PLAIN] / times[OURS], 10)
    at_most_on_gpu("over two bare host copies", times[OURS] / times[BARE], 1.2)
    at_most_on_gpu("a caller that runs pure Python over an idle one", times[BUSY] / times[OURS], 1.3)
    at_most_on_gpu(f"chunks of 1 MiB over chunks of {CHUNK // MiB} MiB", times[SMALL] / times[OURS], 1.5)
    at_most_on_gpu("traced over untraced", times[TRACED] / times[OURS], 1.05)


def _tiny_chunks(gpu: tg.Scheduler, with_cupy: bool) -> None:
    print(f" {TINY_TOTAL // MiB} MiB each way, in chunks of {TINY_CHUNK // KiB} KiB")
    data, work = Data(TINY_TOTAL), kernel(1)
    chunks = data.chunks(TINY_CHUNK)
    runners: Runners = {OURS: lambda: run_loop(gpu, chunks, work)}
    if with_cupy:
        from benchmarks.peer_cupy import FourStreams

        streams = FourStreams(TINY_CHUNK, 1)
        runners[STREAMS] = lambda: streams(chunks)
    times = race(runners, lambda _: data.check(1))
    if with_cupy:
        at_most("chunks of 64 KiB over CuPy on four streams", times[OURS] / times[STREAMS], 0.8)


def _footprint() -> tuple[float, float]:
    """In a new process, from just after the driver and its shader compiler have been loaded."""
    data, work = Data(), kernel(1)
    with tg.Scheduler(memory_limit=LIMIT) as gpu:
        run_loop(gpu, data.chunks(1024)[:1], work)
        chunks = data.chunks()
        before, began = resident_mib(), time.perf_counter()
        declare_loop(gpu, chunks, work)
        declared, most = time.perf_counter(), before
        done = gpu.room(0)
        while not done.done():
            most = max(most, resident_mib())
            time.sleep(0.002)
        share = (declared - began) / (time.perf_counter() - began)
    data.check(1)
    return most - before, share
