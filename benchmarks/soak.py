"""A million nodes, in scopes, and then a rest."""

import time

import numpy as np

import taskgraph as tg
from benchmarks.harness import at_most, resident_mib, show
from benchmarks.workload import expected, kernel

NODES, KERNELS = 1_000_000, 7


def run() -> None:
    work, values = kernel(1), np.arange(256, dtype=np.float32)
    items, sizes, total = NODES // (KERNELS + 3), [], np.zeros(256)

    def request(scope: tg.Scope, item: int) -> tg.Event:
        x = scope.upload(values)
        for _ in range(KERNELS):
            scope.compute(work(data=x), threads=x.size)
        result = scope.copy_out(x)
        scope.free(x)
        return result

    with tg.Scheduler(memory_limit="16MiB") as gpu:
        for index, result in enumerate(gpu.map(request, range(items), ahead=128), 1):
            total += result
            if index % (items // 10) == 0:
                sizes.append(resident_mib())
        np.testing.assert_allclose(total / items, expected(values, KERNELS), rtol=1e-5)
        show("the process after each 100,000 nodes, MiB", " ".join(f"{size:.0f}" for size in sizes))
        at_most("growth after the first 200,000, MiB", sizes[-1] - sizes[1], 5)
        before = time.process_time()
        time.sleep(2)
        at_most("CPU time in 2 idle seconds, ms", (time.process_time() - before) * 1e3, 5)
