"""256 concurrent clients with three small kernels a request, and the event loop's lag under bulk work."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

import taskgraph as tg
from benchmarks.harness import SOFTWARE, Runners, at_most, has, race, ratio, show
from benchmarks.peer_wgpu import ByHand
from benchmarks.workload import LIMIT, Data, declare_loop, expected, kernel

CLIENTS, ELEMENTS, KERNELS = 256, 1024, 3
REQUESTS = 2 if SOFTWARE else 12
BY_SCOPE, BY_PLAN = "taskgraph, a scope each", "taskgraph, a plan's run each"
BY_HAND = "hand-written async wgpu-py"
CUPY, CUPY_KEPT = "blocking CuPy", "blocking CuPy, on an array that it keeps"

Handler = Callable[[np.ndarray], Awaitable[np.ndarray]]


def run() -> None:
    with tg.Scheduler(memory_limit=LIMIT) as gpu, asyncio.Runner() as runner:
        _throughput(gpu, runner.get_loop())
        runner.run(_under_bulk(gpu))


def _by_scope(gpu: tg.Scheduler) -> Handler:
    work = kernel(1)

    async def handle(values: np.ndarray) -> np.ndarray:
        async with gpu.scope() as request:
            x = request.upload(values)
            for _ in range(KERNELS):
                request.compute(work(data=x), threads=x.size)
            return await request.copy_out(x)

    return handle


def _by_plan(gpu: tg.Scheduler) -> Handler:
    work, graph = kernel(1), tg.Graph()
    x = graph.buffer(ELEMENTS, np.float32)
    graph.copy_in(x, graph.input("values"))
    for _ in range(KERNELS):
        graph.compute(work(data=x), threads=x.size)
    graph.copy_out(x, graph.output("answer"))
    plan = graph.compile(memory_limit=LIMIT)

    async def handle(values: np.ndarray) -> np.ndarray:
        return (await gpu.run(plan, {"values": values}))["answer"]

    return handle


def _throughput(gpu: tg.Scheduler, loop: asyncio.AbstractEventLoop) -> None:
    print(f" {CLIENTS} clients, time for each request")
    inputs = list(np.random.default_rng(0).random((CLIENTS, ELEMENTS), np.float32))
    answers: list[tuple[np.ndarray, np.ndarray]] = []
    latencies: dict[str, list[float]] = defaultdict(list)
    handlers = {
        BY_SCOPE: _by_scope(gpu),
        BY_PLAN: _by_plan(gpu),
        BY_HAND: ByHand(1).requests(ELEMENTS, KERNELS),
    }

    async def client(handle: Handler, values: np.ndarray, waits: list[float]) -> None:
        for _ in range(REQUESTS):
            asked = time.perf_counter()
            answers.append((values, await handle(values)))
            waits.append(time.perf_counter() - asked)

    async def load(name: str) -> None:
        await asyncio.gather(*(client(handlers[name], values, latencies[name]) for values in inputs))

    def one_by_one(request: Callable[[np.ndarray], np.ndarray]) -> None:
        """A blocking peer gains nothing from an event loop, so it does not pay for one."""
        answers.extend((values, request(values)) for values in inputs * REQUESTS)

    def check(name: str) -> None:
        assert len(answers) == CLIENTS * REQUESTS
        asked, answered = np.array(answers).swapaxes(0, 1)
        np.testing.assert_allclose(answered, expected(asked, KERNELS), rtol=1e-5, err_msg=name)
        answers.clear()

    runners: Runners = {name: lambda name=name: loop.run_until_complete(load(name)) for name in handlers}
    if has("cupy"):
        from benchmarks.peer_cupy import Requests

        peer = Requests(ELEMENTS, KERNELS)
        runners |= {CUPY: partial(one_by_one, peer.on_new), CUPY_KEPT: partial(one_by_one, peer.on_kept)}
    times = race(runners, check, repeats=3, per=CLIENTS * REQUESTS)
    for name in handlers:
        warm = latencies[name][CLIENTS * REQUESTS :]
        show(name, f"{1 / times[name]:,.0f} requests/s, {_percentiles(warm)}")
    for name, short in ((BY_SCOPE, "a scope"), (BY_PLAN, "a plan's run")):
        ratio(f"{short}: times the requests a second of wgpu-py", times[BY_HAND] / times[name])
        if CUPY in times:
            at_most(f"{short}: a request over blocking CuPy", times[name] / times[CUPY], 1.2)
            ratio(f"{short}: over CuPy on an array that it keeps", times[name] / times[CUPY_KEPT])


async def _under_bulk(gpu: tg.Scheduler) -> None:
    data, work, handle = Data(), kernel(1), _by_scope(gpu)
    lags, latencies = [], []

    async def tick() -> None:
        asked = time.perf_counter()
        await asyncio.sleep(0.001)
        lags.append(time.perf_counter() - asked - 0.001)

    async def ask() -> None:
        asked = time.perf_counter()
        await handle(data.source[:ELEMENTS])
        latencies.append(time.perf_counter() - asked)

    async def bulk() -> None:
        declare_loop(gpu, data.chunks(), work)
        await gpu.wait()

    await bulk()
    for beside in (tick, ask):
        for _ in range(2 if SOFTWARE else 8):
            running = asyncio.create_task(bulk())
            while not running.done():
                await beside()
            await running
            data.check(1)
    show("a small request during the chunk loop", _percentiles(latencies))
    at_most("the loop's 99th-percentile lag during the chunk loop, ms", np.percentile(lags, 99) * 1e3, 5)


def _percentiles(latencies: list[float]) -> str:
    median, slow = np.percentile(latencies, [50, 99]) * 1e3
    return f"median {median:.1f} ms, 99th percentile {slow:.1f} ms"
