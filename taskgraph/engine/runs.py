"""A copy between two layouts, as equal runs of bytes."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from taskgraph.graph.layouts import Layout


class Axis(NamedTuple):
    length: int
    source_stride: int
    target_stride: int


class Runs(NamedTuple):
    """`width` bytes at the offsets `source` and `target`, repeated along each axis."""

    source: int
    target: int
    width: int
    axes: tuple[Axis, ...] = ()

    @classmethod
    @lru_cache(maxsize=256)
    def between(cls, source: int, read: Layout, target: int, written: Layout) -> "Runs":
        """The layouts have one shape. The runs are as wide, and the axes as few, as they can be."""
        width, axes = read.itemsize, list[Axis]()
        for length, across, along in reversed(
            list(zip(read.shape, read.strides, written.strides, strict=True))
        ):
            if length == 1:
                continue
            if not axes and across == along == width:
                width *= length
            elif axes and (across, along) == (axes[0][0] * axes[0][1], axes[0][0] * axes[0][2]):
                axes[0] = axes[0]._replace(length=axes[0].length * length)
            else:
                axes.insert(0, Axis(length, across, along))
        return cls(source, target, width, tuple(axes))

    @property
    def nbytes(self) -> int:
        return self.width * math.prod(axis.length for axis in self.axes)

    @property
    def source_reach(self) -> int:
        return self.width + sum((axis.length - 1) * axis.source_stride for axis in self.axes)

    @property
    def target_reach(self) -> int:
        return self.width + sum((axis.length - 1) * axis.target_stride for axis in self.axes)

    def cut(self, fits: Callable[["Runs"], bool]) -> Iterator["Runs"]:
        """Halve it until each piece fits. The pieces come in C order."""
        if fits(self):
            yield self
        elif not self.axes:
            half = (self.width // 2 + 3) & ~3
            yield from self._replace(width=half).cut(fits)
            yield from Runs(self.source + half, self.target + half, self.width - half).cut(fits)
        else:
            (length, across, along), *inner = self.axes
            for first, count in (0, length // 2), (length // 2, length - length // 2):
                axes = [Axis(count, across, along)] * (count > 1) + inner
                start, end = self.source + first * across, self.target + first * along
                yield from Runs(start, end, self.width, tuple(axes)).cut(fits)

    def packing(self) -> "Runs":
        """From its source to the start of another block, without gaps."""
        strides = Layout.packed(tuple(axis.length for axis in self.axes), self.width).strides
        axes = (axis._replace(target_stride=stride) for axis, stride in zip(self.axes, strides, strict=True))
        return Runs(self.source, 0, self.width, tuple(axes))

    def unpacking(self) -> "Runs":
        """From there to its target."""
        return self.reverse().packing().reverse()

    def reverse(self) -> "Runs":
        axes = (Axis(length, along, across) for length, across, along in self.axes)
        return Runs(self.target, self.source, self.width, tuple(axes))
