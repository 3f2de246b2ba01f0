"""An engine with devices to run on, real or simulated. Scopes and events talk only to this."""

import dataclasses
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from taskgraph.backends.limits import Limits
from taskgraph.backends.mailbox import Mailbox, new_mailbox
from taskgraph.backends.protocol import Backend, Report
from taskgraph.driver.checks import Checks
from taskgraph.driver.intake import Intake
from taskgraph.driver.mail import Do
from taskgraph.driver.steps import current_step, log_late
from taskgraph.driver.tables import Calling, Compiling, Tables
from taskgraph.driver.tickets import ScopeState, Ticket
from taskgraph.engine import protocol as p
from taskgraph.engine.core import Engine
from taskgraph.engine.explain import obstacles, state
from taskgraph.engine.failures import Failure
from taskgraph.engine.tuning import tune
from taskgraph.errors import UsageError
from taskgraph.plan.compiler import LiveBuffer
from taskgraph.plan.profile import Profile
from taskgraph.trace.stats import Memory, Stats


class Runner(ABC):
    spin = 0.0
    """The seconds for which a thread that waits stays awake."""

    def __init__(
        self,
        backends: Sequence[Backend],
        profiles: Sequence[Profile],
        limit: int | None,
        spill: bool,
        mailbox: Mailbox | None = None,
    ) -> None:
        self.backends, self.memory_limit, self.spill = backends, limit, spill
        self.adapters = [backend.adapter for backend in backends]
        self.mailbox: Mailbox = mailbox or new_mailbox()
        self.put: Callable[[Any], None] = self.mailbox.put
        """Safe from any thread, and from finalizers. It is all that a verb shares with other threads."""
        self.root = ScopeState(family=object())
        self.scopes = {self.root: None}
        self.checks = Checks([Limits(adapter) for adapter in self.adapters], limit, backends, self.send)
        self.tables = Tables(backends, self.checks)
        tunings = [
            tune(profile, limit, backend.overhead, limits.value_alignment)
            for profile, backend, limits in zip(profiles, backends, self.checks.limits, strict=True)
        ]
        self.engine = Engine(self.root, tunings, spill, self.outside())
        self.intake = Intake(self.engine, self.tables)
        self.lock = threading.RLock()
        """Held while the engine runs."""
        self.tracing: Callable[[], object] = lambda: None
        """Gives the block that is being traced."""
        self.unusable: str | None = None
        self.stopped = False
        """No more nodes will settle."""
        self.awaiting = 0
        """Roughly, the tasks that wait for a ticket."""
        self._borrowers_wait = False

    def outside(self) -> p.Outside:
        return self.tables

    @abstractmethod
    def block(
        self, ticket: Ticket, timeout: float | None, stands_for: Callable[[], Sequence[Ticket]] | None = None
    ) -> bool:
        """Wait until it has settled, or the runner has stopped. Returns False on a timeout."""

    @abstractmethod
    def may_block(self) -> bool:
        """Whether a finalizer on this thread may wait for the engine."""

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def start(self, job: Calling | Compiling | Ticket) -> None: ...

    def send(self, message: p.Message) -> None:
        """To the engine, from any thread."""
        self.do(partial(self.intake.tell, message))

    def do(self, function: Callable[[], object]) -> None:
        self.post(Do(function))

    def post(self, mail: object) -> None:
        """As `put`, for what should not wait."""
        if not self.stopped or self.engine.closed:
            self.mailbox.put(mail)
            self.mailbox.ring()

    def pump(self) -> list[Any]:
        """Tell the engine what has happened, and start what it asks for. Returns the doorbells to ring."""
        engine, tables = self.engine, self.tables
        with self.lock:
            # A node that is declared after a batch has been seen to end can be sure that it has. So the
            # devices are asked first, and heard last.
            reports = [report for backend in self.backends for report in backend.collect()]
            mail, tables.reminder = self.mailbox.take(), None
            self.intake.read(mail)
            for report in reports:
                self._hear(report)
            for backend in self.backends:
                while id := backend.changed():
                    engine.tell(p.Changed(id))
            if self._borrowers_wait != bool(tables.waiters.borrowers):
                self._borrowers_wait = not self._borrowers_wait
                engine.tell(p.Setting("borrower_waits", self._borrowers_wait))
            engine.advance()
        if tables.jobs:
            jobs, tables.jobs = tables.jobs, []
            for job in jobs:
                if isinstance(job, Failure):
                    log_late(job)
                else:
                    self.start(job)
        doorbells = tables.waiters.wake()
        tables.release()
        return doorbells

    def _hear(self, report: Report) -> None:
        batch = report.batch
        if report.lost:
            error = self.backends[batch.device].lost
            assert error is not None
            self.engine.tell(p.Lost(batch.device, error))
        if self.tables.recording is not None and batch.traced:
            self.tables.recording.completed(report, self.engine.devices[batch.device].ledger.held)
        self.engine.tell(p.Completed(batch.device, batch.express, report.ended - report.started, report.lost))

    def complete(self, ticket: Ticket) -> None:
        """On the driver's thread: settle a ticket that stands for no node."""
        ticket._state = True
        self.tables.waiters.settled(ticket)

    def is_needed_here(self) -> bool:
        return False

    def has_pending(self, scope: ScopeState) -> bool:
        found = self.engine.flow.scopes.get(scope)
        return bool(found and found.own)

    def check_may_wait(self) -> None:
        step = current_step.get()
        if step is not None and step._runner is self and getattr(step._payload, "running", False):
            raise UsageError(
                f"{step._node} waits for its own scheduler, which could wait for it in turn: "
                "pass the event to host() as an argument instead"
            )

    def see(self, failure: Failure) -> None:
        if not failure.seen:
            self.put(failure)
            failure.seen = True

    def explain(self, ticket: Ticket) -> str:
        """The rest of a sentence that begins with "It"."""
        with self.lock:
            id = getattr(ticket, "_id", 0)
            found = obstacles(self.engine.flow, id)
            if not found or found[0].first <= id < found[0].stop:
                return state(found[0]) if found else "waits for its turn"
            reasons = [
                f"{each.node(min(each.next, each.stop - 1))}, which {state(each)}" for each in found[:5]
            ]
        return "waits for " + "; ".join(reasons + [f"and {len(found) - 5} more"] * (len(found) > 5))

    def stats(self) -> Stats:
        with self.lock:
            each = [
                Stats(
                    kernels_executed=device.kernels_executed,
                    cache_hits=max(device.kernels_executed - device.compiles, 0),
                    cache_misses=device.compiles,
                    total_execution_time=device.busy_seconds,
                    total_data_transferred=device.bytes_transferred,
                    memory_allocations=device.allocations,
                    buffer_reuse_count=device.reuses,
                    submissions=device.submissions,
                    device_bytes=device.ledger.held,
                    peak_device_bytes=device.ledger.peak,
                    spilled_bytes=device.spilled_bytes,
                    device=str(backend.adapter),
                    executor=backend.executor,
                )
                for device, backend in zip(self.engine.devices, self.backends, strict=True)
            ]
            peak = self.tables.peak_bytes + sum(backend.overhead for backend in self.backends)
        counters = [field.name for field in dataclasses.fields(Stats) if field.type in (int, float)]
        totals = {name: sum(getattr(stats, name) for stats in each) for name in counters}
        names, executor = ", ".join(stats.device for stats in each), max(stats.executor for stats in each)
        return Stats(
            **totals | {"peak_device_bytes": peak}, device=names, devices=tuple(each), executor=executor
        )

    def memory(self) -> Memory:
        with self.lock:
            contents = self.engine.contents
            storages = [storage for scope in list(self.scopes) for storage in list(scope.storages)]
            storages += [
                *contents.backups,
                *(each for device in self.engine.devices for each in device.resident),
            ]
            live = [
                LiveBuffer.of(storage, tuple(device.index for device in contents.holders(storage)))
                for storage in dict.fromkeys(storages)
                if not (storage.owner.closed or self.stopped)
            ]
        return Memory(sorted(live, key=lambda buffer: -buffer.nbytes))
