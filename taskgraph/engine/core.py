"""The engine: `tell` it what happened, then let it `advance`. It asks `Outside` for all that it needs."""

from collections.abc import Callable, Sequence
from typing import Any

from taskgraph.engine import protocol as p
from taskgraph.engine.batches import Block
from taskgraph.engine.devices import Device
from taskgraph.engine.failures import Failure
from taskgraph.engine.flow import Flow
from taskgraph.engine.forming import Forming
from taskgraph.engine.hazards import Hazards
from taskgraph.engine.issuing import Issuer
from taskgraph.engine.memory.admission import Admission, Delay
from taskgraph.engine.memory.contents import Contents
from taskgraph.engine.memory.residency import Residency
from taskgraph.engine.operations import Operations
from taskgraph.engine.placing import Placing
from taskgraph.engine.recall import Verdict, recall
from taskgraph.engine.segments import Scope, Segment
from taskgraph.engine.states import CALLING
from taskgraph.engine.tuning import Tuning
from taskgraph.engine.turns import Turns
from taskgraph.errors import Cancelled, UsageError
from taskgraph.graph.buffers import Owner
from taskgraph.graph.nodes import Fetch, Free, Join, Run, Send, Signal, Step
from taskgraph.plan.costs import Costs

_PATIENCE = 0.25  # seconds for other scopes to give back memory, before a node that cannot spill fails
_SHORT_BATCH = 2e-4
_CHANGED = (
    "the source array was changed before its copy had finished. It is borrowed until "
    "the event completes: wait for that, use a new array, or pass copy=True"
)


class Engine:
    def __init__(self, root: Owner, tunings: Sequence[Tuning], spill: bool, outside: p.Outside) -> None:
        self._outside = outside
        self.costs = costs = Costs([tuning.profile for tuning in tunings])
        self.devices = devices = [
            Device(index, tuning, outside, costs.rates[index]) for index, tuning in enumerate(tunings)
        ]
        self.flow = flow = Flow(root, outside)
        self.hazards = hazards = Hazards(flow)
        self.contents = contents = Contents(devices, outside)
        self.admission = admission = Admission(
            [each.ledger for each in devices], flow.root, tunings[0].look_ahead
        )
        self.residency = residency = Residency(devices, contents, hazards, admission, spill)
        self._placing = placing = Placing(devices, contents, hazards, costs) if len(devices) > 1 else None
        self._operations = operations = Operations(devices, contents, residency, placing, costs, outside)
        self._issuer = issuer = Issuer(
            devices, flow, hazards, admission, contents, operations, placing, costs
        )
        self._turns = turns = Turns(admission, residency, issuer)
        self._forming = Forming(devices, flow, hazards, admission, contents, issuer, turns, outside)
        self._steps_running = 0
        self._kept: dict[int, Block] = {}
        """Staging that transfer functions have kept a view of."""
        self._closing = self.closed = False
        self._handlers: dict[type, Callable[[Any], object]] = {
            p.Declare: self._declare,
            p.Abandon: self._abandon,
            p.Completed: self._completed,
            p.Changed: self._changed,
            p.Lost: self._lost,
            p.Compiled: self._compiled,
            p.Returned: self._returned,
            p.ViewDropped: self._view_dropped,
            p.Seen: lambda message: flow.seen(message.failure, message.id),
            p.Withdrawn: self._withdrawn,
            p.Refused: lambda message: placing and placing.unable.update({message.key: message.devices}),
            p.Setting: self._set,
            p.Quiet: self._quiet,
        }

    @property
    def held_bytes(self) -> int:
        return sum(device.ledger.held for device in self.devices)

    def has_failed(self, id: int) -> bool:
        return id in self.flow.unfinished[id].failures

    def tell(self, message: p.Message) -> None:
        if not self.closed or type(message) is p.ViewDropped:
            self._handlers[type(message)](message)

    def advance(self) -> None:
        flow, turns = self.flow, self._turns
        while not self.closed:
            if flow.doomed:
                flow.spread()
            elif flow.unblocked:
                self._start(flow.unblocked.popleft())
            elif not (turns.take_one() or ((turns or self._closing) and self._break_stall())):
                break
        self.residency.may_wait |= not turns
        for device in self.devices:
            # While the device has plenty to do, the open batch stays open, and may yet become a wave.
            line, seconds = device.line, device.tuning.window_seconds
            if (
                len(line.posted) < 4
                or line.seconds < seconds / 2
                or device.awaited
                or self.admission.queues[Delay.SHORT]
            ):
                line.flush()
                device.awaited = False
            if device.disowned:
                self._let_go(device)

    def _declare(self, declared: p.Declare) -> None:
        node = declared.nodes[0]
        if type(node) is not Join:
            self._forming.declare(declared)
            return
        scope = self.flow.scope(declared.owner)
        running = self._cancel(scope, "its scope was cancelled or left with an error") if node.cancels else []
        self._forming.declare(declared, running)

    def _withdrawn(self, message: p.Withdrawn) -> None:
        if (segment := self.flow.unfinished.get(message.id)) is None:
            return
        if type(segment.node(message.id)) is Signal:
            self._start(segment)
        else:
            self.flow.withdraw(segment)

    def _abandon(self, message: p.Abandon) -> None:
        self._issuer.abandon(message.storages)
        self.residency.may_wait = True

    def _start(self, segment: Segment) -> None:
        """Nothing that it follows stands in its way any more."""
        flow, id = self.flow, segment.first
        if segment.stop == id:  # it only joins others
            flow.issued(segment)
            return
        segment.move("unblock")
        kind = type(segment.node(id))
        if kind is Step and not segment.failures:
            segment.move("call")
            self._count_step(segment, 1)
            self._outside.call(id, None, 0)
        elif kind in (Step, Join, Run, Signal):
            if segment.causes:
                flow.fail(segment, id, segment.scope.inherit(segment.causes[min(segment.causes)], id))
            flow.finish(segment, id, id + 1)
        else:
            self._turns.offer(segment)

    def _count_step(self, segment: Segment, change: int) -> None:
        """A step that is cancelled cannot be stopped, but nothing waits for it to free memory."""
        segment.scope.steps_running += change
        self._steps_running += change

    def _completed(self, message: p.Completed) -> None:
        device, flow = self.devices[message.device], self.flow
        batch = (device.express if message.express else device.ordinary).finish()
        batch.lost = message.lost
        device.submissions += not batch.is_empty
        device.kernels_executed += batch.kernels
        device.bytes_transferred += batch.transferred
        device.busy_seconds += message.seconds
        # A short batch's time is mostly latency, which would make its kernels seem slow.
        is_telling = max(message.seconds, batch.kernel_seconds) > _SHORT_BATCH
        if is_telling and batch.workgroups and not batch.lost:
            hidden = sum(move.nbytes for move in batch.movable if move.target.use == "download")
            copying = (
                batch.copy_seconds
                - bool(batch.long_kernels) * hidden / device.tuning.profile.download_rate / 2
            )
            self.costs.learn(
                device.index, batch.workgroups, max(message.seconds - copying, message.seconds / 8)
            )
        parts, parked = batch.parts, batch.parked
        batch.finish()
        for _, segment, start, stop, _ in parts:
            if segment.alone and type(node := segment.node(start)) is Fetch and node.region is None:
                self._downloaded(segment, node, device)
            else:
                flow.finish(segment, start, stop)
        for segment in parked:
            self._wake(segment)
        if (excess := device.ledger.idle_bytes - device.tuning.pool) > 0:
            device.ledger.trim(excess)

    def _downloaded(self, segment: Segment, node: Fetch, device: Device) -> None:
        segment.device = device.index
        data, segment.region = segment.staging or segment.region, None
        if segment.failures:
            self._end_function(segment, kept=False)
        else:
            self._operations.call(segment, data, node.accesses[0].start % 4)

    def _returned(self, message: p.Returned) -> None:
        flow, id = self.flow, message.id
        segment = flow.unfinished[id]
        node = segment.node(id)
        if isinstance(node, Step) and not segment.failures:
            self._count_step(segment, -1)
        if isinstance(node, Step | Signal):
            if isinstance(node, Signal):
                segment.move("unblock")
            if message.failure is not None and not segment.failures:
                segment.failures = {id: message.failure}
                flow.settle_failed(segment, id)
        else:
            self._operations.functions_running -= 1
            if message.failure is not None:
                flow.fail(segment, id, message.failure)
            if segment.failures:
                flow.settle_failed(segment, id)
        if isinstance(node, Send):
            self.contents.pinned.discard(node.accesses[0].storage)
            segment.region, segment.returned = message.region, True
            if message.kept and segment.staging is not None:
                self._kept[id], segment.staging = segment.staging, None
            self._wake(segment)
            return
        if message.region is not None and not segment.failures:
            self._forming.order_on_result(id, message.region)
        if isinstance(node, Fetch) and not segment.failures:
            self.devices[segment.device or 0].bytes_transferred += node.accesses[0].nbytes
        self._end_function(segment, message.kept)

    def _end_function(self, segment: Segment, kept: bool) -> None:
        block, segment.staging = segment.staging, None
        if block is not None and kept:
            self._kept[segment.first] = block
        elif block is not None:
            self.devices[block.device].staging.give_back(block)
        self.flow.finish(segment, segment.first, segment.stop)

    def _view_dropped(self, message: p.ViewDropped) -> None:
        block = self._kept.pop(message.id)
        device = self.devices[block.device]
        (device.ledger.destroy if self.closed else device.staging.give_back)(block)

    def _wake(self, segment: Segment) -> None:
        segment.move("wake")
        self._turns.offer(segment)

    def _compiled(self, message: p.Compiled) -> None:
        device, failure = self.devices[message.device], None
        if message.error is None:
            device.compiled.add(message.key)
        for segment in device.compiling.pop(message.key):
            if message.error is not None:
                failure = failure or Failure.of(
                    segment.node(segment.next), segment.scope.owner, message.error
                )
                self.flow.fail(segment, segment.next, segment.scope.inherit(failure, segment.next))
            self._wake(segment)

    def _recall(self, verdict: Verdict, among: list[Segment] | None = None) -> None:
        recall(self.devices, self.flow, self.contents, self._outside, verdict, among)

    def _changed(self, message: p.Changed) -> None:
        def verdict(segment: Segment, id: int, device: int, submitted: bool) -> Failure | None:
            return (
                Failure.of(segment.node(id), segment.scope.owner, UsageError(_CHANGED))
                if id == message.id
                else None
            )

        self._recall(verdict)

    def _lost(self, message: p.Lost) -> None:
        lost = self.devices[message.device]
        if lost.lost is None:
            lost.lost = message.error
            self._recall(
                lambda segment, id, device, _: lost.failure(segment, id) if device == lost.index else None
            )

    def _cancel(self, scope: Scope, why: str) -> list[int]:
        """Drop what is not submitted, and downloads even then. Returns the transfer functions under way."""
        flow, segments, running = self.flow, list(scope.segments), []

        def dropped(segment: Segment, id: int) -> Failure:
            return Failure(Cancelled, f"was dropped: {why}", segment.node(id), segment.scope.owner)

        def verdict(segment: Segment, id: int, device: int, submitted: bool) -> Failure | None:
            ours = segment in scope.segments
            return (
                dropped(segment, id) if ours and (not submitted or type(segment.node(id)) is Fetch) else None
            )

        if any(segment.next > segment.first for segment in segments):
            self._recall(verdict, segments)
        for segment in segments:
            if segment.state is CALLING and type(segment.node(segment.first)) is not Step:
                running.append(segment.first)
            elif segment.state is CALLING:
                self._count_step(segment, -1)
            for id in range(segment.first if segment.state is CALLING else segment.next, segment.stop):
                if type(segment.node(id)) is not Free:
                    flow.fail(segment, id, dropped(segment, id))
                elif segment.alone:
                    flow.open_gates(segment)
            self._turns.wake(segment.scope)
        return running

    def _set(self, message: p.Setting) -> None:
        if message.name == "tracing":
            self.contents.tracing = message.value
        elif message.name == "closing":
            self._closing = self.residency.borrower_waits = True
        else:
            self.residency.borrower_waits = message.value or self._closing

    def _quiet(self, message: p.Quiet) -> None:
        self.residency.may_wait = False
        for device in self.devices if message.long else ():
            device.ledger.trim(device.ledger.idle_bytes)
            device.ledger.ceiling = device.ledger.limit

    def _let_go(self, device: Device) -> None:
        """Of the caller's own buffers, once no batch uses them."""
        blocks, device.disowned = device.disowned, []
        for block in blocks:
            (self._outside.destroy if device.ledger.is_unused(block) else device.disowned.append)(block)

    def _break_stall(self) -> bool:
        """If nothing will happen by itself, make something happen. Returns whether it did."""
        if self._operations.functions_running or any(
            device.is_busy or device.compiling for device in self.devices
        ):
            return False
        if self._turns and (self.residency.spill or not self._steps_running):
            if self._turns.force():
                return True
            if self.residency.may_wait:
                self._outside.remind(_PATIENCE)
                return False
        if not self._closing or self._steps_running:
            return False
        pending = self.flow.root.pending
        self._cancel(self.flow.root, "the scheduler was closed while it waited for an event")
        if self.flow.root.pending < pending or self.flow.unblocked:
            return True
        for device in self.devices:
            device.ledger.close(set(self._kept.values()))
        self.closed = True
        return False
