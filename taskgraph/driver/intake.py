"""Reads the mail: numbers the nodes, and tells the engine of them in plain data, many at a time."""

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
from taskgraph.graph.nodes import Fetch, Free, Host, Node, ResultOf, Send, Signal, Step
from taskgraph.host.forms import Region

_MOST_NODES = 512  # at a time, so that the device starts on a long program while the rest is read


class Intake:
    def __init__(self, engine: Engine, tables: Tables) -> None:
        self._engine, self._tables = engine, tables
        self._first = 1
        self._nodes: list[Node] = []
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

    @property
    def next_id(self) -> int:
        return self._first + len(self._nodes)

    def read(self, mail: list[Any]) -> None:
        tickets, handlers = self._tables.tickets, self._handlers
        owner: object = None
        id = stop = 0
        for item in mail:
            if type(item) in handlers:
                handlers[type(item)](item)
                stop = 0
                continue
            if id >= stop or item._owner is not owner:
                declared, owner = self._open, item._owner
                if declared is None or declared.owner is not owner or len(declared.nodes) >= _MOST_NODES:
                    declared = self._begin(item._owner)
                nodes, after, stop = declared.nodes, declared.after, declared.first + _MOST_NODES
                id = declared.first + len(nodes)
            item._id, tickets[id] = id, item
            nodes.append(node := item._node)
            if earlier := item._after:
                is_simple = len(earlier) == 1 and not earlier[0]._state and type(node) is not Step
                after[id] = (earlier[0]._id,) if is_simple else _after(item)
            if type(node) is Free:
                _mark_released(node.accesses[0].storage, id)
            id += 1
        self._flush()

    def tell(self, message: p.Message) -> None:
        self._flush()
        self._engine.tell(message)

    def _begin(self, owner: ScopeState, nodes: list[Node] | None = None) -> p.Declare:
        self._flush()
        self._nodes = nodes or self._nodes
        declared = self._open = p.Declare(owner, self._first, self._nodes, {}, {}, self.tracing)
        return declared

    def _flush(self) -> None:
        if (declared := self._open) is not None:
            self._open, self._first, self._nodes = None, self._first + len(self._nodes), []
            if declared.tracing and self._tables.recording is not None:
                self._tables.recording.declared(declared, self._tables.tickets)
            self._engine.tell(declared)
        if self._abandoned:
            self._engine.tell(p.Abandon(self._abandoned))
            self._abandoned = []

    def _abandon(self, storage: Storage) -> None:
        last = self.next_id - 1
        if not _mark_released(storage, last):
            return
        if self._open is None:
            self._abandoned.append(storage)
        else:
            self._open.releases.setdefault(last, []).append(storage)

    def _left(self, scope: ScopeState) -> None:
        for storage in list(scope.storages):
            self._abandon(storage)

    def _join(self, message: Joining) -> None:
        ticket = message.ticket
        ticket._id = self._begin(ticket._owner, [ticket._node]).first
        if type(ticket._node) is not Signal:  # one that is never set must not be kept
            self._tables.tickets[ticket._id] = ticket
        self._flush()

    def _run(self, run: Running) -> None:
        declared = self._begin(run.ticket._owner, run.nodes)
        first = declared.first
        declared.releases = {first + position: storages for position, storages in run.dying.items()}
        self._number(run.ticket, self.next_id - 1)
        for position, ticket in run.tickets.items():
            self._number(ticket, first + position)
        for position, earlier in run.after.items():
            declared.after[first + position] = [first + each for each in earlier]
        for ticket in run.tickets.values():
            if type(ticket._node) is Step:
                _order_on_results(ticket, ticket._node)
        if run.ticket._after and (outside := _after(run.ticket)):
            for id in range(first, self.next_id):
                declared.after[id] = [*declared.after.get(id, ()), *outside]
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


def _after(ticket: Ticket) -> list[int | Failure]:
    if type(ticket._node) is Step:
        _order_on_results(ticket, ticket._node)
    found = []
    for earlier in ticket._after:
        if earlier._state is not True:
            found.append(earlier._state or earlier._id)
    return found


def _mark_released(storage: Storage, last_node: int) -> bool:
    """Returns whether that is news."""
    if storage.last_node != NEVER:
        return False
    storage.last_node = last_node
    storage.owner.storages.pop(storage, None)
    return True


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
