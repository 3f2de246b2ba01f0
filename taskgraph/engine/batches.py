"""What a device is asked to do: batches of operations on blocks.

Each operation and host copy has a tag. That is the id of its node, or is negative for the engine's own work.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from taskgraph.graph.launches import Launch
from taskgraph.graph.nodes import Grid
from taskgraph.host.forms import Region

Use = Literal["buffer", "upload", "download"]


@dataclass(slots=True, eq=False)
class Block:
    """One allocation on a device."""

    device: int
    use: Use
    size: int
    batch: "Batch | None" = None
    """The latest to use it."""
    used: int = 0
    written: int = 0
    """The numbers of the latest ordinary batches to use it, and to write it."""
    downloading: "Batch | None" = None
    """The batch that has yet to fix when it downloads from it."""
    idle_since: int = 0


Span = Block | tuple[Block, int, int]
"""What a kernel binds: a whole block, or a block with the start and the end of some of its bytes."""
Dispatch = tuple[int, Launch, tuple[Span, ...], Grid, Sequence[Any]]
"""A tag, a launch, its buffers, its workgroups and its values."""


def bounds(span: Span) -> tuple[Block, int, int]:
    return (span, 0, span.size) if isinstance(span, Block) else span


@dataclass(slots=True)
class Move:
    tag: int
    source: Block
    source_start: int
    target: Block
    start: int
    nbytes: int
    beside: bool = False
    """Let it run beside the kernel that comes next."""


@dataclass(slots=True)
class Paint:
    tag: int
    target: Block
    start: int
    nbytes: int
    pattern: bytes


Operation = Dispatch | Move | Paint
HostCopy = tuple[int, Block, int, Region, int, int]
"""A tag, staging and an offset in it, a host array and an offset in its packed bytes, and a length."""


def tag_of(operation: Operation) -> int:
    return operation[0] if isinstance(operation, tuple) else operation.tag


@dataclass(slots=True, eq=False)
class Batch:
    """One submission: fill staging, run the operations, drain staging.

    An ordinary batch follows all that were posted before it. An express one follows the earlier express
    ones, and the ordinary ones only up to the number `follows`.
    """

    device: int
    express: bool
    number: int
    """Counts the batches of its line, from 1."""
    traced: bool = False
    follows: int = 0
    is_empty: bool = False
    finished: bool = False
    lost: bool = False
    staging: list[Block] = field(default_factory=list)
    fills: list[HostCopy] = field(default_factory=list)
    checks: list[tuple[int, Region]] = field(default_factory=list)
    """Sources that must still match their samples once they are read."""
    operations: list[Operation] = field(default_factory=list)
    """A backend may drop them, unless the batch is traced."""
    drains: list[HostCopy] = field(default_factory=list)
