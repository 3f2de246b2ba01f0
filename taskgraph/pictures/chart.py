"""What a timeline shows, as plain data. Times are in seconds."""

from collections.abc import Sequence
from typing import NamedTuple


class Block(NamedTuple):
    started: float
    ended: float
    lane: int
    solid: bool
    failed: bool
    label: str
    details: Sequence[str]
    """The lines shown on hover."""


class Row(NamedTuple):
    name: str
    stage: str
    blocks: Sequence[Block]


class Level(NamedTuple):
    """A device's bytes from `time` until its next level."""

    time: float
    held: int
    buffers: int


class Chart(NamedTuple):
    title: str
    begin: float
    length: float
    rows: Sequence[Row]
    memory: Sequence[Sequence[Level]]
    """A curve for each device."""
    memory_limit: int | None
    solid_means: str | None
    """For the legend, as is `pale_means`. None leaves the entry out."""
    pale_means: str | None
