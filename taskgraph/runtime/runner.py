"""An engine with devices to run on, real or simulated. Scopes and events talk only to this."""

import dataclasses
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

from taskgraph.backends.limits import Limits
from taskgraph.backends.protocol import Adapter
from taskgraph.engine.core import Engine
from taskgraph.engine.explain import obstacles, state
from taskgraph.engine.messages import Instruction, Message, Seen
from taskgraph.engine.tasks import Failure, Lane, Task
from taskgraph.engine.tuning import Tuning
from taskgraph.errors import UsageError
from taskgraph.graph.buffers import Storage
from taskgraph.graph.kernels import Kernel
from taskgraph.plan.compiler import LiveBuffer
from taskgraph.plan.profile import Profile
from taskgraph.runtime.checks import Checks
from taskgraph.runtime.recording import Recording
from taskgraph.runtime.steps import current_step
from taskgraph.runtime.waiters import Waiters
from taskgraph.trace.stats import Memory, Stats

Posted = Message | list[Task | Storage]
"""A list holds declarations that no others may come between."""


class ScopeLane(Lane):
    family: "Runner"

    def abandon(self, storage: Storage) -> None:
        storage.freed = storage.origin
        if self.family.unusable is None:
            self.family.post(storage)


class Runner(ABC):
    def __init__(
        self, adapters: Sequence[Adapter], profiles: Sequence[Profile], tunings: Sequence[Tuning], spill: bool
    ) -> None:
        self.adapters = adapters
        self.memory_limit = tunings[0].limit
        self.root = ScopeLane(self)
        self.lanes: dict[Lane, None] = {self.root: None}
        self.engine: Engine = Engine(
            self.root, profiles, tunings, spill, lambda *args: self.checks.grid(*args)
        )
        self.limits = [Limits(adapter) for adapter in adapters]
        self.checks: Checks = Checks(
            self.limits, self.memory_limit, self.validate, self.engine.admission.unable
        )
        self.inbox: deque[Posted] = deque()
        self.lock = threading.RLock()
        """Held while the engine runs."""
        self.waiters = Waiters()
        self.trace: Recording | None = None
        """The trace that new nodes belong to."""
        self.recording: Recording | None = None
        """The same, until its nodes have finished."""
        self.unusable: str | None = None
        self.stopped = False
        """No more tasks will settle."""

    @abstractmethod
    def post(self, message: Posted) -> None:
        """Safe from any thread, and from finalizers."""

    @abstractmethod
    def block_any(self, tasks: Sequence[Task], timeout: float | None) -> bool:
        """Wait until one of them has settled, or the runner has stopped. Returns False on a timeout."""

    @abstractmethod
    def may_block(self) -> bool:
        """Whether a finalizer on this thread may wait for the engine."""

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def validate(self, kernel: Kernel, device: int) -> None: ...

    def hurry(self) -> None:  # noqa: B027 - only real threads need it
        """A large upload has just been declared."""

    def block(self, task: Task, timeout: float | None) -> bool:
        return task.settled or self.block_any([task], timeout)

    def pump(self, most: int = sys.maxsize) -> tuple[list[Instruction], list[Task]]:
        """Feed the engine up to `most` of the messages that have been posted. The caller holds the lock."""
        inbox, tell = self.inbox, self.engine.tell
        left = min(len(inbox), most)
        while left > 0 and inbox:
            message = inbox.popleft()
            left -= 1
            if isinstance(message, list):
                inbox.extendleft(reversed(message))
                left = min(left + len(message), most)
                continue
            if self.recording is not None:
                self.recording.hear(message)
            tell(message)
        instructions, settled = self.engine.advance()
        if self.recording is not None:
            self.recording.watch(instructions, self.engine)
        return instructions, settled

    def check_may_wait(self) -> None:
        step = current_step.get()
        if step is not None and step.busy and step.lane.family is self:
            raise UsageError(
                f"{step.node} waits for its own scheduler, which could wait for it in turn: "
                "pass the event to host() as an argument instead"
            )

    def see(self, failure: Failure) -> None:
        if not failure.seen:
            failure.seen = True
            self.post(Seen(failure))

    def explain(self, task: Task) -> str:
        """The rest of a sentence that begins with "It"."""
        with self.lock:
            found = obstacles(self.engine.flow, task) if task.order else [task]
            if found == [task]:
                return state(task)
            reasons = [f"{each.node}, which {state(each)}" for each in found[:5]]
        return "waits for " + "; ".join(reasons + [f"and {len(found) - 5} more"] * (len(found) > 5))

    def stats(self) -> Stats:
        engine = self.engine
        with self.lock:
            each = [
                Stats(
                    kernels_executed=device.kernels_executed,
                    cache_hits=device.pipelines.hits,
                    cache_misses=device.pipelines.misses,
                    total_execution_time=device.busy_seconds,
                    total_data_transferred=device.bytes_transferred,
                    memory_allocations=device.shelf.allocations,
                    buffer_reuse_count=device.shelf.reuses,
                    submissions=device.shelf.ledger.submitted,
                    device_bytes=device.shelf.ledger.held,
                    peak_device_bytes=max(device.shelf.ledger.peak, device.shelf.ledger.held),
                    spilled_bytes=spilled,
                    device=str(adapter),
                )
                for device, spilled, adapter in zip(
                    engine.devices, engine.residency.spilled_bytes, self.adapters, strict=True
                )
            ]
            peak = max(engine.peak_bytes, engine.held_bytes)
        counters = [field.name for field in dataclasses.fields(Stats) if field.type in (int, float)]
        totals = {name: sum(getattr(stats, name) for stats in each) for name in counters}
        names = ", ".join(stats.device for stats in each)
        return Stats(**totals | {"peak_device_bytes": peak}, device=names, devices=tuple(each))

    def memory(self) -> Memory:
        with self.lock:
            storages = [] if self.stopped else [s for lane in list(self.lanes) for s in list(lane.storages)]
            live = [LiveBuffer.of(s, tuple(s.state.replicas) if s.state else ()) for s in storages]
        return Memory(sorted(live, key=lambda buffer: -buffer.nbytes))
