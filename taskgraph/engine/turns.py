"""Which ready segment is issued next: scopes take turns by rank, and within one the oldest goes first."""

from heapq import heappop, heappush

from taskgraph.engine.issuing import Issuer
from taskgraph.engine.memory.admission import Delay
from taskgraph.engine.segments import Scope, Segment

_SHARE_OF_LOWER = 1 / 7  # of the time that the highest rank takes
_SHORTEST_TURN = 2e-5  # seconds; the engine's own time, for a turn that costs the device nothing


class Turns:
    def __init__(self, issuer: Issuer) -> None:
        self._admission, self._issuer, self._express = issuer.admission, issuer, issuer.express
        self._queues, self._priorities = issuer.admission.queues, issuer.admission.priorities
        self._turns = self._queues[Delay.TURN]
        self._for_memory = self._queues[Delay.SHORT], self._queues[Delay.NEW]
        self.delays: dict[Scope, Delay] = {}
        self._owed = 0.0
        """The seconds of the device's time that the lower ranks are owed."""

    def try_now(self, segment: Segment) -> Delay | None:
        """Issue a segment that has nothing ready ahead of it, without waiting for a turn."""
        if self._express.takes(segment):
            return self._issuer.issue(segment, express=True)
        return Delay.TURN if self._turns or self._issuer.is_full() else self._issuer.issue(segment)

    def offer(self, segment: Segment) -> None:
        scope = segment.scope
        # The next function of its scope waits for this one, and staging that it has borrowed is tied up.
        holds_up_others = segment.returned or segment.staging is not None
        express = (holds_up_others or not scope.ready) and self._express.takes(segment)
        if (holds_up_others or express) and self._issuer.issue(segment, express) in (None, Delay.PARKED):
            return
        heappush(scope.ready, (segment.first, segment))
        if scope.ready[0][1] is segment and self.delays.get(scope) is not Delay.NEW:
            self.wake(scope)
        if segment.priority > scope.priority:
            self.promote(segment)

    def promote(self, segment: Segment) -> None:
        """A ready segment has inherited a priority, which its scope has for as long as that waits."""
        scope = segment.scope
        scope.promoted_for = scope.promoted_for or set()
        scope.promoted_for.add(segment)
        if segment.priority > scope.rank:
            scope.rank = segment.priority
            self.wake(scope)

    def wake(self, scope: Scope) -> None:
        """What delayed it may not hold any more."""
        if scope.ready:
            self._queue(scope, Delay.TURN)

    def take_one(self) -> bool:
        """Give a scope its turn. Returns False if none can use one."""
        if self._priorities.differ:
            return self._take_for_memory() or self._take_by_rank()
        if self._issuer.is_full():
            return False
        for queue in self._for_memory:
            if queue and self._take_turn(queue.first()):
                return True
        if not self._turns:
            return False
        self._take_turn(self._turns.first())
        return True

    def force(self) -> bool:
        """No device has work, so issue a segment that waits for others. Returns whether one moved."""
        self._admission.forced = True
        moved = any(map(self._force, (Delay.SHORT, Delay.PASSING, Delay.NEW)))
        self._admission.forced = False
        return moved

    def _take_for_memory(self) -> bool:
        admission, (short, new) = self._admission, self._for_memory
        if admission.passes.are_used_up and new and not self._issuer.is_full():
            rank = max(new.by_rank)
            lower = short.longest_below(rank) or new.longest_below(rank)
            has_moved = lower is not None and self._take_turn(lower)
            admission.passes.after_a_try(has_moved or lower is None, rank, admission.headroom)
            if has_moved:
                return True
        return any(queue and self._take_if_there_is_room(queue.first()) for queue in self._for_memory)

    def _take_by_rank(self) -> bool:
        if not (turns := self._turns):
            return False
        scope = highest = turns.first()
        if (lower := turns.longest_below(turns[highest])) is None:
            self._owed = 0.0
        elif self._owed >= self._issuer.devices[0].tuning.short_batch_seconds:
            scope = lower
        before = self._issuer.issued_seconds()
        if self._take_if_there_is_room(scope) is None:
            return False
        seconds = max(self._issuer.issued_seconds() - before, _SHORTEST_TURN)
        self._owed += seconds * _SHARE_OF_LOWER if scope is highest else -seconds
        return True

    def _take_if_there_is_room(self, scope: Scope) -> bool | None:
        """None if its line is full. Urgent work then waits for the express line, which is the shorter."""
        segment = scope.ready[0][1]
        segment.priority = max(segment.priority, scope.rank)
        express = self._express.is_urgent(segment)
        return (
            None
            if (self._express if express else self._issuer).is_full()
            else self._take_turn(scope, express)
        )

    def _force(self, delay: Delay) -> bool:
        queue, devices = self._queues[delay], self._issuer.devices
        for scope in (
            queue.in_order() if len(queue.by_rank) > 1 else (queue.first() for _ in range(len(queue)))
        ):
            # Spilling to get past the scope's own step would only pile its data up on the host.
            passes_a_step = scope.steps_running and scope.ready[0][1].earlier is not None
            if not passes_a_step and (self._take_turn(scope) or any(each.is_busy for each in devices)):
                return True
            if scope in queue:
                queue.move_to_end(scope)
        return False

    def _take_turn(self, scope: Scope, express: bool = False) -> bool:
        """Returns whether any of its nodes moved."""
        segment = scope.ready[0][1]
        before, delay = segment.next, self._issuer.issue(segment, express)
        if delay is None or delay is Delay.PARKED:
            heappop(scope.ready)
            if scope.promoted_for:
                scope.promoted_for.discard(segment)
                scope.rank = scope.rank if scope.promoted_for else scope.priority
            self._queue(scope, Delay.TURN if scope.ready else None)
        else:
            self._queue(scope, delay)
        if scope in self._turns and (delay is Delay.TURN or self._issuer.is_full()):
            self._turns.move_to_end(scope)
        return delay in (None, Delay.PARKED, Delay.TURN) or segment.next > before

    def _queue(self, scope: Scope, delay: Delay | None) -> None:
        if (before := self.delays.get(scope)) is not None:
            if before is delay and self._queues[before][scope] == scope.rank:
                return
            self._queues[before].remove(scope)
            del self.delays[scope]
        if delay is not None:
            self._queues[delay].add(scope)
            self.delays[scope] = delay
