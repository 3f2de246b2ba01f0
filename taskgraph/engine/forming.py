"""Cuts newly declared nodes into segments, and finds the edges of each.

A node stands alone if it may have to wait for more than the issue of earlier segments: for a user event,
a function, a compile, the end of another node, or a node that itself stands alone. So independent nodes
still pass it. Those that follow a compile stand alone only while it lasts: a loop would otherwise never
get back to long segments. With several devices, only kernels share a segment.
"""

from collections import deque
from collections.abc import Sequence
from itertools import product
from typing import Any

from taskgraph.engine.devices import Device
from taskgraph.engine.failures import Failure
from taskgraph.engine.flow import Flow
from taskgraph.engine.hazards import Hazards
from taskgraph.engine.issuing import Issuer
from taskgraph.engine.memory.admission import Admission, Delay
from taskgraph.engine.memory.contents import Contents
from taskgraph.engine.protocol import Declare, Outside
from taskgraph.engine.segments import Segment
from taskgraph.engine.turns import Turns
from taskgraph.graph.nodes import (
    Compute,
    Copy,
    Fetch,
    Fill,
    Free,
    Join,
    Node,
    Run,
    Send,
    Signal,
    Step,
    has_function,
)
from taskgraph.host.forms import Region
from taskgraph.host.pending import Conflicts
from taskgraph.units import MiB

# Others that use a segment's buffers wait for all of it, so it must not be long.
_MOST_NODES, _MOST_BYTES = 256, 256 * MiB
_ON_THE_QUEUE = (Send, Compute, Copy, Fill)
_NEEDS_ONLY_THE_QUEUE = (Compute, Copy, Fill, Fetch)
_KEPT_BY_THE_QUEUE = {
    *product(_ON_THE_QUEUE, _NEEDS_ONLY_THE_QUEUE),
    *product((*_ON_THE_QUEUE, Fetch), [Free]),
}
"""The kinds at the ends of an `after=` edge that costs nothing inside a segment."""
_NO_CONFLICTS: Conflicts = (), ()
_ON_THE_HOST = (Step, Signal, Join, Run)


class Forming:
    def __init__(
        self,
        devices: Sequence[Device],
        flow: Flow,
        hazards: Hazards,
        admission: Admission,
        contents: Contents,
        issuer: Issuer,
        turns: Turns,
        outside: Outside,
    ) -> None:
        self._flow, self._hazards, self._admission, self._contents = flow, hazards, admission, contents
        self._issuer, self._turns, self._outside = issuer, turns, outside
        self._several = len(devices) > 1
        self._compiled, self._compiling = devices[0].compiled, devices[0].compiling

    def declare(self, declared: Declare, awaited: Sequence[int] = ()) -> None:
        """`awaited` are nodes that the first of them must see settled."""
        flow, users, after, several = self._flow, self._hazards.users, declared.after, self._several
        scope, stop, run = flow.scope(declared.owner), declared.first + len(declared.nodes), None
        if type(declared.nodes[-1]) is Run:
            run = Segment(scope, declared, stop - 1)
            run.nodes_left = len(declared.nodes) - 1
            run.blockers = 1
        segment: Any = None
        node: Any
        nodes, first, late_uses = declared.nodes, declared.first, self._contents.late_uses
        start, room, nbytes, meets_others = first, 0, 0, False  # the open segment can take ids up to `room`
        for id, node in enumerate(nodes, first):
            kind, edges, briefly = type(node), None, False
            if kind is Compute:
                alone, briefly = False, node.launch.key not in self._compiled and not several
            elif kind is Free:
                alone = several or node.accesses[0].storage in late_uses
            elif (kind is Send or kind is Fetch) and (region := node.region) is not None:
                alone, nbytes = several, nbytes + region.form.nbytes
                if not node.private and (found := flow.host.add(id, region, kind is Send, kind is Fetch))[0]:
                    edges = found
                    alone = alone or not all(self._is_read_first(declared, each, node) for each in found[0])
                if nbytes >= _MOST_BYTES:
                    room = 0
            else:
                alone = several or (kind is not Copy and kind is not Fill)
            if id in after:
                for earlier in after[id]:
                    if type(earlier) is not int or earlier < start:
                        alone, edges = alone or self._is_awaited(earlier, node), edges or _NO_CONFLICTS
                    elif several or (type(nodes[earlier - first]), kind) not in _KEPT_BY_THE_QUEUE:
                        alone = alone or not self._queue_suffices(nodes[earlier - first], node)
            if id < room and not (alone or briefly or edges or users):
                continue

            meets = False
            for access in node.accesses if users else ():
                if (others := users.get(access.storage)) is not None:
                    alone, meets = (
                        bool(alone or others.alone_writing or (access.writes and others.alone)),
                        True,
                    )
            briefly = not alone and (briefly or bool(self._compiling and (meets or edges) and not several))
            alone = alone or briefly
            if alone and segment is not None:
                self._close(segment, id, meets_others)
                segment = None
            if segment is None:
                segment, meets_others = run if run and kind is Run else Segment(scope, declared, id), False
                start, room = id, 0 if several else id + _MOST_NODES
                if run is not None and segment is not run:
                    segment.run = run
            meets_others |= meets
            if alone or edges or several:
                segment.alone, segment.may_wait_long = alone, alone and not briefly
                self._add_edges(segment, id, node, edges)
                for earlier in awaited:
                    flow.depend(earlier, segment, id)
            if alone or id - start >= _MOST_NODES or nbytes >= _MOST_BYTES:
                self._close(segment, id + 1, meets_others or (alone and bool(users)))
                segment, start, room, nbytes = None, id + 1, 0, 0
        if segment is not None:
            self._close(segment, stop, meets_others)

    def order_on_result(self, id: int, region: Region) -> None:
        """A result has turned out to be an array. The steps that get it may change it, so they take turns."""
        for segment, later in list(self._flow.dependents.get(id, ())):
            if isinstance(node := segment.node(later), Step) and id in node.passed and not segment.failures:
                self._order_on_host(segment, later, self._flow.host.add(later, region, True, True))

    def _queue_suffices(self, earlier: Node, node: Node) -> bool:
        """Whether an `after=` edge is kept by the order of batches, with no wait on the host."""
        if type(node) is Free:
            on_device = earlier.accesses and not has_function(earlier)
            return bool(on_device) and not self._several
        if type(earlier) not in _ON_THE_QUEUE or type(node) not in _NEEDS_ONLY_THE_QUEUE:
            return False
        if not self._several:
            return True
        # The data's own moves carry the order from one device to the next.
        written = {access.storage for access in earlier.accesses if access.writes}
        return any(access.reads and access.storage in written for access in node.accesses)

    def _is_awaited(self, earlier: int | Failure, node: Node) -> bool:
        """Whether a node that was declared after one of another segment must stand alone."""
        if not isinstance(earlier, int):
            return True
        other = self._flow.unfinished.get(earlier)
        if other is None:
            return False
        waits_long = other.may_wait_long and not other.issued
        return waits_long or not self._queue_suffices(other.node(earlier), node)

    def _is_read_first(self, declared: Declare, earlier: int, node: Node) -> bool:
        """Whether it is an upload from the array that this node downloads to, which batches do in turn."""
        if (other := self._flow.unfinished.get(earlier)) is not None:
            if other.scope.owner is not declared.owner or (other.alone and not other.issued):
                return False
            return type(other.node(earlier)) is Send and type(node) is Fetch
        return earlier >= declared.first and type(declared.nodes[earlier - declared.first]) is Send

    def _add_edges(self, segment: Segment, id: int, node: Node, conflicts: Conflicts | None) -> None:
        flow, scope, late_uses = self._flow, segment.scope, self._contents.late_uses
        for earlier in segment.declared.after.get(id, ()):
            if not isinstance(earlier, int) or earlier < segment.first:
                other = flow.unfinished.get(earlier) if isinstance(earlier, int) else None
                weak = other and isinstance(earlier, int) and self._queue_suffices(other.node(earlier), node)
                flow.depend(earlier, segment, id, until_done=not weak)
                segment.in_order |= bool(weak)
        if conflicts and conflicts[0]:
            self._order_on_host(segment, id, conflicts)
        if isinstance(node, Step | Run):
            for region in node.regions if isinstance(node, Step) else node.borrowed:
                found = flow.host.add(id, region, True, isinstance(node, Step))
                self._order_on_host(segment, id, found if isinstance(node, Step) else ((), ()))
        elif isinstance(node, Join):
            flow.add_join(segment, node.leaving, node.cancels)
        elif isinstance(node, Free):
            for earlier in late_uses.get(node.accesses[0].storage, ()):
                flow.watch(earlier, segment)
        if has_function(node):
            if (previous := flow.unfinished.get(scope.last_function)) is not None:
                # An upload's function has returned by the time that the upload is issued.
                if type(previous.node(previous.first)) is Send:
                    flow.follow(previous, segment)
                else:
                    flow.watch(previous.first, segment)
            scope.last_function = id
        if type(node) is not Free and (self._several or (type(node) is Fetch and has_function(node))):
            for access in node.accesses:
                uses = late_uses.setdefault(access.storage, deque())
                while uses and uses[0] < segment.first and uses[0] not in flow.unfinished:
                    uses.popleft()
                uses.append(id)

    def _order_on_host(self, segment: Segment, id: int, conflicts: Conflicts) -> None:
        flow, node = self._flow, segment.node(id)
        earlier, writers = ([each for each in found if each < segment.first] for found in conflicts)
        for each in earlier:
            if each not in flow.unfinished:
                continue
            if self._several or not self._is_read_first(segment.declared, each, node):
                flow.watch(each, segment)
            else:
                flow.follow(flow.unfinished[each], segment)
        for each in writers:
            flow.depend(each, segment, id)
            segment.awaits_writer = True
        if segment.declared.tracing:
            self._outside.note("follows", id, conflicts[0])

    def _close(self, segment: Segment, stop: int, meets_others: bool) -> None:
        """Issue it now if it can be. Only one that has to wait needs edges for its buffers."""
        flow, kind = self._flow, type(segment.node(segment.first))
        flow.add(segment, stop, counts=kind is not Join and kind is not Signal)
        if (
            segment.blockers
            or flow.doomed
            or meets_others
            or self._several
            or segment.scope.oldest
            or kind in _ON_THE_HOST
        ):
            segment.blockers += kind is not Run
            if kind not in _ON_THE_HOST:
                self._wait(segment)
            flow.spread()
            if kind is not Signal:
                flow.unblock(segment)
        else:
            segment.move("unblock")
            if (delay := self._turns.try_now(segment)) is not None:
                self._wait(segment)
                if delay is not Delay.PARKED:
                    self._turns.offer(segment)
        if not segment.issued:
            # What it does not use itself need not wait for it.
            releases = segment.declared.releases
            for id in range(segment.next, stop) if releases else ():
                if id in releases:
                    self._issuer.abandon(
                        [each for each in releases[id] if not self._hazards.uses(segment, each)]
                    )

    def _wait(self, segment: Segment) -> None:
        users, contents = self._hazards.users, self._contents
        self._admission.add(segment, lambda storage: storage in users or contents.is_resident(storage))
        self._hazards.add(segment)
