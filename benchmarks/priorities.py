"""Urgent small requests beside 16 bulk scopes that keep the device and the memory limit full."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

import taskgraph as tg
from benchmarks.harness import SOFTWARE, MiB, at_most_on_gpu, show
from benchmarks.workload import expected, kernel

SCOPES, KERNELS, KERNEL_SECONDS, SECONDS = 16, 8, 0.002, 1 if SOFTWARE else 3
LIMIT = 4 * MiB if SOFTWARE else 256 * MiB
ELEMENTS = LIMIT // 8 // 4
"""Of each bulk scope's buffer, so that together they need twice the limit."""
CLIENTS, PAUSE = 4, 0.01
"""Each urgent client pauses for up to that many seconds between its requests."""


class Figures(NamedTuple):
    kernels_a_second: float
    latencies: list[float]
    peak_bytes: int


class Bulk:
    def __init__(self, rounds: int) -> None:
        self.rounds, self.work, self.source = rounds, kernel(rounds), np.ones(ELEMENTS, np.float32)
        self.is_over = False

    async def in_jobs(self, gpu: tg.Scheduler) -> None:
        target = np.empty_like(self.source)
        while not self.is_over:
            async with gpu.scope() as scope:
                await scope.copy_out(self._worked_on(scope, scope.upload(self.source)), target)
            self._check(target, 1)

    async def holding_its_buffer(self, gpu: tg.Scheduler) -> None:
        async with gpu.scope() as scope:
            x, passes = scope.upload(self.source), 0
            while not self.is_over:
                passes += 1
                self._check(await scope.copy_out(self._worked_on(scope, x)[-4:]), passes)

    def _worked_on(self, scope: tg.Scope, x: tg.Buffer) -> tg.Buffer:
        for _ in range(KERNELS):
            scope.compute(self.work(data=x), threads=x.size)
        return x

    def _check(self, values: np.ndarray, passes: int) -> None:
        assert np.isclose(values[-1], expected(1.0, self.rounds * KERNELS * passes), rtol=2e-3)


Client = Callable[[Bulk, tg.Scheduler], Awaitable[None]]


def run() -> None:
    rounds = _rounds_for(KERNEL_SECONDS)
    kinds = {
        "Each scope uploads, runs 8 kernels and downloads": Bulk.in_jobs,
        "Each scope holds its buffer for good, so that they spill": Bulk.holding_its_buffer,
    }
    for title, client in kinds.items():
        print(f" {title}")
        alone, equal, urgent = (asyncio.run(_measure(client, rounds, each)) for each in (None, 0, 1))
        show(
            "bulk alone",
            f"{alone.kernels_a_second:.0f} kernels/s; peak {alone.peak_bytes / LIMIT:.0%} of the limit",
        )
        for name, figures in ("small requests of the same priority", equal), ("of a higher priority", urgent):
            median, slow = np.percentile(figures.latencies, [50, 99]) * 1e3
            latency = f"median {median:.1f} ms, 99th percentile {slow:.1f} ms, of {len(figures.latencies)}"
            show(name, f"{latency}; bulk {figures.kernels_a_second:.0f} kernels/s")
        at_most_on_gpu("the urgent 99th percentile, ms", slow, 10)
        at_most_on_gpu(
            "bulk throughput lost, %", 100 - 100 * urgent.kernels_a_second / alone.kernels_a_second, 10
        )


def _rounds_for(seconds: float) -> int:
    with tg.Scheduler() as gpu:
        x, rounds = gpu.buffer(ELEMENTS, np.float32), 64
        for _ in range(4):
            work = kernel(rounds)(data=x)
            for count in 8, 32:  # the first warms up
                began = time.perf_counter()
                for _ in range(count):
                    gpu.compute(work, threads=x.size)
                gpu.wait_sync()
            measured, took = rounds, (time.perf_counter() - began) / count
            rounds = max(round(rounds * seconds / took), 1)
    show("a bulk kernel", f"{took * 1e3:.2f} ms")
    return measured


async def _measure(client: Client, rounds: int, priority: int | None) -> Figures:
    """With no priority there are no small requests."""
    bulk, small, chance = Bulk(rounds), kernel(1), random.Random(0)
    values, latencies = np.arange(1024, dtype=np.float32), []

    async def ask() -> None:
        while priority is not None and not bulk.is_over:
            asked = time.perf_counter()
            async with gpu.scope(priority=priority) as scope:
                x = scope.upload(values)
                scope.compute(small(data=x), threads=x.size)
                answer = await scope.copy_out(x)
            latencies.append(time.perf_counter() - asked)
            assert np.allclose(answer, expected(values, 1))
            await asyncio.sleep(chance.random() * PAUSE)

    def bulk_kernels() -> int:
        return gpu.stats().kernels_executed - len(latencies)

    async with tg.Scheduler(memory_limit=LIMIT) as gpu, asyncio.TaskGroup() as tasks:
        for _ in range(SCOPES):
            tasks.create_task(client(bulk, gpu))
        for _ in range(CLIENTS):
            tasks.create_task(ask())
        await asyncio.sleep(0.7)  # kernels compile, and the pool fills
        latencies.clear()
        began, before = time.perf_counter(), bulk_kernels()
        await asyncio.sleep(SECONDS)
        rate = (bulk_kernels() - before) / (time.perf_counter() - began)
        bulk.is_over = True
    return Figures(rate, latencies, gpu.stats().peak_device_bytes)
