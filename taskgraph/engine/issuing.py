"""Issues a ready segment's nodes, in order, for as long as nothing stands in their way."""

import itertools
from collections.abc import Sequence

from taskgraph.engine.devices import Device
from taskgraph.engine.drafts import Draft
from taskgraph.engine.failures import Failure
from taskgraph.engine.flow import Flow
from taskgraph.engine.hazards import Hazards
from taskgraph.engine.memory.admission import Admission, Delay
from taskgraph.engine.memory.contents import Contents, fault_in, mark
from taskgraph.engine.memory.residency import Obstacle
from taskgraph.engine.operations import Operations
from taskgraph.engine.placing import Placing
from taskgraph.engine.segments import Segment
from taskgraph.graph.buffers import Storage
from taskgraph.graph.nodes import Compute, Free, Loan, Node, Send
from taskgraph.plan.costs import Costs

_MOST_EXPRESS_NODES = 64


class Issuer:
    def __init__(
        self,
        devices: Sequence[Device],
        flow: Flow,
        hazards: Hazards,
        admission: Admission,
        contents: Contents,
        operations: Operations,
        placing: Placing | None,
        costs: Costs,
    ) -> None:
        self._devices, self._flow, self._hazards, self._admission = devices, flow, hazards, admission
        self._contents, self._operations, self._placing, self._costs = contents, operations, placing, costs
        self._parts = itertools.count()

    def is_full(self) -> bool:
        if self._placing is None:
            return self._devices[0].is_full
        working = [device for device in self._devices if device.lost is None] or self._devices
        return all(device.is_full for device in working) or any(device.is_overloaded for device in working)

    def has_work(self) -> bool:
        return any(device.is_busy for device in self._devices)

    def may_go_express(self, segment: Segment) -> bool:
        """Short work need not wait behind a long ordinary line, if it has nothing to do with that."""
        device, ordinary = self._devices[0], segment.scope.ordinary
        seconds = device.tuning.batch_seconds
        if device.ordinary.seconds < 2 * seconds or device.express.seconds > seconds or self._placing:
            return False
        if (
            segment.in_order
            or segment.stop - segment.next > _MOST_EXPRESS_NODES
            or (ordinary and not ordinary.finished)
        ):
            return False
        nodes = segment.nodes(segment.next)
        for access in (access for node in nodes for access in node.accesses):
            block = device.resident.get(access.storage)
            if access.storage in self._contents.backups or (
                block and (block.used if access.writes else block.written) > device.ledger.finished
            ):
                return False
        return sum(self._costs.of(node, 0) for node in nodes) <= seconds / 4

    def issue(self, segment: Segment, express: bool = False) -> Delay | None:
        """It stops at the end of a batch if the device has enough work, or other scopes wait their turn."""
        device, contents, by_kind = self._devices[0], self._contents, self._operations.by_kind
        if device.line.express != express:
            device.switch(device.express if express else device.ordinary)
        releases, tracing = segment.declared.releases, segment.declared.tracing
        careful = bool(
            self._placing or segment.failures or contents.faults or device.lost or segment.alone or tracing
        )
        start, batch, delay = segment.next, device.line.batch, None
        id = start - 1
        for id, node in enumerate(segment.nodes(start), start):
            if careful:
                segment.next = id
                device = device if self._placing is None else self._placing.device_for(segment, id, node)
                obstacle = self._issue_carefully(segment, id, node, device)
            else:
                obstacle = by_kind[type(node)](segment, id, node, device)
            if obstacle is not None:
                if isinstance(obstacle, Delay):
                    delay, id = obstacle, id - 1
                    break
                self._pass_over(segment, id, node, obstacle)
                careful = True
            if id in releases:
                self.abandon(releases[id], segment)
            if device.line.batch is not batch or tracing == "per kernel":
                self._add_part(batch, segment, start, id)
                start, batch = id, device.line.batch
                if tracing == "per kernel" and type(node) is Compute:
                    self._add_part(batch, segment, id, id + 1)
                    device.line.close()
                    start, batch = id + 1, device.line.batch
                if id + 1 < segment.stop and (self.is_full() or len(self._admission.queues[Delay.TURN]) > 1):
                    delay = Delay.TURN
                    break
        self._add_part(batch, segment, start, id + 1)
        segment.next = id + 1
        if delay is None:
            self._issued(segment)
        return delay

    def abandon(self, storages: Sequence[Storage], passed: Segment | None = None) -> None:
        """Drop them now, or after the last segment that waits to use them."""
        for storage in storages:
            users = self._hazards.users.get(storage)
            if users is None or len(users.segments) == (passed in users.segments):
                self._contents.drop(storage)
            else:
                self._contents.abandoned.add(storage)

    def _issue_carefully(self, segment: Segment, id: int, node: Node, device: Device) -> Obstacle:
        """With the checks that are needless while nothing has failed, and nothing is traced."""
        contents, traced = self._contents, bool(segment.declared.tracing)
        for each in self._devices:
            each.line.traced = traced
            each.line.batch.traced |= traced
        if segment.declared.tracing == "per kernel":
            device.line.spans.clear()  # so that a kernel starts a batch
        obstacle: Obstacle = None if type(node) is Free else self._failure(segment, id, node, device)
        obstacle = obstacle or self._operations.by_kind[type(node)](segment, id, node, device)
        for each in self._devices:
            each.line.traced = False
        if isinstance(obstacle, Delay):
            return obstacle
        if obstacle is None and contents.faults:
            mark(contents.faults, node.accesses, None)
        if type(node) is Loan and not node.begins:
            contents.lent.discard(node.accesses[0].storage)
        if segment.staging is not None and (obstacle is not None or type(node) is Send):
            device.ledger.borrowed -= segment.staging.size
            device.line.batch.spent.append(segment.staging)
            segment.staging = None
        if type(node) is Send or obstacle is not None:
            segment.region = None
        segment.device, segment.relayed = None, 0
        return obstacle

    def _failure(self, segment: Segment, id: int, node: Node, device: Device) -> Failure | None:
        if id in segment.failures:
            return segment.failures[id]
        for earlier in segment.declared.after.get(id, ()):
            if isinstance(earlier, int) and earlier in segment.failures:
                return segment.scope.inherit(segment.failures[earlier], id)
        if fault := fault_in(self._contents.faults, node.accesses):
            return segment.scope.inherit(fault, id)
        return None if device.lost is None else device.failure(segment, id)

    def _pass_over(self, segment: Segment, id: int, node: Node, failure: Failure) -> None:
        self._flow.fail(segment, id, failure)
        if all(access.storage.last_node >= id for access in node.accesses):
            mark(self._contents.faults, node.accesses, failure.as_fault(node, segment.scope.owner))

    def _add_part(self, batch: Draft, segment: Segment, start: int, stop: int) -> None:
        if start < stop:
            batch.parts.append(part := (next(self._parts), segment, start, stop, batch))
            segment.parts += (part,)
            if not batch.express:
                segment.scope.ordinary = batch

    def _issued(self, segment: Segment) -> None:
        segment.move("issue")
        if segment.accesses is not None:
            self._admission.remove(segment)
            for storage in self._hazards.remove(segment):
                if storage in self._contents.abandoned:
                    self._contents.abandoned.remove(storage)
                    self._contents.drop(storage)
        self._flow.issued(segment)
