"""Does what the engine asks for, and keeps the tables that turn its ids back into objects."""

import dataclasses
import weakref
from collections.abc import Sequence
from itertools import repeat
from typing import Any

from taskgraph.backends.protocol import Backend
from taskgraph.driver.checks import Checks
from taskgraph.driver.host_memory import HostMemory
from taskgraph.driver.recording import Recording
from taskgraph.driver.tickets import ScopeState, Ticket
from taskgraph.driver.waiters import Waiters
from taskgraph.engine.batches import Batch, Block
from taskgraph.engine.failures import Failure
from taskgraph.engine.protocol import Note
from taskgraph.errors import Cancelled, UsageError
from taskgraph.graph.buffers import Owner, Storage
from taskgraph.graph.launches import Shader
from taskgraph.graph.nodes import Compute, Grid, Join, Node
from taskgraph.host.arrays import Array
from taskgraph.host.forms import Region


@dataclasses.dataclass(slots=True)
class Calling:
    """A function to call: on staging, on an array, or as a host step."""

    ticket: Ticket
    block: Block | None
    at: int
    array: Array | None


@dataclasses.dataclass(slots=True)
class Compiling:
    device: int
    shader: Shader
    id: int


class Tables:
    def __init__(self, backends: Sequence[Backend], checks: Checks) -> None:
        self._backends, self._checks = backends, checks
        self.tickets: dict[int, Ticket] = {}
        self.adopted: weakref.WeakKeyDictionary[Storage, Any] = weakref.WeakKeyDictionary()
        self.host = HostMemory()
        self.waiters = Waiters()
        self.recording: Recording | None = None
        self.jobs: list[Calling | Compiling | Ticket | Failure] = []
        """For after the engine's turn. A ticket is a step to interrupt, and a failure is to be logged."""
        self.released: list[object] = []
        """The user's objects, to be dropped only then too, since their finalizers can do anything."""
        self._finished: list[Ticket] = []
        self.reminder: float | None = None
        self._held: dict[Block, None] = {}
        self._held_bytes = self.peak_bytes = 0
        """Of all devices together."""

    def allocate(self, block: Block) -> Exception | None:
        if (refusal := self._backends[block.device].allocate(block)) is None:
            self._held[block] = None
            self._held_bytes += block.size
            self.peak_bytes = max(self.peak_bytes, self._held_bytes)
        return refusal

    def adopt(self, block: Block, storage: Storage) -> None:
        self._backends[block.device].adopt(block, self.adopted.pop(storage))

    def destroy(self, block: Block) -> None:
        self._held_bytes -= 0 if self._held.pop(block, True) else block.size
        self._backends[block.device].destroy(block)

    def host_memory(self, nbytes: int) -> Region | None:
        return self.host.take(nbytes)

    def submit(self, batch: Batch) -> None:
        self._backends[batch.device].submit(batch)

    def pause(self, device: int) -> tuple[int, int]:
        return self._backends[device].pause()

    def resume(self, device: int, skipped: list[int]) -> None:
        self._backends[device].resume(skipped)

    def compile(self, device: int, shader: Shader, id: int) -> None:
        self.jobs.append(Compiling(device, shader, id))

    def call(self, id: int, data: Block | Region | None, at: int) -> None:
        array = self.host.give_away(data) if isinstance(data, Region) else None
        self.jobs.append(Calling(self.tickets[id], data if isinstance(data, Block) else None, at, array))

    def interrupt(self, id: int) -> None:
        self.jobs.append(self.tickets[id])

    def grid(self, id: int, device: int) -> Grid | Exception:
        ticket = self.tickets[id]
        x, y, z = ticket._after[0]._result.tolist()
        assert isinstance(ticket._node, Compute)
        try:
            self._checks.limits[device].check_compute(
                dataclasses.replace(ticket._node, grid=(x, y, z), workgroups=x * y * z)
            )
        except UsageError as error:
            return error
        return x, y, z

    def lend(self, id: int, block: Block) -> None:
        self.tickets[id]._result = self._backends[block.device].buffer(block)

    def failed(self, id: int, node: Node, owner: Owner, failure: Failure) -> None:
        assert isinstance(owner, ScopeState)
        owner.has_failed = True
        if failure.kind is not Cancelled and not failure.seen:
            owner.failures.setdefault(failure, node)
        if self.recording is not None:
            self.recording.settled(range(id, id + 1), str(failure.error(node)))
        if (ticket := self.tickets.get(id)) is not None:
            self.released.append(ticket._result)
            ticket._result, ticket._state = None, failure
            ticket._owner.settled += 1
            self.waiters.settled(ticket)

    def finished(self, start: int, stop: int) -> None:
        if self.recording is not None:
            self.recording.settled(range(start, stop), None)
        # A graph's run has tickets for only a few of its nodes.
        if not (tickets := list(filter(None, map(self.tickets.pop, range(start, stop), repeat(None))))):
            return
        self._finished += tickets
        owner, succeeded = tickets[0]._owner, len(tickets)
        if type(tickets[0]._node) is Join:
            tickets[0]._result, succeeded = list(owner.failures.items()), 0
        for ticket in tickets:
            if ticket._state:
                succeeded -= 1
            else:
                ticket._state = True
        owner.settled += succeeded
        for ticket in filter(self.waiters.waiting.__contains__, tickets):
            self.waiters.settled(ticket)

    def remind(self, seconds: float) -> None:
        self.reminder = seconds

    def note(self, what: Note, *details: Any) -> None:
        if self.recording is not None:
            self.recording.note(what, details)

    def release(self) -> None:
        self.host.collect()
        finished, self._finished, self.released = self._finished, [], []
        for ticket in finished:
            ticket._payload, ticket._after = None, ()
