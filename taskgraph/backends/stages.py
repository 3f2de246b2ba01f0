"""The order in which batches are filled, submitted and drained, for the Python executor and the simulator.

c/stages.c follows the same rules:
- The batches of a line are filled in order, and submitted in order. All finish in the order submitted.
- An ordinary batch is submitted after the express ones posted before it; an express one, after the
  ordinary ones that it follows.
- If both lines are ready, the express one goes first, unless the last to go was an express batch that
  yields. An ordinary batch that yields waits while two ordinary ones are running, and so leaves a place free.
- Batches take turns with a staging block, in the order posted. An upload block is free again once its
  batch has ended on the device, and a download block once it is drained.
"""

from collections import deque
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar


class Turns(Protocol):
    writable: int
    turns_given: int
    turns_ended: int


class Job:
    """A batch on its way through the stages."""

    filled = drained = lost = False
    submitted = ended = 0.0
    filling = draining = (0.0, 0.0)

    def __init__(
        self, express: bool, follows: int, yields: bool, staging: Sequence[Turns], value_bytes: int = 0
    ) -> None:
        self.express, self.follows, self.yields, self.value_bytes = express, follows, yields, value_bytes
        self.turns = [(each, each.turns_given) for each in staging]
        for each in staging:
            each.turns_given += 1
        self.changed: set[int] = set()
        """The uploads whose sources failed their checks. It waits until they are skipped."""
        self.skipped: set[int] = set()

    def has_turn(self, writable: bool) -> bool:
        return all(each.turns_ended == turn for each, turn in self.turns if each.writable == writable)

    def end_turn(self, writable: bool) -> None:
        for each, _ in self.turns:
            each.turns_ended += each.writable == writable


J = TypeVar("J", bound=Job)


class Stages(Generic[J]):
    def __init__(self, depth: int, values_room: int) -> None:
        self._depth, self._values_room = depth, values_room
        self.unfilled: tuple[deque[J], deque[J]] = deque(), deque()
        self.unsubmitted: tuple[deque[J], deque[J]] = deque(), deque()
        """Both by `express`."""
        self.running: deque[J] = deque()
        self.unfinished: deque[J] = deque()
        self.finished: list[J] = []
        self.submitted, self._posted_express = [0, 0], 0
        self._express_yielded = False
        self._checked: list[J] = []
        """Those with uploads that failed their checks."""

    def add(self, job: J) -> None:
        self._posted_express += job.express
        job.follows = job.follows if job.express else self._posted_express
        self.unfilled[job.express].append(job)
        self.unsubmitted[job.express].append(job)

    def next_to_fill(self, express: bool) -> J | None:
        line = self.unfilled[express]
        return line[0] if line and line[0].has_turn(True) else None

    def take_to_submit(self) -> J | None:
        express = self._may_submit(True) and not (self._express_yielded and self._may_submit(False))
        if len(self.running) >= self._depth or not self._may_submit(express):
            return None
        job = self.unsubmitted[express].popleft()
        self._express_yielded = express and job.yields
        self.submitted[express] += 1
        self.running.append(job)
        self.unfinished.append(job)
        return job

    def end(self) -> J:
        job = self.running.popleft()
        job.end_turn(True)
        return job

    def finish(self, job: J) -> None:
        job.drained = True
        job.end_turn(False)
        while self.unfinished and self.unfinished[0].drained:
            self.finished.append(self.unfinished.popleft())

    def note_changed(self, job: J, tag: int) -> None:
        job.changed.add(tag)
        self._checked.append(job)

    def skip(self, tags: Sequence[int]) -> None:
        for job in (*self.unfinished, *self.unsubmitted[False], *self.unsubmitted[True]):
            job.skipped.update(tags)
            job.changed -= job.skipped
        self._checked = [job for job in self._checked if job.changed]

    def changed(self) -> int:
        return next((tag for job in self._checked for tag in job.changed), 0)

    def give_up(self) -> None:
        for job in (*self.unfinished, *self.unsubmitted[True], *self.unsubmitted[False]):
            job.lost = True
            self.finished.append(job)
        for jobs in (self.unfinished, self.running, *self.unsubmitted, *self.unfilled, self._checked):
            jobs.clear()

    def _may_submit(self, express: bool) -> bool:
        job = self.unsubmitted[express][0] if self.unsubmitted[express] else None
        if job is None or not job.filled or job.changed or self.submitted[not express] < job.follows:
            return False
        if job.yields and not express and sum(not other.express for other in self.running) >= 2:
            return False
        in_transit = sum(other.value_bytes for other in self.running)
        return job.has_turn(False) and (not self.running or in_transit + job.value_bytes <= self._values_room)
