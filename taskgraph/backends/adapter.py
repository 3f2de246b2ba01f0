"""What there is to know about a device before it is opened."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Adapter:
    """A GPU, or a program that stands in for one, as `devices()` lists it. Pass it to `Scheduler`."""

    name: str
    kind: Literal["discrete", "integrated", "software"]
    backend: str
    features: frozenset[str] = field(repr=False)
    limits: Mapping[str, int] = field(repr=False, hash=False)
    index: int = field(default=0, repr=False)
    """Its place in `devices()`, which tells equal cards apart."""

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}, {self.backend})"
