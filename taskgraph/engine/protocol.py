"""All that the engine is told, and all that it asks for.

Both are plain data. A node is named by its id, which counts declarations from 1. A host array is a
`Region`. The arrays, functions and wgpu objects themselves stay outside.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from taskgraph.engine.batches import Batch, Block
from taskgraph.engine.failures import Failure
from taskgraph.graph.buffers import Owner, Storage
from taskgraph.graph.launches import Shader
from taskgraph.graph.nodes import Grid, Node
from taskgraph.host.forms import Region

Tracing = Literal["", "together", "per kernel"]
Note = Literal["follows", "short", "fed", "spill", "restore", "move", "hold", "release"]


@dataclass(slots=True)
class Declare:
    """Consecutive nodes of one scope."""

    owner: Owner
    first: int
    nodes: list[Node]
    after: dict[int, Sequence[int | Failure]]
    """By id: the unfinished nodes that it was declared after, and the failures of the finished ones."""
    releases: dict[int, list[Storage]]
    """By id: the buffers whose last handle went after that node."""
    tracing: Tracing = ""


@dataclass(slots=True)
class Abandon:
    """Nothing more will be declared on these buffers."""

    storages: Sequence[Storage]


@dataclass(slots=True)
class Completed:
    """The oldest batch of a line has ended, and its staging is drained."""

    device: int
    express: bool
    seconds: float
    lost: bool = False


@dataclass(slots=True)
class Changed:
    """An upload's source no longer matches its sample. Its batch waits until that node is skipped."""

    id: int


@dataclass(slots=True)
class Lost:
    device: int
    error: Exception


@dataclass(slots=True)
class Compiled:
    device: int
    key: str
    error: Exception | None


@dataclass(slots=True)
class Returned:
    """A function has ended, or the user has completed an event."""

    id: int
    failure: Failure | None = None
    region: Region | None = None
    """The result if it is an array, or what an upload's function filled if that was not its staging."""
    kept: bool = False
    """The function still holds its view of staging."""


@dataclass(slots=True)
class ViewDropped:
    """The view that this node's function kept is gone."""

    id: int


@dataclass(slots=True)
class Seen:
    """The failure was raised to the user, before the node of this id was declared."""

    failure: Failure
    id: int


@dataclass(slots=True)
class Withdrawn:
    """Nothing waits for this join or user event any more."""

    id: int


@dataclass(slots=True)
class Refused:
    """These devices cannot run the kernel."""

    key: str
    devices: frozenset[int]


@dataclass(slots=True)
class Setting:
    name: Literal["tracing", "borrower_waits", "closing"]
    """`borrower_waits`: code that has a buffer on loan is waiting for a node."""
    value: bool


@dataclass(slots=True)
class Quiet:
    """Nothing has happened for the time that `remind` was given, or if `long`, for several seconds."""

    long: bool


Message = (
    Declare | Abandon | Completed | Changed | Lost | Compiled | Returned | ViewDropped
    | Seen | Withdrawn | Refused | Setting | Quiet
)  # fmt: skip


class Outside(Protocol):
    """What the engine asks for. None of these may call it back."""

    def allocate(self, block: Block) -> Exception | None:
        """Returns why the device has no room for it."""

    def adopt(self, block: Block, storage: Storage) -> None: ...

    def destroy(self, block: Block) -> None: ...

    def host_memory(self, nbytes: int) -> Region | None:
        """Bytes that last as long as the region does, if the host has room."""

    def submit(self, batch: Batch) -> None:
        """Answer with `Completed`."""

    def pause(self, device: int) -> tuple[int, int]:
        """Stop submitting and copying. Returns how many ordinary and express batches are submitted."""

    def resume(self, device: int, skipped: list[int]) -> None:
        """Go on, without the copies and the unsubmitted operations of these nodes."""

    def compile(self, device: int, shader: Shader, id: int) -> None:
        """Answer with `Compiled`."""

    def call(self, id: int, data: Block | Region | None, at: int) -> None:
        """Call a node's function, on staging or on host memory if it has any. Answer with `Returned`."""

    def interrupt(self, id: int) -> None:
        """Cancel a step if it is async."""

    def grid(self, id: int, device: int) -> Grid | Exception:
        """The workgroups of an indirect dispatch, or why the device cannot run them."""

    def lend(self, id: int, block: Block) -> None: ...

    def failed(self, id: int, node: Node, owner: Owner, failure: Failure) -> None:
        """The node's event is done, though its arrays may still be in use."""

    def finished(self, start: int, stop: int) -> None:
        """These nodes are done with, and have succeeded unless they have failed."""

    def remind(self, seconds: float) -> None:
        """Answer with `Quiet`, unless something else happens first."""

    def note(self, what: Note, *details: Any) -> None:
        """Something that only a trace wants to know."""
