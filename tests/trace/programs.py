"""Programs to observe."""

import numpy as np

import taskgraph as tg
from tests.kernels import add_one

AWKWARD = "<img src=x onerror=alert(1)> $x^{$ & \x00\x1b\n \udc80 行列"
AWKWARD_SHOWN = r"<img src=x onerror=alert(1)> $x^{$ & \x00\x1b\n \udc80 行列"


def chunk_loop(gpu, chunks=3, size=1024):
    """Declares four nodes a chunk, and returns the array that will be all ones."""
    data = np.zeros((chunks, size), "f4")
    for i, chunk in enumerate(data):
        x = gpu.buffer(size, "f4", name=f"chunk {i}")
        gpu.copy_in(x, np.zeros(size, "f4"), name=f"in {i}")
        gpu.compute(add_one(data=x), threads=size, name=f"add {i}")
        gpu.copy_out(x, chunk, name=f"out {i}")
        gpu.free(x, name=f"free {i}")
    return data


def chunk_graph(chunks, size=1024):
    graph = tg.Graph()
    for i in range(chunks):
        x = graph.buffer(size, "f4", name=f"chunk {i}")
        graph.copy_in(x, graph.input(f"x{i}"), name=f"in {i}")
        graph.compute(add_one(data=x), workgroups=16, name=f"add {i}")
        graph.copy_out(x, graph.output(f"y{i}"), name=f"out {i}")
    return graph


def estimated_loop(kernel_seconds, **profile):
    """Eight chunks of 32 MiB, on a simulated card."""
    plan = chunk_graph(8, 8 << 20).compile(memory_limit="512MiB")
    return plan.estimate(tg.Profile(**profile), {"add_one": kernel_seconds})


def named(trace, name):
    (span,) = [span for span in trace.spans if span.name == name]
    return span


def of_kind(trace, kind):
    return [span for span in trace.spans if span.kind == kind]
