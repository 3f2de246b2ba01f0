"""Which ready segment is issued next: scopes take turns by rank, and within one the oldest goes first."""

from heapq import heappop, heappush

from taskgraph.engine.issuing import Issuer
from taskgraph.engine.memory.admission import Delay
from taskgraph.engine.segments import Scope, Segment

_SHARE_OF_LOWER = 1 / 7  # of the time that the highest rank takes
_SHORTEST_TURN = 2e-5  # seconds; the engine's own time, for a turn that costs the device nothing
_LEAST_PATIENCE = 0.1  # seconds of the device's time


class Turns:
    def __init__(self, issuer: Issuer) -> None:
        self._admission, self._issuer, self._express = issuer.admission, issuer, issuer.express
        self._queues, self._priorities = issuer.admission.queues, issuer.admission.priorities
        self._turns = self._queues[Delay.TURN]
        self._for_memory = self._queues[Delay.SHORT], self._queues[Delay.NEW]
        self.delays: dict[Scope, Delay] = {}
        self._owed = 0.0
        """The seconds of the device's time that the lower ranks are owed."""
        self._overdue: Scope | None = None
        self._patient_since = 0.0

    def try_now(self, segment: Segment) -> Delay | None:
        """Issue a segment that has nothing ready ahead of it, without waiting for a turn."""
        if self._express.takes(segment):
            return self._issuer.issue(segment, express=True)
        return Delay.TURN if self._turns or self._issuer.is_full() else self._issuer.issue(segment)

    def offer(self, segment: Segment) -> None:
        scope = segment.scope
        # The next function of its scope waits for this one, and staging that it has borrowed is tied up.
        holds_up_others = segment.returned or segment.staging is not None
        # With spilling off, an urgent scope must not start before the rest of its needs has been read.
        is_next = not scope.ready and (self._admission.spill or not self._priorities.differ)
        express = (holds_up_others or is_next) and self._express.takes(segment)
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
            if (overdue := self._find_overdue()) is not None:
                return self._take_overdue(overdue)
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

    def _find_overdue(self) -> Scope | None:
        """A scope that higher priorities have kept out of memory far longer than spills would take."""
        (short, new), devices, highest = self._for_memory, self._issuer.devices, self._priorities.highest
        if self._overdue in short or self._overdue in new:
            return self._overdue
        self._overdue, now = None, sum(device.total_execution_time for device in devices)
        if (scope := short.longest_below(highest) or new.longest_below(highest)) is not None:
            moving = (
                4 * scope.peak / devices[0].tuning.profile.upload_rate
            )  # its bytes and others', both ways
            if now - self._patient_since < max(moving / _SHARE_OF_LOWER, _LEAST_PATIENCE):
                return None
            self._overdue = scope if self._admission.is_kept_out(scope) else None
        self._patient_since = now
        return self._overdue

    def _take_overdue(self, scope: Scope) -> bool:
        """It may spill them. No other has a turn until it has moved, or that would take the room again."""
        self._admission.forced = True
        has_moved = self._take_turn(scope)
        self._admission.forced = False
        if is_over := has_moved or not any(device.is_busy for device in self._issuer.devices):
            self._overdue = None
        return is_over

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
        turns, short = self._turns, self._queues[Delay.SHORT]
        if not turns:
            return False
        # The turns of lower ranks would keep the blocks busy that a higher one waits for.
        waiting = [
            turns.first(),
            *([first] if short and self.delays[first := short.first()] is Delay.BUSY else []),
        ]
        rank = max(scope.rank for scope in waiting)
        if (lower := turns.longest_below(rank)) is None:
            self._owed = 0.0
        elif self._owed >= self._issuer.devices[0].tuning.short_batch_seconds:
            before = self._issuer.issued_seconds()
            if self._take_if_there_is_room(lower) is None:
                return False
            self._owed -= max(self._issuer.issued_seconds() - before, _SHORTEST_TURN)
            return True
        return waiting[0].rank == rank and self._take_if_there_is_room(waiting[0]) is not None

    def _take_if_there_is_room(self, scope: Scope) -> bool | None:
        """None if its line is full. Urgent work then waits for the express line, which is the shorter."""
        segment, rank, issuer = scope.ready[0][1], scope.rank, self._issuer
        segment.priority = max(segment.priority, rank)
        express, before = self._express.is_urgent(segment), issuer.issued_seconds()
        if (self._express if express else issuer).is_full():
            return None
        passes_others = bool(self._turns) and min(self._turns.by_rank) < rank == max(
            rank, *self._turns.by_rank
        )
        if (has_moved := self._take_turn(scope, express)) and passes_others:
            self._owed += max(issuer.issued_seconds() - before, _SHORTEST_TURN) * _SHARE_OF_LOWER
        return has_moved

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
            queue = self._queues[before]
            if delay is not None and queue is self._queues[delay] and queue[scope] == scope.rank:
                self.delays[scope] = delay
                return
            queue.remove(scope)
            del self.delays[scope]
        if delay is not None:
            self._queues[delay].add(scope)
            self.delays[scope] = delay
