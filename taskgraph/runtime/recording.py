"""Builds a trace by listening to what the engine is told and what it asks for."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from taskgraph.engine import messages as m
from taskgraph.engine.core import Engine
from taskgraph.engine.tasks import Task
from taskgraph.graph.buffers import Storage
from taskgraph.graph.history import History
from taskgraph.graph.nodes import Compute, Download, Free, Gather, Host, Node, Upload
from taskgraph.graph.origin import place
from taskgraph.plan.compiler import LiveBuffer
from taskgraph.trace.records import MemorySample, Span, Timing
from taskgraph.trace.trace import Trace


@dataclasses.dataclass(slots=True)
class _Entry:
    """What is known so far of a task."""

    ids: range
    """One for each node that it stands for."""
    queued: float
    submitted: float = math.inf
    started: float = math.inf
    ended: float = -math.inf
    timing: Timing = "host"
    after: Sequence[int] = ()
    starved: float | None = None


class Recording:
    """Listening only appends. Edges and spans are worked out in `finish`, after the traced work."""

    def __init__(self, trace: Trace, clock: Callable[[], float], simulated: bool = False) -> None:
        self.trace = trace
        self.per_kernel = trace.per_kernel
        self._clock, self._zero, self._simulated = clock, clock(), simulated
        self._ids = itertools.count()
        self._entries: dict[Node, _Entry] = {}
        self._declared: list[Node] = []
        self._outcomes: list[tuple[Node, int, str | None, bool]] = []
        self._memory: dict[int, tuple[int, int]] = {}
        self._peak: tuple[int, list[tuple[Storage, int]]] = 0, []

    def include(self, task: Task) -> None:
        """On the declaring thread."""
        task.trace = self
        self._entry(task)

    def hear(self, message: m.Message) -> None:
        if isinstance(message, m.Completed) and message.batch.traced:
            self._submission(message)
        elif isinstance(message, m.Copied):
            job = message.job
            if tasks := [piece.task for piece in job.pieces if piece.task.trace is self]:
                up, nbytes = job.block.use == "upload", sum(piece.nbytes for piece in job.pieces)
                name = "array to staging" if up else "staging to array"
                self._aside(
                    name,
                    "host_copy",
                    message,
                    tasks,
                    job.block.device,
                    nbytes=nbytes,
                    direction=job.block.use,
                )
        elif isinstance(message, m.Compiled) and message.job.task.trace is self:
            device, kernel, task = message.job
            self._aside(f"compile {kernel.name}", "compile", message, [task], device)
        elif isinstance(message, m.Returned) and message.task.trace is self and message.ended:
            task = message.task
            if isinstance(task.node, Host):
                entry = self._entry(task)
                entry.submitted = entry.started = message.started - self._zero
                entry.ended = message.ended - self._zero
            else:
                direction = "upload" if isinstance(task.node, Upload) else "download"
                nbytes = task.node.accesses[0].nbytes
                self._aside(
                    "transfer function",
                    "host_copy",
                    message,
                    [task],
                    task.device,
                    nbytes=nbytes,
                    direction=direction,
                )

    def watch(self, instructions: Sequence[m.Instruction], engine: Engine) -> None:
        now = self._clock() - self._zero
        for instruction in instructions:
            if isinstance(instruction, m.Note) and instruction.task.trace is self:
                self._note(instruction, now)
        for index, device in enumerate(engine.devices):
            sample = device.shelf.ledger.held, device.shelf.backed_bytes
            if self._memory.get(index) != sample:
                self._memory[index] = sample
                self.trace.memory.append(MemorySample(now, index, *sample))
        # Listing them takes time, so a peak counts as new only if it is clearly higher.
        if (total := sum(device.shelf.backed_bytes for device in engine.devices)) > self._peak[0] * 1.01:
            self._peak = (
                total,
                [(r.held.storage, r.shelf.device) for d in engine.devices for r in d.shelf.backed],
            )

    def finish(self) -> None:
        histories: defaultdict[Storage, History[int]] = defaultdict(History)
        edges: dict[int, set[int]] = {}
        for node in self._declared:
            entry = self._entries[node]
            for number, member in zip(entry.ids, _members(node), strict=True):
                found = edges[number] = set(entry.after if number == entry.ids[0] else ())
                for access in member.accesses if member is not node else ():
                    found.update(histories[access.storage].add(number, access))
                for access in node.accesses if number in (entry.ids[0], entry.ids[-1]) else ():
                    earlier = histories[access.storage].add(number, access)
                    found.update(earlier if number == entry.ids[0] else ())
                found.discard(number)
        for node, device, error, own in self._outcomes:
            entry = self._entries[node]
            for number, member in zip(entry.ids, _members(node), strict=True):
                after = tuple(sorted(edges.get(number, ())))
                self.trace.spans.append(self._node_span(member, entry, number, after, device, error, own))
        self.trace.spans.sort(key=lambda span: (span.started, span.id))
        alive = sorted(self._peak[1], key=lambda pair: -pair[0].nbytes)
        self.trace.peak_buffers = tuple(LiveBuffer.of(storage, (device,)) for storage, device in alive)

    def _entry(self, task: Task) -> _Entry:
        if (entry := self._entries.get(task.node)) is None:
            first = next(self._ids) << 9  # a fused step has at most 256 members
            entry = _Entry(range(first, first + len(_members(task.node))), self._clock() - self._zero)
            self._entries[task.node] = entry
        return entry

    def _note(self, note: m.Note, now: float) -> None:
        what, task, detail = note
        if isinstance(task.node, Gather):
            return
        entry = self._entry(task)
        if what == "declared":
            self._declared.append(task.node)
            known = [
                each.node
                for each in detail
                if each.node in self._entries and not isinstance(each.node, Gather)
            ]
            entry.after = [self._entries[node].ids[-1] for node in known]
        elif what == "starved":
            entry.starved = now if entry.starved is None else entry.starved
        elif what == "fed" and entry.starved is not None and now > entry.starved:
            self._span(
                "wait for memory", "memory_wait", entry.starved, now, task.device, serves=(entry.ids[0],)
            )
        elif what == "released":
            self._span(f"release {detail.label}", "release", now, now, task.device, nbytes=detail.nbytes)
        elif what == "settled":
            if entry.started == math.inf:
                entry.submitted = entry.started = entry.ended = now
            error = None if task.failure is None else str(task.failure.error(task.node))
            self._outcomes.append((task.node, task.device, error, task.order > 0))

    def _submission(self, message: m.Completed) -> None:
        batch = message.batch
        submitted, started, ended = (time - self._zero for time in message[1:4])
        entries = [self._entry(task) for task in dict.fromkeys(batch.traced) if task.trace is self]
        alone = (
            len(batch.operations) == 1 and len(batch.traced) == 1 and len(_members(batch.traced[0].node)) == 1
        )
        for entry in entries:
            exact = alone and entry.started == math.inf
            entry.timing = "watched" if not message.stamped else "device" if exact else "submission"
            entry.submitted, entry.started = min(entry.submitted, submitted), min(entry.started, started)
            entry.ended = max(entry.ended, ended)
        moves = [operation for operation in batch.operations if isinstance(operation, m.Move)]
        timing: Timing = "estimated" if self._simulated else "device" if message.stamped else "watched"
        span = Span(
            next(self._ids) << 9,
            f"submission {batch.number}",
            "submission",
            *(submitted, submitted, started, ended),
            timing,
            batch.device,
            serves=tuple(number for entry in entries for number in entry.ids),
            uploaded=sum(move.nbytes for move in moves if move.source.use == "upload"),
            downloaded=sum(move.nbytes for move in moves if move.target.use == "download"),
            overlapped=sum(move.nbytes for move in moves if move.beside),
        )
        self.trace.spans.append(span)

    def _aside(
        self, name: str, kind: str, times: Any, tasks: list[Task], device: int, **details: Any
    ) -> None:
        if times.ended:
            serves = tuple(self._entry(task).ids[0] for task in tasks)
            self._span(
                name,
                kind,
                times.started - self._zero,
                times.ended - self._zero,
                device,
                serves=serves,
                **details,
            )

    def _span(self, name: str, kind: str, started: float, ended: float, device: int, **details: Any) -> None:
        timing: Timing = "estimated" if self._simulated else "host"
        span = Span(
            next(self._ids) << 9, name, kind, started, started, started, ended, timing, device, **details
        )
        self.trace.spans.append(span)

    def _node_span(
        self,
        node: Node,
        entry: _Entry,
        number: int,
        after: tuple[int, ...],
        device: int,
        error: str | None,
        own: bool,
    ) -> Span:
        details: dict[str, Any] = {}
        if isinstance(node, Compute):
            (kernel, _), _, count = node.summary[0]
            details = {
                "kernel": kernel.name,
                "workgroups": count,
                "private_bytes": kernel.private_bytes * math.prod(kernel.workgroup_size) * count,
                "workgroup_bytes": kernel.workgroup_bytes * count,
            }
        elif node.accesses:
            details = {
                "nbytes": node.accesses[0].storage.nbytes
                if isinstance(node, Free)
                else node.accesses[0].nbytes
            }
        kind = (
            node.kind
            if own
            else "spill"
            if isinstance(node, Download)
            else "restore"
            if isinstance(node, Upload)
            else "move"
        )
        return Span(
            number,
            node.name,
            kind,
            *(min(entry.queued, entry.submitted), entry.submitted, entry.started, entry.ended),
            "estimated" if self._simulated else entry.timing,
            None if isinstance(node, Host) else device,
            after=after,
            declared_at=place(node.origin),
            error=error,
            **details,
        )


def _members(node: Node) -> Sequence[Node]:
    return node.members if isinstance(node, Compute) and node.members else (node,)
