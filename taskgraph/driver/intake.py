"""Reads the mail: numbers the nodes, and tells the engine of them in plain data, a scope's run of them at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from taskgraph.driver.mail import Do, Ended, Joining, Running, Snapshot, Waiter
from taskgraph.driver.tables import Tables
from taskgraph.driver.tickets import Function, ScopeState, Ticket
from taskgraph.engine import protocol as p
from taskgraph.engine.core import Engine
from taskgraph.engine.failures import Failure
from taskgraph.graph.buffers import NEVER, Storage
from taskgraph.graph.nodes import Fetch, Free, Host, ResultOf, Send, Signal, Step
from taskgraph.host.forms import Region

_MOST_NODES = 512  # at a time, so that the device starts on a long program while the rest is read


class Intake:
    def __init__(self, engine: Engine, tables: Tables) -> None:
        self._engine, self._tables = engine, tables
        self.next_id = 1
        self.tracing: p.Tracing = ""
        self._open: p.Declare | None = None
        self._abandoned: list[Storage] = []
        self._handlers: dict[type, Callable[[Any], None]] = {
            Storage: self._abandon,
            ScopeState: self._left,
            Waiter: tables.waiters.add,
            Running: self._run,
            Joining: self._join,
            Snapshot: self._snapshot,
            Ended: self._ended,
            Failure: self._seen,
            Do: self._do,
            list: self.read,
        }

    def read(self, mail: list[Any]) -> None:
        tickets, handlers = self._tables.tickets, self._handlers
        for item in mail:
            if type(item) in handlers:
                handlers[type(item)](item)
                continue
            declared = self._open
            if declared is None or declared.owner is not item._owner or len(declared.nodes) >= _MOST_NODES:
                declared = self._begin(item._owner)
            id = item._id = self.next_id
            self.next_id = id + 1
            tickets[id] = item
            declared.nodes.append(node := item._node)
            if item._after:
                declared.after[id] = self._after(item)
            if type(node) is Free:
                self._mark_released(node.accesses[0][0])
            elif type(node) is Signal:
                del tickets[id]  # one that is never set must not be kept
        self._flush()

    def tell(self, message: p.Message) -> None:
        self._flush()
        self._engine.tell(message)

    def _begin(self, owner: ScopeState) -> p.Declare:
        self._flush()
        declared = self._open = p.Declare(owner, self.next_id, [], {}, {}, self.tracing)
        return declared

    def _flush(self) -> None:
        if (declared := self._open) is not None:
            self._open = None
            if declared.tracing and self._tables.recording is not None:
                self._tables.recording.declared(declared, self._tables.tickets)
            self._engine.tell(declared)
        if self._abandoned:
            self._engine.tell(p.Abandon(self._abandoned))
            self._abandoned = []

    def _after(self, ticket: Ticket) -> list[int | Failure]:
        if type(ticket._node) is Step:
            _order_on_results(ticket, ticket._node)
        return [each._state or each._id for each in ticket._after if each._state is not True]

    def _mark_released(self, storage: Storage) -> bool:
        """Returns whether that is news."""
        if storage.last_node != NEVER:
            return False
        storage.last_node = self.next_id - 1
        storage.owner.storages.pop(storage, None)
        return True

    def _abandon(self, storage: Storage) -> None:
        if not self._mark_released(storage):
            return
        if self._open is None:
            self._abandoned.append(storage)
        else:
            self._open.releases.setdefault(self.next_id - 1, []).append(storage)

    def _left(self, scope: ScopeState) -> None:
        for storage in list(scope.storages):
            self._abandon(storage)

    def _join(self, message: Joining) -> None:
        ticket = message.ticket
        self._begin(ticket._owner).nodes.append(ticket._node)
        self._number(ticket, self.next_id)
        self.next_id += 1
        self._flush()

    def _run(self, run: Running) -> None:
        declared, first = self._begin(run.ticket._owner), self.next_id
        declared.nodes = run.nodes
        declared.releases = {first + position: storages for position, storages in run.dying.items()}
        self.next_id += len(run.nodes)
        self._number(run.ticket, self.next_id - 1)
        for position, ticket in run.tickets.items():
            self._number(ticket, first + position)
        for position, earlier in run.after.items():
            declared.after[first + position] = [first + each for each in earlier]
        for ticket in run.tickets.values():
            if type(ticket._node) is Step:
                _order_on_results(ticket, ticket._node)
        if run.ticket._after and (outside := self._after(run.ticket)):
            for id in range(first, self.next_id):
                declared.after[id] = declared.after.get(id, []) + outside
        self._flush()

    def _number(self, ticket: Ticket, id: int) -> None:
        ticket._id, self._tables.tickets[id] = id, ticket

    def _snapshot(self, message: Snapshot) -> None:
        if not message.read:
            self._flush()
            message.read, message.is_stale = True, self._engine.flow.host.is_written(message.region)
            return
        assert message.upload is not None
        ticket, copy = message.upload
        if not message.is_stale and isinstance(node := ticket._node, Send):
            self._tables.released.append(ticket._payload)
            node.region, node.private, ticket._payload = (
                Region(copy, message.region.form.packed, True),
                True,
                copy,
            )
        self.read([ticket])

    def _ended(self, message: Ended) -> None:
        ticket, result = message.ticket, message.result
        node, function = ticket._node, ticket._payload
        if type(node) is Signal and (
            ticket._state or function.setdefault(0, message.claim) is not message.claim
        ):
            return  # it was completed twice, and the second caller is told so
        self._tables.tickets[ticket._id] = ticket
        if self._tables.recording is not None and message.ended:
            self._tables.recording.called(ticket._id, message.started, message.ended)
        if (failure := message.failure) and type(node) is not Signal and self._engine.has_failed(ticket._id):
            if isinstance(failure.cause, Exception):
                self._tables.jobs.append(failure)
        region = None
        if isinstance(result, np.ndarray):
            region = Region(result, result.dtype, type(node) is Send)
        if type(node) is Send:
            ticket._payload = function, result
        elif not ticket._state:
            ticket._result = result
            if isinstance(function, Function) and function.outputs is not None:
                function.outputs[0][function.outputs[1]] = result
        self.tell(p.Returned(ticket._id, message.failure, region, message.kept))

    def _seen(self, failure: Failure | None) -> None:
        assert failure is not None
        self.tell(p.Seen(failure, self.next_id))
        while failure is not None:
            assert isinstance(failure.owner, ScopeState)
            failure.seen = True
            failure.owner.failures.pop(failure, None)
            failure = failure.parent

    def _do(self, message: Do) -> None:
        self._flush()
        message.function()


def _order_on_results(ticket: Ticket, step: Step) -> None:
    """A step may change the arrays that it gets as results of other nodes, as it may its other arguments."""
    host: Host = ticket._payload.node
    passed = []
    for earlier in [ticket._after[each.position] for each in host.arguments if isinstance(each, ResultOf)]:
        array = (
            earlier._result if earlier._state else earlier._payload if type(earlier._node) is Fetch else None
        )
        if isinstance(array, np.ndarray):
            step.regions.append(Region(array, array.dtype, False))
        elif not earlier._state:
            passed.append(earlier._id)
    step.passed = passed
