"""The same work, written by hand in wgpu-py. Shaders are compiled as the library compiles them.

Buffers and bind groups are made once, and reused.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np
import wgpu

from benchmarks.workload import STEP_SIZE, STEP_WGSL, WGSL, Chunks
from taskgraph.backends.webgpu.native import create_shader_module

USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
READBACK = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
UNIFORM_STRIDE = 256  # the alignment that every adapter accepts


def _new_device() -> wgpu.GPUDevice:
    return wgpu.gpu.request_adapter_sync(power_preference="high-performance").request_device_sync()


def _finish(device: wgpu.GPUDevice, encoder: wgpu.GPUCommandEncoder) -> None:
    device.queue.submit([encoder.finish()])
    device.queue.on_submitted_work_done_sync()


class _Slot(NamedTuple):
    """What one chunk or request needs while it is under way."""

    buffer: wgpu.GPUBuffer
    group: wgpu.GPUBindGroup
    readback: wgpu.GPUBuffer

    def read_into(self, target: np.ndarray) -> np.ndarray:
        np.copyto(target, np.frombuffer(self.readback.read_mapped(copy=False), np.float32))
        self.readback.unmap()
        return target


class ByHand:
    """The kernel that works in place."""

    def __init__(self, rounds: int) -> None:
        self._device = _new_device()
        module = create_shader_module(self._device, WGSL, "work", bounded_loops=False)
        stage = {"module": module, "constants": {"ROUNDS": rounds}}
        self._pipeline = self._device.create_compute_pipeline(layout="auto", compute=stage)
        self._layout = self._pipeline.get_bind_group_layout(0)
        self._idle: dict[int, list[_Slot]] = {}

    def kernels_alone(self, nbytes: int, dispatches: int) -> Callable[[], None]:
        slot = self._take(nbytes)
        return lambda: _finish(self._device, self._record(slot, dispatches))

    def chunk_loop(self, chunks: Chunks) -> None:
        for source, target in chunks:
            slot = self._take(source.nbytes)
            self._submit(slot, source, 1)
            slot.readback.map_sync("READ")
            slot.read_into(target)
            self._idle[source.nbytes].append(slot)

    def requests(self, elements: int, kernels: int) -> Callable[[np.ndarray], Awaitable[np.ndarray]]:
        """One submission each, and an async map of the result. The pool grows to a slot for each client."""

        async def request(values: np.ndarray) -> np.ndarray:
            slot = self._take(values.nbytes)
            self._submit(slot, values, kernels)
            await slot.readback.map_async("READ")
            result = slot.read_into(np.empty(elements, np.float32))
            self._idle[values.nbytes].append(slot)
            return result

        return request

    def _take(self, nbytes: int) -> _Slot:
        if idle := self._idle.setdefault(nbytes, []):
            return idle.pop()
        buffer = self._device.create_buffer(size=nbytes, usage=USAGE)
        entries = [{"binding": 0, "resource": {"buffer": buffer}}]
        group = self._device.create_bind_group(layout=self._layout, entries=entries)
        return _Slot(buffer, group, self._device.create_buffer(size=nbytes, usage=READBACK))

    def _record(self, slot: _Slot, dispatches: int) -> wgpu.GPUCommandEncoder:
        encoder, workgroups = self._device.create_command_encoder(), slot.buffer.size // (4 * 256)
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(self._pipeline)
        compute.set_bind_group(0, slot.group)
        for _ in range(dispatches):
            compute.dispatch_workgroups(workgroups)
        compute.end()
        return encoder

    def _submit(self, slot: _Slot, values: np.ndarray, dispatches: int) -> None:
        self._device.queue.write_buffer(slot.buffer, 0, values)
        encoder = self._record(slot, dispatches)
        encoder.copy_buffer_to_buffer(slot.buffer, 0, slot.readback, 0, values.nbytes)
        self._device.queue.submit([encoder.finish()])


class PassInTurns:
    """One pass over two buffers in turns. The shifts are on the device beforehand, at dynamic offsets."""

    def __init__(self, shifts: list[float]) -> None:
        device = self._device = _new_device()
        kinds = [
            {"type": "read-only-storage"},
            {"type": "storage"},
            {"type": "uniform", "has_dynamic_offset": True},
        ]
        layout = device.create_bind_group_layout(
            entries=[{"binding": i, "visibility": "COMPUTE", "buffer": kind} for i, kind in enumerate(kinds)]
        )
        self._pipeline = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": create_shader_module(device, STEP_WGSL, "step", bounded_loops=False)},
        )
        padded = np.repeat(np.float32(shifts), UNIFORM_STRIDE // 4)
        uniform = {"buffer": device.create_buffer_with_data(data=padded, usage="UNIFORM"), "size": 4}
        self._pair = [device.create_buffer(size=4 * STEP_SIZE, usage=USAGE) for _ in range(2)]
        first, second = ({"buffer": buffer} for buffer in self._pair)
        groups = [
            device.create_bind_group(
                layout=layout, entries=[{"binding": i, "resource": each} for i, each in enumerate(resources)]
            )
            for resources in ((first, second, uniform), (second, first, uniform))
        ]
        self._steps = [(groups[index % 2], [index * UNIFORM_STRIDE]) for index in range(len(shifts))]

    def __call__(self) -> None:
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(self._pipeline)
        for group, offsets in self._steps:
            compute.set_bind_group(0, group, offsets)
            compute.dispatch_workgroups(1)
        compute.end()
        _finish(self._device, encoder)

    def take(self) -> np.ndarray:
        """The first buffer's values, which go back to zero."""
        values = np.frombuffer(self._device.queue.read_buffer(self._pair[0]), np.float32)
        self._device.queue.write_buffer(self._pair[0], 0, np.zeros_like(values))
        return values
