"""Edges between segments, and how success and failure travel along them.

A node is *settled* once its event is done, and *finished* once it no longer touches anything. Only a
failed node is settled before it is finished.
"""

from collections import OrderedDict, deque
from heapq import heappop, heappush

from taskgraph.engine.failures import Failure
from taskgraph.engine.protocol import Outside
from taskgraph.engine.segments import Scope, Segment, with_item
from taskgraph.engine.states import CALLING
from taskgraph.errors import Cancelled
from taskgraph.graph.buffers import NEVER, Owner
from taskgraph.graph.nodes import Fetch, Free, Join, Step
from taskgraph.host.pending import PendingAccesses


class Flow:
    def __init__(self, root: Owner, outside: Outside) -> None:
        self._outside = outside
        self.root = Scope(root, None)
        self.scopes: dict[Owner, Scope] = {}
        """Those that have something pending."""
        self.unfinished: dict[int, Segment] = {}
        self.dependents: dict[int, list[tuple[Segment, int]]] = {}
        """The nodes that share each one's failure."""
        self.watchers: dict[int, list[Segment]] = {}
        """They wait until that node is finished."""
        self.host = PendingAccesses()
        self.spoiling: dict[int, Failure] = {}
        """Failed writers of host arrays. The user can refill an array unseen, so only until they know."""
        self._spoilers: dict[Failure, list[int]] = {}
        self.unblocked: deque[Segment] = deque()
        self.doomed: deque[tuple[Segment, int, Failure]] = deque()

    def scope(self, owner: Owner) -> Scope:
        if owner.parent is None:
            return self.root
        return self.scopes.get(owner) or Scope(owner, self.scope(owner.parent))

    def add(self, segment: Segment, stop: int, counts: bool = True) -> None:
        """With `counts`, waits for its scope wait for it."""
        scope, count = segment.scope, stop - segment.first
        segment.stop, segment.unfinished = stop, count
        self.unfinished.update(dict.fromkeys(range(segment.first, stop), segment))
        if counts:
            segment.unsettled = count
            scope.own += count
            for each in (scope, *scope.ancestors):
                self.scopes[each.owner] = each
                each.pending += count
                each.segments[segment] = None
        if (run := segment.run) is not None:
            run.blockers += 1

    def add_join(self, join: Segment, leaving: int | None, cancels: bool) -> None:
        scope = join.scope
        if cancels or scope.pending <= (leaving or 0):
            return
        join.blockers += 1
        if leaving is None:
            scope.joins = scope.joins or OrderedDict()
            scope.joins[join] = None
        else:
            scope.rooms = scope.rooms or []
            heappush(scope.rooms, (-leaving, join.first, join))

    def withdraw(self, join: Segment) -> None:
        if join.scope.joins and join.scope.joins.pop(join, True) is None:
            self.unblock(join)

    def follow(self, earlier: Segment, segment: Segment) -> None:
        if not earlier.issued and earlier is not segment:
            earlier.followers = earlier.followers or []
            earlier.followers.append(segment)
            segment.blockers += 1

    def watch(self, earlier: int, segment: Segment) -> None:
        if earlier in self.unfinished:
            self.watchers.setdefault(earlier, []).append(segment)
            segment.blockers += 1

    def depend(self, earlier: int | Failure, segment: Segment, id: int, until_done: bool = True) -> None:
        """An edge that carries failure."""
        if not isinstance(earlier, int):
            self._pass_failure(earlier, segment, id)
        elif (other := self.unfinished.get(earlier)) is None:
            self._pass_failure(self.spoiling.get(earlier), segment, id)
        elif earlier in other.failures and not _is_copying(other):
            self._pass_failure(other.failures[earlier], segment, id)
        else:
            self.dependents.setdefault(earlier, []).append((segment, id))
            if until_done or not other.issued:
                segment.blockers += earlier not in segment.gates
                segment.gates = with_item(segment.gates, earlier, until_done or segment.gates.get(earlier))
                if not until_done:
                    other.awaited = other.awaited or []
                    other.awaited.append(earlier)

    def open_gates(self, segment: Segment) -> None:
        """Stop waiting for `after`, which may be a user event that is never set."""
        for earlier in list(segment.gates):
            self._open_gate(segment, earlier)

    def unblock(self, segment: Segment) -> None:
        segment.blockers -= 1
        if not segment.blockers:
            self.unblocked.append(segment)

    def issued(self, segment: Segment) -> None:
        segment.issued = True
        if segment.followers:
            for later in segment.followers:
                self.unblock(later)
            segment.followers = None
        for id in segment.awaited or ():
            for later, _ in self.dependents.get(id, ()):
                if not later.gates.get(id, True):
                    self._open_gate(later, id)

    def fail(self, segment: Segment, id: int, failure: Failure) -> None:
        """The first failure stands."""
        if id in segment.failures or id not in self.unfinished:
            return
        segment.failures = with_item(segment.failures, id, failure)
        if _is_copying(segment):
            return  # a transfer function must end before its event does
        if segment.state is CALLING:
            self._outside.interrupt(id)
        self.settle_failed(segment, id)
        if segment.alone:
            self.open_gates(segment)

    def settle_failed(self, segment: Segment, id: int) -> None:
        failure = segment.failures[id]
        self._outside.failed(id, segment.node(id), segment.scope.owner, failure)
        for later, later_id in self.dependents.pop(id, ()):
            self._pass_failure(failure, later, later_id)
            self._open_gate(later, id)
        if (run := segment.run) is not None:
            run.causes = with_item(run.causes, id, failure)
        self._settled(segment, 1)

    def spread(self) -> None:
        """Fail the dependents of what has failed. A worklist, since chains can be long."""
        while self.doomed:
            self.fail(*self.doomed.popleft())

    def finish(self, segment: Segment, start: int, stop: int) -> None:
        ids, succeeded = range(start, stop), stop - start
        deque(map(self.unfinished.pop, ids), maxlen=0)  # the quickest way to run through an iterator
        if segment.failures:
            succeeded -= sum(id in segment.failures for id in ids)
            self.host.remove([id for id in ids if not self._spoils(segment, id)])
        else:
            self.host.remove(ids)
        for id in filter(self.dependents.__contains__, ids) if self.dependents else ():
            for later, _ in self.dependents.pop(id):
                self._open_gate(later, id)
        for id in filter(self.watchers.__contains__, ids) if self.watchers else ():
            for later in self.watchers.pop(id):
                self.unblock(later)
        self._outside.finished(start, stop)
        self._settled(segment, succeeded)
        segment.unfinished -= stop - start
        if not segment.unfinished:
            segment.move("finish")
            segment.parts = ()
            if segment.run is not None:
                self.unblock(segment.run)

    def seen(self, failure: Failure | None, id: int) -> None:
        while failure is not None:
            failure.seen_at = min(failure.seen_at, id)
            for writer in self._spoilers.pop(failure, ()):
                del self.spoiling[writer]
                self.host.remove([writer])
            failure = failure.parent

    def _spoils(self, segment: Segment, id: int) -> bool:
        """Whether it has left host arrays unwritten. It then stays among their writers."""
        failure = segment.failures.get(id)
        unseen = failure and failure.kind is not Cancelled and failure.seen_at == NEVER
        if not (failure and unseen and isinstance(segment.node(id), Fetch | Step)):
            return False
        self.spoiling[id] = failure
        self._spoilers.setdefault(failure, []).append(id)
        return True

    def _settled(self, segment: Segment, count: int) -> None:
        scope = segment.scope
        if not (segment.unsettled and count):
            return
        segment.unsettled -= count
        scope.own -= count
        for each in (scope, *scope.ancestors):
            each.pending -= count
            if not segment.unsettled:
                del each.segments[segment]
            if each.joins or each.rooms:
                self._end_joins(each)
            if not each.pending:
                del self.scopes[each.owner]
        if not scope.own:
            scope.started = False
        if (run := segment.run) is not None:
            run.nodes_left -= count
            if run.causes and not run.nodes_left:
                self._pass_failure(run.causes[min(run.causes)], run, run.first)

    def _end_joins(self, scope: Scope) -> None:
        oldest = next(iter(scope.segments)).first if scope.segments else NEVER
        while scope.joins and next(iter(scope.joins)).first < oldest:
            self.unblock(scope.joins.popitem(last=False)[0])
        while scope.rooms and scope.pending <= -scope.rooms[0][0]:
            self.unblock(heappop(scope.rooms)[2])

    def _pass_failure(self, failure: Failure | None, segment: Segment, id: int) -> None:
        if failure is not None and not isinstance(segment.node(id), Free | Join):
            self.doomed.append((segment, id, segment.scope.inherit(failure, id)))

    def _open_gate(self, segment: Segment, earlier: int) -> None:
        if isinstance(segment.gates, dict) and earlier in segment.gates:
            del segment.gates[earlier]
            self.unblock(segment)


def _is_copying(segment: Segment) -> bool:
    return segment.state is CALLING and type(segment.node(segment.first)) is not Step
