"""A stable merge sort.

Workgroups sort tiles, and passes merge those into runs of twice the length, until one fills its piece.
Neighbouring pieces then trade elements until all are in order.
"""

from typing import Any, NamedTuple

import numpy as np

from taskgraph.errors import UsageError
from taskgraph.graph.buffers import Buffer
from taskgraph.graph.kernels import Kernel
from taskgraph.graph.verbs import Verbs
from taskgraph.ops.arguments import as_bits, check, check_one_dimension, contiguous
from taskgraph.ops.casts import narrowed
from taskgraph.ops.elements import THREADS, WIDE, WORKGROUP_BYTES, DType, kernel_for
from taskgraph.ops.pieces import cut, piece


def sort(scope: Verbs[Any], x: Buffer) -> Buffer:
    """A new buffer with the elements of a buffer of one dimension in order. Stable, with NaNs last."""
    check("sort", scope, x=x)
    check_one_dimension("sort", "x", x)
    runs = _Sorter(scope, x.dtype, has_indices=False).sorted(contiguous(scope, x))
    return narrowed(scope, _joined(scope, [run.values for run in runs]), x.dtype)


def argsort(scope: Verbs[Any], x: Buffer) -> Buffer:
    """A new buffer with the `uint32` indices that put `x` in the order of `sort`."""
    check("argsort", scope, x=x)
    check_one_dimension("argsort", "x", x)
    if len(x) > 2**32:
        raise UsageError(f"argsort gives uint32, which cannot index {len(x):,} elements")
    runs = _Sorter(scope, x.dtype, has_indices=True).sorted(contiguous(scope, x))
    return _joined(scope, [run.indices for run in runs if run.indices])


class _Run(NamedTuple):
    """Elements that one binding holds."""

    values: Buffer
    bits: Buffer
    indices: Buffer | None

    @property
    def length(self) -> int:
        return len(self.values)


class _Sorter:
    def __init__(self, scope: Verbs[Any], dtype: DType, has_indices: bool) -> None:
        self._scope, self._dtype, self._has_indices = scope, WIDE[dtype], has_indices
        room = WORKGROUP_BYTES // (THREADS * (self._dtype.itemsize + 4 * has_indices))
        self._per_thread = (room - 1) | 1  # an odd number avoids bank conflicts
        self._tile = THREADS * self._per_thread
        self._sort_tiles = self._kernel("sort_tiles", dtype)
        self._split, self._merge = self._kernel("split", self._dtype), self._kernel("merge", self._dtype)
        self._spares: list[_Run] = []
        """Using one again saves zeroing a new one."""

    def sorted(self, x: Buffer) -> list[_Run]:
        pieces = cut(len(x), self._dtype.itemsize)
        splits = self._scope.buffer(pieces[0][1] // self._tile + 2, np.uint32)
        runs = [self._sorted_piece(piece(x, start, stop), start, splits) for start, stop in pieces]
        # An odd-even transposition sort, which is stable since only neighbours trade.
        for turn in range(len(runs)):
            for i in range(turn % 2, len(runs) - 1, 2):
                runs[i : i + 2] = self._traded(runs[i], runs[i + 1], splits)
        return runs

    def _sorted_piece(self, x: Buffer, first_index: int, splits: Buffer) -> _Run:
        run = self._new_run(len(x))
        call = self._sort_tiles(
            x=as_bits(x), out=run.bits, out_indices=run.indices, part=(len(x), first_index)
        )
        self._scope.compute(call, workgroups=-(-len(x) // self._tile))
        width = self._tile
        while width < run.length:
            merged = self._merged(run, run, splits, run.length, width, gap=width, skipped=0)
            self._spares.append(run)
            run, width = merged, 2 * width
        return run

    def _traded(self, left: _Run, right: _Run, splits: Buffer) -> list[_Run]:
        """Runs of the same lengths, with the lesser elements in the first."""
        lesser = self._merged(left, right, splits, left.length, left.length, gap=0, skipped=0)
        greater = self._merged(left, right, splits, right.length, left.length, gap=0, skipped=left.length)
        self._spares += left, right
        return [lesser, greater]

    def _merged(
        self, left: _Run, right: _Run, splits: Buffer, count: int, width: int, gap: int, skipped: int
    ) -> _Run:
        """See `Job` in sorting.wgsl."""
        out, tiles = self._new_run(count), -(-count // self._tile)
        job = left.length, right.length, width, gap, skipped, count
        both = {"left": left.bits, "right": right.bits, "job": job}
        self._scope.compute(self._split(**both, new_splits=splits), threads=tiles + 1)
        indices = {"left_indices": left.indices, "right_indices": right.indices, "out_indices": out.indices}
        self._scope.compute(self._merge(**both, **indices, splits=splits, out=out.bits), workgroups=tiles)
        return out

    def _new_run(self, length: int) -> _Run:
        for position, spare in enumerate(self._spares):
            if spare.length == length:
                return self._spares.pop(position)
        values = self._scope.buffer(length, self._dtype)
        return _Run(
            values, as_bits(values), self._scope.buffer(length, np.uint32) if self._has_indices else None
        )

    def _kernel(self, entry_point: str, dtype: DType) -> Kernel:
        return kernel_for(
            "sorting.wgsl",
            entry_point,
            dtype,
            PER_THREAD=f"{self._per_thread}u",
            HAS_INDICES=self._has_indices,
        )


def _joined(scope: Verbs[Any], parts: list[Buffer]) -> Buffer:
    if len(parts) == 1:
        return parts[0]
    result, start = scope.buffer(sum(map(len, parts)), parts[0].dtype), 0
    for part in parts:
        scope.copy(part, result[start : start + len(part)])
        start += len(part)
    return result
