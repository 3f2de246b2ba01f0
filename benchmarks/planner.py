"""Peak live bytes, and the time to compile.

Set TASKGRAPH_DAGS to a folder of JSON graphs, in the form that benchmarks/dags.py makes, to add those.
"""

import json
import os
import time
from pathlib import Path

import numpy as np

import taskgraph as tg
from benchmarks import dags
from benchmarks.harness import at_most, has, show
from taskgraph.plan.problem import live_bytes


def run() -> None:
    graphs = {
        "FFT of 64": dags.fft(64),
        "Cholesky of 8 tiles": dags.cholesky(8),
        "LU of 6 tiles": dags.lu(6),
        "stencil": dags.stencil(16, 12),
        "transformer": dags.transformer(6, 8),
        "random layers": dags.random_layered(20, 12),
    }
    if folder := os.environ.get("TASKGRAPH_DAGS"):
        graphs |= {path.stem: json.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.json"))}
    with_dask = has("dask")
    if with_dask:
        print("  (dask.order sees no sizes, only edges, so its bytes are a reference and not a rival's)")
    for name, dag in graphs.items():
        problem = dags.as_problem(dag)
        peaks = {"planned": as_graph(dag).compile().peak_bytes}
        peaks["as declared"] = max(live_bytes(problem, range(len(dag["tasks"]))))
        if with_dask:
            peaks["dask.order"] = max(live_bytes(problem, _dask_order(dag)))
        show(
            f"{name}, {len(dag['tasks'])} nodes", ", ".join(f"{how} {peak:,}" for how, peak in peaks.items())
        )
    for nodes, target in ((1_000, 1), (10_000, 3), (100_000, 30)):
        graph = as_graph(dags.random_layered(nodes // 25, 25))
        began = time.perf_counter()
        graph.compile(memory_limit="1GiB")
        at_most(f"seconds to compile {nodes:,} nodes in random layers", time.perf_counter() - began, target)


def as_graph(dag: dags.Dag) -> tg.Graph:
    graph, kernels = tg.Graph(), {}
    buffers = {
        name: graph.buffer(nbytes // 4, np.uint32, name=name) for name, nbytes in dag["buffers"].items()
    }
    for task in dag["tasks"]:
        modes = dict.fromkeys(task["reads"], "read") | dict.fromkeys(task["writes"], "read_write")
        form = tuple(modes.values())
        kernels[form] = kernels.get(form) or _kernel(form)
        call = kernels[form](**{f"b{index}": buffers[name] for index, name in enumerate(modes)})
        graph.compute(call, workgroups=1, name=task["name"])
    return graph


def _kernel(modes: tuple[str, ...]) -> tg.Kernel:
    bindings = [
        f"@group(0) @binding({i}) var<storage, {mode}> b{i}: array<u32>;" for i, mode in enumerate(modes)
    ]
    body = "".join(f"_ = b{index}[0];" for index in range(len(modes)))
    return tg.Kernel("\n".join([*bindings, f"@compute @workgroup_size(1) fn main() {{ {body} }}"]))


def _dask_order(dag: dags.Dag) -> list[int]:
    import dask.order

    tasks = {
        f"t{index}": (print, *(f"t{p}" for p in before))
        for index, before in enumerate(dags.predecessors(dag))
    }
    priority = dask.order.order(tasks)
    return sorted(range(len(tasks)), key=lambda index: priority[f"t{index}"])
