"""One device, as the engine sees it: its parts, its counters, and whether it still works."""

from taskgraph.engine.batches import Block
from taskgraph.engine.failures import Failure
from taskgraph.engine.ledger import Ledger
from taskgraph.engine.lines import Line
from taskgraph.engine.protocol import Outside
from taskgraph.engine.segments import Segment
from taskgraph.engine.staging import Staging
from taskgraph.engine.tuning import Tuning
from taskgraph.errors import DeviceLostError, MemoryLimitError
from taskgraph.graph.buffers import Storage

_MOST_POSTED = 512


class Device:
    def __init__(self, index: int, tuning: Tuning, outside: Outside, rates: dict[str, float]) -> None:
        self.index, self.tuning = index, tuning
        self.rates = rates
        """The seconds for a workgroup of each kernel that has run here."""
        self.ledger = Ledger(index, tuning, outside)
        self.staging = Staging(self.ledger, tuning)
        self.ordinary, self.express = (
            Line(self.ledger, self.staging, tuning, outside, express) for express in (False, True)
        )
        self.line = self.ordinary
        """The one that is being added to. The other has posted all that it has."""
        self.awaited = False
        """Something waits for a batch that may not be posted yet."""
        self.resident: dict[Storage, Block] = {}
        self.disowned: list[Block] = []
        """Adopted buffers that have been freed, and that batches may still use."""
        self.compiled: set[str] = set()
        self.compiling: dict[str, list[Segment]] = {}
        self._was_full = None in self.staging.reserve.values()
        self.lost = self.ledger.refusal
        self._loss: Failure | None = None
        self.compiles = self.kernels_executed = self.submissions = 0
        self.allocations = self.reuses = self.bytes_transferred = self.spilled_bytes = 0
        self.busy_seconds = 0.0

    @property
    def is_busy(self) -> bool:
        return self.ordinary.is_busy or self.express.is_busy

    @property
    def is_overloaded(self) -> bool:
        return len(self.ordinary.posted) >= _MOST_POSTED

    @property
    def is_full(self) -> bool:
        """Whether it has enough work for now. What is not yet issued can still be put in a better order."""
        return self.ordinary.seconds >= self.tuning.window_seconds or self.is_overloaded

    def switch(self, line: Line) -> None:
        self.line.flush()
        self.line = line

    def failure(self, segment: Segment, id: int) -> Failure:
        """One loss is one error, however many nodes it takes."""
        if self._loss is None:
            kind, state = (MemoryLimitError, "is full") if self._was_full else (DeviceLostError, "was lost")
            reason = f"failed, because the device {state}: {str(self.lost).splitlines()[-1].strip()}"
            self._loss = Failure(kind, reason, segment.node(id), segment.scope.owner, self.lost)
        return segment.scope.inherit(self._loss, id)
