"""A kernel as plain data, for the engine and the backends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from taskgraph.errors import UsageError
from taskgraph.graph.buffers import Access, Input
from taskgraph.wgsl import Binding, Interface

Values = tuple[bytes | Input, ...]
"""For each binding that takes a value: its packed bytes or, in a graph, what each run supplies."""


@dataclass(frozen=True, eq=False, slots=True)
class Shader:
    key: str
    """Equal for kernels that can share a pipeline."""
    name: str
    filename: str
    interface: Interface
    used: tuple[Binding, ...]
    bounded_loops: bool


class Launch:
    """A shader, and which of its bindings take a buffer and which a value."""

    __slots__ = ("buffers", "grids", "key", "recipe", "shader", "values")

    def __init__(self, shader: Shader, uniforms: tuple[str, ...], recipe: Any) -> None:
        self.shader, self.key = shader, shader.key
        self.grids: dict[int, tuple[tuple[int, int, int], int, int]] = {}
        """By a number of threads: the grid, its workgroups and its widest axis. A loop's nodes share them."""
        self.recipe = recipe
        """What the kernel is pickled as."""
        self.buffers = [b for b in shader.used if b.space == "storage" or b.name in uniforms]
        """In the order of a node's accesses."""
        self.values = [binding for binding in shader.used if binding not in self.buffers]

    def check_aliases(self, accesses: Sequence[Access]) -> None:
        """wgpu lets a dispatch write a buffer through one binding only if no other reads it."""
        bound = list(zip(self.buffers, accesses, strict=True))
        for position, (first, one) in enumerate(bound):
            for second, other in bound[:position]:
                if one.storage is not other.storage or not (first.writes or second.writes):
                    continue
                apart = (one.stop <= other.start or other.stop <= one.start) and one.storage.shape
                if first.writes != second.writes or not apart:
                    raise UsageError(
                        f"kernel {self.shader.name!r} gets the same buffer as {second.name!r} and as "
                        f"{first.name!r}, and writes it: use two buffers, or one read_write binding"
                    )
