"""What taskgraph.cluster costs over plain Dask tasks that call a per-worker scheduler by hand.

Both use the same workers, adapter, plan and chunks, and take turns.
"""

import math
import statistics
import time
from typing import Any

import distributed
import numpy as np
from numpy.typing import NDArray

import taskgraph as tg
from taskgraph.cluster import Cluster

WORKERS = 2
CHUNKS = 8
ELEMENTS = 1 << 18
CHUNK_SECONDS = 0.12
ROUNDS = 7
LIMIT = "256MiB"
MULTIPLIER = 1664525

Chunk = NDArray[np.uint32]

# The multiplier is a parameter, so that no compiler can fold the steps.
advance = tg.Kernel("""
    @group(0) @binding(0) var<storage, read_write> data: array<u32>;
    @group(0) @binding(1) var<storage, read> increments: array<u32>;
    struct Generator { multiplier: u32, steps: u32 }
    @group(0) @binding(2) var<uniform> generator: Generator;
    @compute @workgroup_size(256)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        var x = data[id.x];
        let increment = increments[id.x];
        for (var i = 0u; i < generator.steps; i++) { x = x * generator.multiplier + increment; }
        data[id.x] = x;
    }""")


def plan_of(steps: int) -> tg.Plan:
    graph = tg.Graph()
    x, increments = graph.input("x", ELEMENTS, "u4"), graph.input("increments", ELEMENTS, "u4")
    for first in range(0, steps, 60_000):  # lavapipe ends any loop after 65,535 iterations
        generator = {"multiplier": MULTIPLIER, "steps": min(60_000, steps - first)}
        graph.compute(advance(data=x, increments=increments, generator=generator), threads=ELEMENTS)
    graph.copy_out(x, graph.output("y"))
    return graph.compile()


def closed_form(x: Chunk, increments: Chunk, steps: int) -> Chunk:
    power = pow(MULTIPLIER, steps, (MULTIPLIER - 1) << 32)
    return x * np.uint32(power % 2**32) + increments * np.uint32((power - 1) // (MULTIPLIER - 1))


def calibrate(x: Chunk) -> tuple[int, float]:
    """The steps at which a chunk takes `CHUNK_SECONDS` on an idle device, and the time that it took."""
    steps = 16
    with tg.Scheduler(memory_limit=LIMIT) as gpu:
        while True:
            plan, times = plan_of(steps), []
            for _ in range(3):
                start = time.perf_counter()
                gpu.run(plan, {"x": x, "increments": x}).result()
                times.append(time.perf_counter() - start)
            if min(times) >= CHUNK_SECONDS:
                return steps, min(times)
            steps = math.ceil(steps * min(8, 1.1 * CHUNK_SECONDS / min(times)))


class ByHand(distributed.WorkerPlugin):
    """The plan and the constant are on the worker beforehand, so a task carries only its chunk."""

    name = "by hand"

    def __init__(self, plan: tg.Plan, increments: Chunk, adapter: str) -> None:
        self.plan, self.increments, self.adapter = plan, increments, adapter

    def setup(self, worker: distributed.Worker) -> None:
        self.gpu = tg.Scheduler(self.adapter, memory_limit=LIMIT)
        self.resident = self.gpu.upload(self.increments)

    def teardown(self, worker: distributed.Worker) -> None:
        self.gpu.close()


def run_by_hand(x: Chunk) -> Any:
    state: Any = distributed.get_worker().plugins[ByHand.name]
    return state.gpu.run(state.plan, {"x": x, "increments": state.resident}).result()


def measure() -> dict[str, float]:
    """Median seconds for all the chunks on each side, and the seconds for one chunk alone."""
    increments, *chunks = np.random.default_rng(0).integers(0, 2**32, (CHUNKS + 1, ELEMENTS), np.uint32)
    steps, alone = calibrate(increments)
    plan, expected = plan_of(steps), [closed_form(x, increments, steps) for x in chunks]
    adapter = str(tg.devices()[0])
    with Cluster(workers=WORKERS, device=adapter, memory_limit=LIMIT) as cluster:
        client, resident = cluster.client, cluster.constant(increments)
        client.register_plugin(ByHand(plan, increments, adapter))
        sides = {
            "taskgraph.cluster": lambda: cluster.map(
                plan, [{"x": x, "increments": resident} for x in chunks]
            ),
            "plain Dask": lambda: [client.submit(run_by_hand, x, pure=False) for x in chunks],
        }
        times: dict[str, list[float]] = {name: [] for name in sides}
        for turn in range(1 + ROUNDS):  # the first compiles pipelines, and is not counted
            for name in sorted(sides, reverse=turn % 2 == 1):
                start = time.perf_counter()
                results = client.gather(sides[name]())
                times[name].append(time.perf_counter() - start)
                np.testing.assert_array_equal([result["y"] for result in results], expected)
    return {name: statistics.median(each[1:]) for name, each in times.items()} | {"one chunk alone": alone}
