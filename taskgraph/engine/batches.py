"""What a device is asked to do: batches of operations on blocks.

Each operation and host copy has a tag. That is the id of its node, or is negative for the engine's own work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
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


Span = tuple[Block, int, int]
"""A block, and the start and the end of the bytes that are bound."""
Dispatch = tuple[int, Launch, tuple[Span, ...], Grid, Sequence[Any]]
"""A tag, a launch, its buffers, its workgroups and its values."""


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


class Batch:
    """One submission: fill staging, run the operations, drain staging.

    An ordinary batch follows all that were posted before it. An express one follows the earlier express
    ones, and the ordinary ones only up to the number `follows`.
    """

    follows = 0
    traced = False
    is_empty = False
    finished = False
    lost = False

    def __init__(self, device: int, express: bool, number: int) -> None:
        self.device, self.express = device, express
        self.number = number
        """Counts the batches of its line, from 1."""
        self.staging: list[Block] = []
        self.fills: list[HostCopy] = []
        self.checks: list[tuple[int, Region]] = []
        """Sources that must still match their samples once they are read."""
        self.operations: list[Operation] = []
        """A backend may drop them, unless the batch is traced."""
        self.drains: list[HostCopy] = []

    def forget_work(self) -> None:
        """Blocks still refer to a finished batch, which must not keep host memory alive."""
        self.__dict__ = {"finished": True, "lost": self.lost, "number": self.number, "device": self.device}
