"""What other threads send to the driver, besides tickets, abandoned storages and seen failures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from taskgraph.driver.loops import Loop
from taskgraph.driver.tickets import Ticket
from taskgraph.engine.failures import Failure
from taskgraph.graph.buffers import Storage
from taskgraph.graph.nodes import Node
from taskgraph.host.forms import Region


@dataclass(slots=True)
class Running:
    """The nodes of a graph's run, which `ticket` ends. The mappings go by position."""

    ticket: Ticket
    nodes: list[Node]
    after: Mapping[int, Sequence[int]]
    dying: Mapping[int, list[Storage]]
    tickets: Mapping[int, Ticket]


@dataclass(slots=True)
class Joining:
    """A wait or a user event, which is no work of its own."""

    ticket: Ticket


@dataclass(slots=True)
class Snapshot:
    """Sent before an array is copied, and again with the upload's ticket afterwards.

    The copy is right only if no node that writes the array was pending before it began.
    """

    region: Region
    is_stale: bool = False
    upload: tuple[Ticket, Any] | None = None
    read: bool = False


@dataclass(slots=True)
class Ended:
    """A function has returned, or the user has completed an event."""

    ticket: Ticket
    result: Any = None
    failure: Failure | None = None
    kept: bool = False
    """The function still holds its view of staging."""
    started: float = 0.0
    ended: float = 0.0
    claim: object = field(default_factory=object)
    """Tells it from other attempts to complete the same event."""


@dataclass(slots=True, eq=False)
class Waiter:
    ticket: Ticket
    wake: Any
    """A doorbell, or a function to call: on `loop` if there is one, and else on the driver's thread."""
    loop: Loop | None = None
    borrows: bool = False
    """It has a buffer on loan, which it cannot return meanwhile."""


@dataclass(slots=True)
class Do:
    """Call this on the driver's thread, after all that was sent before."""

    function: Callable[[], object]
