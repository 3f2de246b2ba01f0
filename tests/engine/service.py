"""A simulated service, for tests of who waits for how long."""

import dataclasses

import numpy as np

import taskgraph as tg
from taskgraph.units import KiB
from tests.engine.programs import mix, mix_on_host
from tests.engine.simulated import WithData

BULK, SMALL, KERNEL = 64 * KiB, 16, 0.002  # elements, elements, seconds


class Service(WithData):
    """Exact virtual time. A kernel on a large buffer takes 2 ms, and `ran` lists each kernel's `k`."""

    def __init__(self, limit=None, devices=1, spill=True):
        def time_of(node):
            return KERNEL if node.accesses[-1].nbytes > SMALL * 4 else 1e-5

        def listed(a, b, k):
            self.ran.append(int.from_bytes(k, "little"))
            mix_on_host(a[:1], b[:1], k)

        profile = dataclasses.replace(tg.Profile(), waves=True)
        super().__init__([profile] * devices, limit, spill, time_of, {"mix": listed})
        self.gpu, self.ran = tg.Scope(self, self.root), []
        for size in [BULK] * 8 * devices:  # so that the engine knows what the kernel costs
            self.job(0, size, 4).result()
        self.job(5, SMALL, 1).result()
        self.ran.clear()

    def job(self, priority, size, kernels, k=0, reading=None):
        scope = self.gpu.scope(priority=priority).__enter__()
        sources, b = reading or [scope.upload(np.ones(SMALL, np.uint32))], scope.buffer(size, np.uint32)
        for a in sources * kernels:
            scope.compute(mix(a=a, b=b, k=k), threads=size)
        done = scope.copy_out(b[:1])
        scope._leave(cancel=False)
        return done

    def run_for(self, seconds):
        end = self.now() + seconds
        while self.now() < end and self.step():
            pass

    def seconds_for(self, event):
        began = self.now()
        event.result()
        return self.now() - began
