"""One wgpu device: its buffers and pipelines, and the executor that runs its batches.

wgpu aborts the process on a submission that uses a mapped, destroyed or lost resource. The executor
therefore unmaps staging just before its batch and maps it just after, and once anything has gone
wrong, nothing more is submitted.
"""

import logging
import threading
import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import wgpu

from taskgraph.backends.adapter import Adapter
from taskgraph.backends.limits import PARAMETER_BYTES, Limits
from taskgraph.backends.mailbox import NATIVE, Doorbell
from taskgraph.backends.protocol import Report
from taskgraph.backends.webgpu import native
from taskgraph.backends.webgpu.adapters import MAPPABLE, OPENGL, open_device, shader_target, uses_waves
from taskgraph.backends.webgpu.bindings import Bindings, Record, release
from taskgraph.backends.webgpu.encoder import SCRATCH_BYTES
from taskgraph.backends.webgpu.guards import GuardingEncoder
from taskgraph.backends.webgpu.lists import Executor, Lists, StagingRecord
from taskgraph.backends.webgpu.markers import MARKER_BYTES, Markers
from taskgraph.backends.webgpu.pipelines import Pipelines, is_loss
from taskgraph.backends.webgpu.stamps import STAMP_BYTES, Stamps
from taskgraph.backends.webgpu.twin import PythonExecutor
from taskgraph.engine.batches import Batch, Block
from taskgraph.errors import DeviceError, DeviceLostError, UsageError
from taskgraph.graph.launches import Shader
from taskgraph.host.arrays import Array
from taskgraph.host.forms import bytes_at
from taskgraph.wgsl.mends import REPORT_BYTES

logger = logging.getLogger("taskgraph")

_Usage = wgpu.BufferUsage
_ADOPTABLE = _Usage.STORAGE | _Usage.COPY_SRC | _Usage.COPY_DST

if NATIVE:
    NATIVE.load(native.function_address)


def executor_for(adapter: Adapter) -> str:
    """OpenGL's threads must share a Python lock, which the native executor cannot take."""
    return "native" if NATIVE and not adapter.backend.startswith("OpenGL") else "python"


def _is_metal(adapter: Adapter) -> bool:
    """It can drop a submission without a word, and gives zero as the time of an empty pass."""
    return adapter.backend == "Metal"


class WebGpuDevice:
    # Parameters are also held in transit.
    overhead = 2 * PARAMETER_BYTES + SCRATCH_BYTES + STAMP_BYTES + MARKER_BYTES + REPORT_BYTES

    def __init__(self, index: int, choice: object, waves: bool | None) -> None:
        self.device, self.adapter, self._shared = open_device(choice, waves)
        self.limits = Limits(self.adapter)
        self.waves = uses_waves(self.adapter, waves)
        if waves and not self.waves:
            raise UsageError(f"waves=True needs the feature {MAPPABLE}, which {self.adapter} lacks")
        self.executor = executor_for(self.adapter)
        self.lost: Exception | None = None
        target = shader_target(self.device)
        self._warns_of_loops = "old Mesa" in target
        bindable = _Usage.STORAGE if self.waves else 0
        self._usages = {
            "buffer": _ADOPTABLE | _Usage.UNIFORM | _Usage.INDIRECT | _Usage.VERTEX | _Usage.INDEX,
            "upload": _Usage.MAP_WRITE | _Usage.COPY_SRC | bindable,
            "download": _Usage.MAP_READ | _Usage.COPY_DST | bindable,
        }
        self._buffers: dict[Block, Any] = {}
        self._adopted: dict[Block, Any] = {}
        self._handles: dict[Block, int] = {}
        self._staging: dict[Block, StagingRecord] = {}
        self._staging_addresses: dict[Block, int] = {}
        opengl = self.adapter.backend.startswith("OpenGL")
        self._exclusive: AbstractContextManager[object] = OPENGL if opengl else nullcontext()
        self._values, scratch = Block(index, "buffer", PARAMETER_BYTES), Block(index, "buffer", SCRATCH_BYTES)
        try:
            self._create(self._values)
            self._create(scratch)
            self._markers = Markers(self.device) if _is_metal(self.adapter) else None
        except wgpu.GPUError as error:
            for buffer in self._buffers.values():
                buffer.destroy()
            kind = DeviceLostError if is_loss(error) else DeviceError
            raise kind(f"cannot use {self.adapter}: {str(error).splitlines()[-1].strip()}") from error
        alignment = self.limits.value_alignment
        self._pipelines = Pipelines(self.device, self._exclusive, target)
        self._bindings = Bindings(self._pipelines, self._handles, self._values, alignment)
        self._encoder = GuardingEncoder(self._bindings, self._handles, self._values, scratch, alignment)
        self._stamps: Stamps | None = None
        self._posted: tuple[deque[tuple[Batch, Any]], ...] = deque(), deque()
        self._retired: list[tuple[list[Batch], list[Record]]] = []
        self._threads: list[threading.Thread] = []
        self._last_end = self._clock_offset = 0.0

    def start(self, mailbox: Doorbell, copy_threads: int, spin: float) -> None:
        """`spin` is how long the executor stays awake for more, which saves the time that waking takes."""
        software = self.adapter.kind == "software"
        handles = native.handle(self.device), native.handle(self.device.queue), self._handles[self._values]
        shared = mailbox, *handles, PARAMETER_BYTES, 2 if software else 3
        self._executor: Executor
        if self.executor == "native":
            self._executor = NATIVE.Executor(*shared, spin, software)
            self._clock_offset = time.perf_counter() - NATIVE.now()
        else:
            self._executor = PythonExecutor(*shared, software, self._exclusive)
        if self._shared:
            self._executor.share()
        self._start_thread(self._drive, "executor")
        with suppress(RuntimeError):  # no more threads can be started, and fewer will do
            # Half of them drain. More would wait for each other on a new array's or file's pages.
            for count in range(copy_threads):
                drains = count < max(copy_threads // 2, 4)
                self._start_thread(
                    self._executor.serve_copies if drains else self._executor.serve_fills, "copy"
                )

    def validate(self, shader: Shader) -> None:
        with suppress(wgpu.GPUError):  # the device is lost, and the node will say so
            self._pipelines.module(shader)
        if self._warns_of_loops and shader.interface.has_loops:
            self._warns_of_loops = False
            logger.warning(
                "kernel %r has a loop, and %s silently ends an invocation's loops after 65,535 iterations "
                "in all. Mesa 26 does not.", shader.name, self.adapter,
            )  # fmt: skip

    def compile(self, shader: Shader) -> None:
        try:
            self._pipelines.compile(shader)
        except wgpu.GPUError as error:
            cause = RuntimeError(f"the driver gave up while it compiled kernel {shader.name!r}")
            cause.__cause__ = error
            self._lose(cause)

    def share(self) -> Any:
        self._shared = True
        self._executor.share()
        return self.device

    def check_adoptable(self, buffer: Any, nbytes: int) -> bool:
        """Returns whether the buffer is this device's, and raises if it is but cannot serve."""
        if not isinstance(buffer, wgpu.GPUBuffer):
            raise UsageError(f"adopt takes a wgpu.GPUBuffer, not {type(buffer).__name__}")
        if native.device_of(buffer) is not self.device:
            return False
        if buffer.usage & _ADOPTABLE != _ADOPTABLE:
            raise UsageError("an adopted buffer needs the usages STORAGE, COPY_SRC and COPY_DST")
        if buffer.map_state != "unmapped":
            raise UsageError("an adopted buffer must not be mapped: unmap it first")
        if buffer.size < nbytes:
            raise UsageError(
                f"that shape and dtype take {nbytes} bytes, and the wgpu buffer has {buffer.size}"
            )
        return True

    def allocate(self, block: Block) -> Exception | None:
        try:
            self._create(block)
        except wgpu.GPUError as error:
            if not is_loss(error):
                refusal: Exception = error
                return refusal
            self._lose(error)
        return None

    def adopt(self, block: Block, buffer: Any) -> None:
        self._adopted[block], self._handles[block] = buffer, native.handle(buffer)

    def destroy(self, block: Block) -> None:
        with self._exclusive:
            self._bindings.forget(block)
            for table in (self._handles, self._staging, self._staging_addresses, self._adopted):
                table.pop(block, None)
            if block in self._buffers:
                self._buffers.pop(block).destroy()

    def buffer(self, block: Block) -> Any:
        return self._buffers.get(block) or self._adopted.get(block)

    def memory(self, block: Block) -> Array | None:
        """The caller can destroy a shared device at any time, and its mapped staging with it."""
        try:
            if self._shared and self.lost is None:
                with self._exclusive:
                    self.device.create_command_encoder().finish()
        except wgpu.GPUError as error:
            self._lose(error)
        return None if self.lost else bytes_at(self._staging[block].memory, block.size)

    def submit(self, batch: Batch) -> None:
        lists = Lists()
        try:
            if self.lost is None:
                self._encode(batch, lists)
        except wgpu.GPUError as error:  # from compiling one of the library's own kernels
            self._lose(error)
        self._posted[batch.express].append((batch, lists.kept))
        self._executor.post(
            batch.express, batch.follows, batch.yields, lists.staging, lists.fills, lists.checks,
            lists.commands, lists.drains, lists.values, lists.samples,
        )  # fmt: skip
        if retired := self._bindings.retire():
            self._retired.append(([line[-1][0] for line in self._posted if line], retired))

    def collect(self) -> list[Report]:
        reports, offset = [], self._clock_offset
        for express, lost, submitted, heard, fill, filled, drain, drained in self._executor.collect():
            batch, kept = self._posted[express].popleft()
            submitted, heard = submitted + offset, heard + offset
            if lost:
                self._lose(RuntimeError("it dropped a submission, or its staging could not be mapped"))
                submitted = heard = time.perf_counter()
            times = self._stamps.read(kept[0], submitted, heard) if kept and self._stamps else None
            started = ended = min(max(submitted, self._last_end), heard)
            if not batch.is_empty:
                started, ended = times or (started, heard)
                self._last_end = ended
            filling, draining = (fill + offset, filled + offset), (drain + offset, drained + offset)
            reports.append(
                Report(batch, bool(lost), submitted, started, ended, times is not None, filling, draining)
            )
        while self._retired and all(batch.finished for batch in self._retired[0][0]):
            release(self._retired.pop(0)[1])
        return reports

    def changed(self) -> int:
        return self._executor.changed()

    def pause(self) -> tuple[int, int]:
        return self._executor.pause()

    def resume(self, skipped: list[int]) -> None:
        self._executor.resume(skipped)

    def stop(self) -> None:
        """Nothing touches host arrays or staging afterwards."""
        if hasattr(self, "_executor"):  # Ctrl-C can keep it from starting
            self._executor.stop()
        for thread in self._threads:
            thread.join()

    def close(self) -> None:
        with self._exclusive:
            for _, records in [*self._retired, ((), self._bindings.retire(everything=True))]:
                release(records)
            for block in list(self._handles):
                self.destroy(block)
            for readbacks in self._stamps, self._markers:
                if readbacks is not None:
                    readbacks.close()
            device = self.device
            native.poll(native.handle(device))
            del self._encoder, self._bindings, self._pipelines, self._stamps, self._markers, self.device
            if not self._shared:
                native.release_device(device)

    def _start_thread(self, body: Any, name: str) -> None:
        thread = threading.Thread(target=body, name=f"taskgraph {name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _drive(self) -> None:
        native.report_errors(lambda message: self._lose(wgpu.GPUError(message)))
        self._executor.drive()

    def _create(self, block: Block) -> None:
        with self._exclusive:
            buffer = self.device.create_buffer(
                label=f"taskgraph {block.use}", size=block.size, usage=self._usages[block.use]
            )
        self._buffers[block], self._handles[block] = buffer, native.handle(buffer)
        if block.use != "buffer":
            record = self._staging[block] = StagingRecord(
                self._handles[block], block.size, block.use == "upload"
            )
            self._staging_addresses[block] = record.address

    def _encode(self, batch: Batch, lists: Lists) -> None:
        staging = self._staging_addresses
        lists.staging += map(staging.__getitem__, batch.staging)
        for copies, words in ((batch.fills, lists.fills), (batch.drains, lists.drains)):
            for tag, block, at, region, start, nbytes in copies:
                words += tag, staging[block], at, region.address, region.form.table_address, start, nbytes
        for tag, region in batch.checks:
            lists.checks += tag, region.address, region.form.table_address, len(lists.samples)
            lists.samples += region.sample or b""
        if not batch.operations:
            return
        if batch.traced and self._stamps is None and "timestamp-query" in self.adapter.features:
            with self._exclusive:
                self._stamps = Stamps(self.device, self._encoder, not _is_metal(self.adapter))
        stamps = self._stamps if batch.traced else None
        self._encoder.begin(lists)
        if stamps:
            stamps.begin(lists)
        self._encoder.add(batch.operations)
        if stamps:
            stamps.end(lists)
        if self._markers:
            self._markers.add(lists, self._encoder, batch.express)
        self._encoder.end()
        if not batch.traced:
            batch.operations = []  # they would only give the garbage collector work

    def _lose(self, error: Exception) -> None:
        self.lost = self.lost or error
        self._executor.lose()
