"""What each kind of node adds to a batch. Each method returns what stands in its way, if anything."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from taskgraph.engine.batches import Block, Move, Paint, Use
from taskgraph.engine.devices import Device
from taskgraph.engine.failures import Failure
from taskgraph.engine.memory.admission import Delay
from taskgraph.engine.memory.contents import Backup, Contents
from taskgraph.engine.memory.residency import Obstacle, Residency, host_is_full, park
from taskgraph.engine.placing import Placing
from taskgraph.engine.protocol import Outside
from taskgraph.engine.segments import Segment
from taskgraph.engine.staging import LONG_TRANSFER
from taskgraph.graph.buffers import Access
from taskgraph.graph.nodes import Compute, Copy, Fetch, Fill, Free, Loan, Send
from taskgraph.plan.costs import Costs

_HIDES_A_COPY = 1e-4  # seconds; a shorter kernel is not worth a pass of its own
_MOST_OPERATIONS = 1024


class Operations:
    def __init__(
        self,
        devices: Sequence[Device],
        contents: Contents,
        residency: Residency,
        placing: Placing | None,
        costs: Costs,
        outside: Outside,
    ) -> None:
        self._devices, self._contents, self._residency = devices, contents, residency
        self._placing, self._costs, self._outside = placing, costs, outside
        self.functions_running = 0
        self.by_kind: dict[type, Callable[[Segment, int, Any, Device], Obstacle]] = {
            Compute: self._compute,
            Send: self._send,
            Fetch: self._fetch,
            Copy: self._copy,
            Fill: self._fill,
            Free: self._free,
            Loan: self._loan,
        }

    def _compute(self, segment: Segment, id: int, node: Compute, device: Device) -> Obstacle:
        line = device.line
        key = node.launch.key
        if key not in device.compiled:
            return self._await_compile(segment, id, node, device)
        if node.indirect:
            if isinstance(grid := self._outside.grid(id, device.index), Exception):
                return Failure.of(node, segment.scope.owner, grid)
            node = replace(node, grid=grid, workgroups=math.prod(grid))
        if line.batch.kernels >= line.most_kernels:
            line.close()
        if count := node.workgroups:
            if (spans := line.spans.get(node.accesses)) is None:
                if obstacle := self._bring(segment, id, node.accesses, device):
                    return obstacle
                if segment.declared.tracing == "per kernel":
                    line.close()
                spans = line.bind(node.accesses, device.resident)
            rates = device.rates
            seconds = rates[key] * count if key in rates else self._costs.kernel(key, count, device.index)
            batch = line.batch
            if seconds >= _HIDES_A_COPY:
                batch.long_kernels.append(len(batch.work))
                batch.long_seconds += seconds
            batch.work.append((id, node.launch, spans, node.grid, node.values))
            batch.workgroups[key] += count
            batch.kernel_seconds += seconds
            if batch.kernel_seconds >= line.most_seconds:
                line.most_kernels = 0
        line.batch.kernels += 1
        return None

    def _await_compile(self, segment: Segment, id: int, node: Compute, device: Device) -> Delay:
        if node.launch.key not in device.compiling:
            device.compiles += 1
            self._outside.compile(device.index, node.launch.shader, id)
        device.compiling.setdefault(node.launch.key, []).append(segment)
        segment.move("park")
        return Delay.PARKED

    def _send(self, segment: Segment, id: int, node: Send, device: Device) -> Obstacle:
        access = node.accesses[0]
        storage, start, stop = access.storage, access.start, access.stop
        line, nbytes, region = device.line, stop - start, node.region
        if nbytes and (obstacle := self._bring(segment, id, node.accesses, device)):
            return obstacle
        if nbytes >= LONG_TRANSFER and self._awaits_staging(segment, device, "upload", nbytes):
            return Delay.SHORT
        if region is None:
            if not segment.returned:
                return self._call_to_fill(segment, id, access, device)
            region = segment.region
        if not nbytes:
            return None
        block = device.resident[storage]
        if region is not None:
            line.upload(
                id, region, block, start, nbytes, not (region.sample is None or segment.awaits_writer)
            )
        elif segment.staging is not None:
            line.add_staging(line.batch, segment.staging)
            line.write(block, Move(id, segment.staging, start % 4, block, start, nbytes))
        if stop % 4:
            self._pad(id, access, device)
        line.batch.transferred += nbytes
        if node.lasting and region is not None and access.replaces:
            self._contents.backups[storage] = Backup(region, None, device.index)
            line.spans.clear()
        return None

    def _call_to_fill(self, segment: Segment, id: int, access: Access, device: Device) -> Delay:
        """The function works on staging if some can be spared, and otherwise on an array of its own."""
        line = device.line
        if access.nbytes and segment.staging is None:
            block = segment.staging = device.staging.borrow("upload", access.nbytes + access.start % 4)
            if block is not None and (block.batch is None or not device.ledger.is_unused(block)):
                line.add_staging(line.batch, block)  # it is mapped by the end of that batch
                return park(segment, line.batch, device)
        self._contents.pinned.add(access.storage)
        self.call(segment, segment.staging, access.start % 4)
        return Delay.PARKED

    def call(self, segment: Segment, data: Any, at: int) -> None:
        self.functions_running += 1
        segment.move("call")
        self._outside.call(segment.first, data, at)

    def _fetch(self, segment: Segment, id: int, node: Fetch, device: Device) -> Obstacle:
        access = node.accesses[0]
        storage, start = access.storage, access.start
        line, nbytes, region = device.line, access.stop - start, node.region
        if not nbytes:
            return None
        if obstacle := self._bring(segment, id, node.accesses, device):
            return obstacle
        if nbytes >= LONG_TRANSFER and self._awaits_staging(segment, device, "download", nbytes):
            return Delay.SHORT
        if region is not None:
            line.download(id, region, device.resident[storage], start, nbytes)
            line.batch.transferred += nbytes * node.counted
        elif block := device.staging.borrow("download", nbytes + start % 4):
            segment.staging = block
            line.add_staging(line.batch, block)
            line.read_out(id, device.resident[storage], start, nbytes, block, start % 4)
        elif region := self._outside.host_memory(nbytes):
            segment.region = region
            line.download(id, region, device.resident[storage], start, nbytes)
        else:
            return host_is_full(segment, id, nbytes)
        return None

    def _copy(self, segment: Segment, id: int, node: Copy, device: Device) -> Obstacle:
        source, target = node.accesses
        if not source.nbytes:
            return None
        origin = device if self._placing is None else self._placing.source_device(node, device)
        if origin is not device or segment.region is not None or segment.relayed:
            return self._relay(segment, id, node, origin, device)
        if obstacle := self._bring(segment, id, node.accesses, device):
            return obstacle
        read, written = device.resident[source.storage], device.resident[target.storage]
        self._command(Move(id, read, source.start, written, target.start, source.nbytes), target, device)
        return None

    def _relay(self, segment: Segment, id: int, node: Copy, origin: Device, device: Device) -> Obstacle:
        """Copy between devices through the host, a piece at a time."""
        source, target = node.accesses
        if segment.region is not None:
            if segment.relay_batch is not None and segment.relay_batch.lost:
                return self._devices[segment.relay_device].failure(segment, id)
            if obstacle := self._bring(segment, id, [replace(target, reads=segment.relayed > 0)], device):
                return obstacle
            nbytes, block = segment.region.form.nbytes, device.resident[target.storage]
            device.line.upload(id, segment.region, block, target.start + segment.relayed, nbytes)
            segment.region, segment.relayed = None, segment.relayed + nbytes
            if segment.relayed == source.nbytes:
                self._pad(id, target, device)
                device.line.batch.transferred += source.nbytes
                return None
        if origin.lost is not None:
            return origin.failure(segment, id)
        if obstacle := self._bring(segment, id, [source], origin):
            return obstacle
        nbytes = min(source.nbytes - segment.relayed, 2 * origin.tuning.piece)
        if (region := self._outside.host_memory(nbytes)) is None:
            return host_is_full(segment, id, nbytes)
        origin.line.download(
            id, region, origin.resident[source.storage], source.start + segment.relayed, nbytes
        )
        segment.region, segment.relay_batch, segment.relay_device = region, origin.line.batch, origin.index
        return park(segment, origin.line.batch, origin)

    def _fill(self, segment: Segment, id: int, node: Fill, device: Device) -> Obstacle:
        access = node.accesses[0]
        if not access.nbytes:
            return None
        if obstacle := self._bring(segment, id, node.accesses, device):
            return obstacle
        block = device.resident[access.storage]
        self._command(Paint(id, block, access.start, access.nbytes, node.pattern), access, device)
        return None

    def _free(self, segment: Segment, id: int, node: Free, device: Device) -> Obstacle:
        self._contents.drop(node.accesses[0].storage)
        return None

    def _loan(self, segment: Segment, id: int, node: Loan, device: Device) -> Obstacle:
        storage = node.accesses[0].storage
        if not node.begins:
            return None
        if obstacle := self._bring(segment, id, node.accesses, device):
            return obstacle
        self._contents.lent.add(storage)
        device.line.use(block := device.resident[storage], True)
        self._outside.lend(id, block)
        return None

    def _bring(self, segment: Segment, id: int, accesses: Sequence[Access], device: Device) -> Obstacle:
        for access in accesses:
            if access.storage not in device.resident and not self._residency.reuse(
                segment, id, access, device
            ):
                obstacle = self._residency.bring(segment, id, accesses, device)
                if segment.declared.tracing and obstacle is not Delay.TURN:
                    self._outside.note("short" if isinstance(obstacle, Delay) else "fed", id, device.index)
                if obstacle is not None:
                    return obstacle
                break
        if self._contents.backups or self._placing is not None:
            for access in accesses:
                if access.writes:
                    self._contents.written(access.storage, device)
        return None

    def _awaits_staging(self, segment: Segment, device: Device, use: Use, nbytes: int) -> bool:
        return not segment.returned and device.staging.is_worth_waiting(use, nbytes) and device.is_busy

    def _command(self, operation: Move | Paint, access: Access, device: Device) -> None:
        line, profile = device.line, device.tuning.profile
        if len(line.batch.work) >= _MOST_OPERATIONS or line.batch.copy_seconds >= device.tuning.batch_seconds:
            line.close()
        if isinstance(operation, Move):
            line.use(operation.source, False)
        line.use(operation.target, True)
        line.batch.work.append(operation)
        line.batch.copy_seconds += profile.dispatch_time + operation.nbytes / profile.device_copy_rate
        self._pad(operation.tag, access, device)

    def _pad(self, id: int, access: Access, device: Device) -> None:
        """Overwriting a buffer's end also zeroes the rest of its last word, which kernels can see."""
        storage, stop = access.storage, access.stop
        if stop % 4 and stop == storage.nbytes and not storage.adopted:
            block: Block = device.resident[storage]
            device.line.write(block, Paint(id, block, stop, -stop % 4, b"\0"))
