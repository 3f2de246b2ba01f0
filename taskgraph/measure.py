"""Measures a device's profile, through the scheduler itself."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from taskgraph.api.graphs import Graph
from taskgraph.api.scheduler import Scheduler
from taskgraph.backends.adapter import Adapter
from taskgraph.backends.webgpu.adapters import uses_waves
from taskgraph.driver.workers import copy_threads
from taskgraph.graph.kernels import Kernel
from taskgraph.host.arrays import Array
from taskgraph.plan.profile import Profile
from taskgraph.units import MiB

_ARITHMETIC = Kernel(
    """
    @group(0) @binding(0) var<storage, read_write> data: array<f32>;
    @group(0) @binding(1) var<uniform> rounds: u32;
    @compute @workgroup_size(256)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        var value = data[id.x];
        for (var i = 0u; i < rounds; i++) { value = fma(value, 0.999, 1.0); }
        data[id.x] = value;
    }"""
)
_SLOWEST_CACHED_READ = 5e8  # bytes a second; the host reads video memory several times slower than this


def measure(adapter: Adapter) -> Profile:
    """Takes a few seconds, and up to 1 GiB each of host and device memory."""
    software = adapter.kind == "software"
    chunks = np.ones((8, MiB) if software else (24, 8 * MiB), np.float32)
    # Busy copy threads slow the host's work for a node, so a card's rows are large enough to need them.
    rows = np.ones((20, 256), np.float32) if software else chunks.reshape(-1, MiB // 4)[:256]
    with Scheduler(adapter, memory_limit="512MiB") as gpu:
        return Profile(
            name=str(adapter),
            copy_threads=copy_threads(),
            waves=uses_waves(adapter),
            software=software,
            staging=_staging(gpu) if adapter.kind == "discrete" else "shared",
            **_host_rates(gpu, chunks),
            **_device_rates(gpu, chunks[0], 100 if software else 2000),
            **_overheads(gpu, 200 if software else 4000, rows),
        )


def _median_time(work: Callable[[], object], repeats: int = 5) -> float:
    """After one more run, which compiles and allocates."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def _device_time(gpu: Scheduler, declare: Callable[[], object]) -> float:
    with gpu.trace() as trace:
        declare()
    return sum(span.duration for span in trace.spans if span.kind == "submission")


def _device_rates(gpu: Scheduler, chunk: Array, rounds: int) -> dict[str, Any]:
    one, other = gpu.upload(chunk), gpu.upload(chunk)
    gpu.wait_sync()

    def rate(amount: int, declare: Callable[[], object]) -> float:
        """The best of several, since an idle card slows its clocks and its bus."""
        return amount / max(min(_device_time(gpu, declare) for _ in range(12)), 1e-7)

    call = _ARITHMETIC(data=other, rounds=rounds)
    return {
        "upload_rate": rate(chunk.nbytes, lambda: gpu.copy_in(one, chunk)),
        "download_rate": rate(chunk.nbytes, lambda: gpu.copy_out(one, chunk)),
        "device_copy_rate": rate(chunk.nbytes, lambda: gpu.copy(one, other)),
        "arithmetic_rate": rate(2 * rounds * chunk.size, lambda: gpu.compute(call, threads=chunk.size)),
    }


def _host_rates(gpu: Scheduler, chunks: Array) -> dict[str, Any]:
    results = chunks.copy()

    def there_and_back() -> None:
        for chunk, result in zip(chunks, results, strict=True):
            gpu.copy_out(gpu.upload(chunk), result)
        gpu.wait_sync()

    def one_thread() -> None:
        for row in range(len(chunks)):
            np.copyto(results[row, : MiB // 2], chunks[row, : MiB // 2])

    return {
        "host_total_rate": 2 * chunks.nbytes / _median_time(there_and_back),
        "host_copy_rate": len(chunks) * 2 * MiB / _median_time(one_thread),
    }


def _overheads(gpu: Scheduler, count: int, rows: Array) -> dict[str, Any]:
    data, graph = gpu.buffer(256, np.float32), Graph()
    recorded = _ARITHMETIC(data=graph.input("data", 256, np.float32), rounds=1)
    for _ in range(count):
        graph.compute(recorded, workgroups=1)

    def small_chunks() -> None:
        for row in rows:
            chunk = gpu.upload(row)
            gpu.compute(_ARITHMETIC(data=chunk, rounds=1), workgroups=1)
            gpu.copy_out(chunk, row)
        gpu.wait_sync()

    return {
        "dispatch_time": _median_time(lambda: gpu.run(graph, {"data": data}).result()) / count,
        "node_time": _median_time(small_chunks) / (3 * len(rows)),
        "submit_time": _median_time(lambda: gpu.fill(data, 0).result(), 50),
    }


def _staging(gpu: Scheduler) -> str:
    """wgpu does not tell which memory upload staging lies in, but the speed of reading it does."""
    rates = []

    def read_back(view: Array) -> None:
        began = time.perf_counter()
        view.copy()
        rates.append(view.nbytes / (time.perf_counter() - began))

    for _ in range(3):
        gpu.copy_in(gpu.buffer(MiB // 4, np.uint8), read_back).result()
    return "video" if max(rates) < _SLOWEST_CACHED_READ else "system"
