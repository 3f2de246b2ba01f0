"""Which ready segment is issued next: scopes take turns, and within one the oldest goes first."""

from heapq import heappop, heappush

from taskgraph.engine.issuing import Issuer
from taskgraph.engine.memory.admission import Delay
from taskgraph.engine.segments import Scope, Segment


class Turns:
    def __init__(self, issuer: Issuer) -> None:
        self._admission, self._issuer = issuer.admission, issuer
        self._queues = issuer.admission.queues
        self._turns = self._queues[Delay.TURN]
        self.delays: dict[Scope, Delay] = {}

    def try_now(self, segment: Segment) -> Delay | None:
        """Issue a segment that has nothing ready ahead of it, without waiting for a turn."""
        if self._issuer.may_go_express(segment):
            return self._issuer.issue(segment, express=True)
        return Delay.TURN if self._turns or self._issuer.is_full() else self._issuer.issue(segment)

    def offer(self, segment: Segment) -> None:
        scope = segment.scope
        # The next function of its scope waits for this one, and staging that it has borrowed is tied up.
        is_urgent = segment.returned or segment.staging is not None
        express = (is_urgent or not scope.ready) and self._issuer.may_go_express(segment)
        if (is_urgent or express) and self._issuer.issue(segment, express) in (None, Delay.PARKED):
            return
        heappush(scope.ready, (segment.first, segment))
        if scope.ready[0][1] is segment and self.delays.get(scope) is not Delay.NEW:
            self.wake(scope)

    def wake(self, scope: Scope) -> None:
        """What delayed it may not hold any more."""
        if scope.ready:
            self._queue(scope, Delay.TURN)

    def take_one(self) -> bool:
        """Give a scope its turn. Returns False if none can use one."""
        if self._issuer.is_full():
            return False
        for queue in (self._queues[Delay.SHORT], self._queues[Delay.NEW]):
            if queue and self._take_turn(next(iter(queue))):
                return True
        if not self._turns:
            return False
        self._take_turn(next(iter(self._turns)))
        return True

    def force(self) -> bool:
        """No device has work, so issue a segment that waits for others. Returns whether one moved."""
        self._admission.forced = True
        moved = any(map(self._force, (Delay.SHORT, Delay.PASSING, Delay.NEW)))
        self._admission.forced = False
        return moved

    def _force(self, delay: Delay) -> bool:
        queue, devices = self._queues[delay], self._issuer.devices
        for _ in range(len(queue)):
            scope = next(iter(queue))
            # Spilling to get past the scope's own step would only pile its data up on the host.
            passes_a_step = scope.steps_running and scope.ready[0][1].earlier is not None
            if not passes_a_step and (self._take_turn(scope) or any(each.is_busy for each in devices)):
                return True
            if scope in queue:
                queue.move_to_end(scope)
        return False

    def _take_turn(self, scope: Scope) -> bool:
        """Returns whether any of its nodes moved."""
        segment = scope.ready[0][1]
        before, delay = segment.next, self._issuer.issue(segment)
        if delay is None or delay is Delay.PARKED:
            heappop(scope.ready)
            self._queue(scope, Delay.TURN if scope.ready else None)
        else:
            self._queue(scope, delay)
        if scope in self._turns and (delay is Delay.TURN or self._issuer.is_full()):
            self._turns.move_to_end(scope)
        return delay in (None, Delay.PARKED, Delay.TURN) or segment.next > before

    def _queue(self, scope: Scope, delay: Delay | None) -> None:
        if (before := self.delays.get(scope)) is delay:
            return
        if before is not None:
            del self._queues[before][scope], self.delays[scope]
        if delay is not None:
            self._queues[delay][scope], self.delays[scope] = None, delay
