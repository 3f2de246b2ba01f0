"""What the black-box tests share."""

import inspect
import os
import threading
import time

import numpy as np
import wgpu

import taskgraph as tg
from tests.kernels import add_one, double

KiB, MiB = 1 << 10, 1 << 20
PATIENCE = 30
"""Seconds after which a wait counts as a hang."""
MOMENT = 0.05
"""Seconds given to something that must not happen."""


def python_path(*first):
    """For a new process. It keeps the caller's own, since the libraries may be found by that."""
    return os.pathsep.join(map(str, filter(None, [*first, os.environ.get("PYTHONPATH")])))


def kernel(body, *variables, prelude="", size=64, **options):
    """Each variable is as in "<storage> a: array<f32>", and gets the next slot. The body's thread is `i`."""
    lines = [f"@group(0) @binding({slot}) var{variable};" for slot, variable in enumerate(variables)]
    main = f"@compute @workgroup_size({size}) fn main(@builtin(global_invocation_id) id: vec3u)"
    return tg.Kernel("\n".join([prelude, *lines, f"{main} {{ let i = id.x; {body} }}"]), **options)


def out(element="u32"):
    return f"<storage, read_write> out: array<{element}>"


def ramp(count, start=0):
    return np.arange(start, start + count, dtype=np.float32)


def noise(seed, nbytes):
    return np.random.default_rng(seed).integers(1, 256, nbytes, np.uint8)


def read(gpu, buffer):
    return gpu.copy_out(buffer).result(PATIENCE)


def bump(gpu, buffer, **options):
    return gpu.compute(add_one(data=buffer), threads=buffer.size, **options)


def doubled(gpu, buffer, **options):
    result = gpu.buffer(buffer.shape, buffer.dtype)
    gpu.compute(double(a=buffer, b=result), threads=buffer.size, **options)
    return result


def evaluate(gpu, kernel, count=1, dtype="u4", **bindings):
    """Runs a thread for each element of the kernel's `out`, and returns those."""
    result = gpu.buffer(count, dtype)
    gpu.compute(kernel(out=result, **bindings), threads=count)
    return read(gpu, result).tolist()


def explode(*arguments):
    raise RuntimeError("boom")


def next_line():
    """As messages name the line after the caller's."""
    frame = inspect.currentframe().f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno + 1}"


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


class Blocker:
    """A host step or transfer function that runs until it is released."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def __call__(self, *arguments):
        self.entered.set()
        assert self.released.wait(PATIENCE)


def plain_device(**options):
    """A caller's own device, with no features, on the adapter that a scheduler would choose."""
    adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    return adapter.request_device_sync(**options)


class Meter:
    """Counts the bytes of a device's live buffers, and refuses those that would pass a budget."""

    def __init__(self, device, budget=float("inf")):
        self.device, self.budget = device, budget
        self.held = self.peak = self.refusals = 0
        self._create, device.create_buffer = device.create_buffer, self._create_buffer

    def _create_buffer(self, *, size, **options):
        if self.held + size > self.budget:
            self.refusals += 1
            raise wgpu.GPUValidationError("Not enough memory left.")
        buffer = self._create(size=size, **options)
        self.held += size
        self.peak = max(self.peak, self.held)

        def destroy():
            del buffer.destroy
            self.held -= size
            buffer.destroy()

        buffer.destroy = destroy
        return buffer
