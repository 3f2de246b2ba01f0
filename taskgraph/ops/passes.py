"""The passes of a reduction.

Each turns every span of elements along the axis into one, until one is left. The order of the additions
depends only on the shape, so a sum is the same on every run.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from taskgraph.graph.buffers import Buffer
from taskgraph.graph.verbs import Verbs
from taskgraph.ops.arguments import as_bits, as_numbers, flat
from taskgraph.ops.elements import THREADS, WIDE, kernel_for
from taskgraph.ops.pieces import ALIGNED, capacity, window

_PER_THREAD = 32
_MOST_COLUMNS = 64  # enough for whole cache lines; the other threads of a workgroup shorten the axis
_FEWEST_ROWS = 4


class Box(NamedTuple):
    """A shape, as the axis to reduce and all those before and after it."""

    outer: int
    length: int
    inner: int


def reduced(scope: Verbs[Any], op: str, inputs: Sequence[Buffer], box: Box, shape: tuple[int, ...]) -> Buffer:
    """The sum, min or max, in the wide dtype, of one flat buffer or of the products of two."""
    outer, length, inner = box
    dtype = WIDE[inputs[0].dtype]
    if not outer * length * inner:
        zeros = scope.buffer(shape, dtype)
        scope.fill(zeros, 0)
        return zeros
    rows = _room(inputs[0]) // inner
    if rows < min(length, _FEWEST_ROWS):
        return _by_columns(scope, op, inputs[0], box, shape)
    span = min(THREADS // _columns(inner) * _PER_THREAD, rows)
    spans = -(-length // span)
    result = scope.buffer(shape if spans == 1 else outer * spans * inner, dtype)
    reduce_spans(scope, op, inputs, box, span, flat(scope, result))
    return result if spans == 1 else reduced(scope, op, [result], Box(outer, spans, inner), shape)


def reduce_spans(
    scope: Verbs[Any], op: str, inputs: Sequence[Buffer], box: Box, span: int, into: Buffer
) -> None:
    """One pass. `into` gets the shape of the box, with one element for each span of its length."""
    kernel = kernel_for(
        "passes.wgsl", "reduce", inputs[0].dtype, IS_SUM=op == "sum", IS_MIN=op == "min", INPUTS=len(inputs)
    )
    bindable = as_numbers if op == "sum" else as_bits
    _, length, inner = box
    columns = _columns(inner)
    lanes = min(_power_of_two(-(-min(span, length) // _PER_THREAD)), THREADS // columns)
    if inner == 1:
        lanes = max(lanes, min(_power_of_two(length) // 8, 32))  # neighbours should read neighbours
    all_spans = -(-length // span)
    for outer, row, (count, rows, _) in _parts(box, span, inputs[0]):
        spans = -(-rows // span)
        start = (outer * length + row) * inner
        bound = {}
        for name, buffer in zip("xy", inputs, strict=False):
            part, skipped = window(buffer, start, start + count * rows * inner)
            bound[name] = bindable(part)
        start = (outer * all_spans + row // span) * inner
        out, out_skipped = window(into, start, start + count * spans * inner)
        job = skipped, out_skipped, count * spans, rows, inner, span, spans, columns, lanes
        workgroups = -(-inner // columns) * -(-count * spans // (THREADS // (columns * lanes)))
        scope.compute(kernel(**bound, out=bindable(out), job=job), workgroups=workgroups)


def _parts(box: Box, span: int, x: Buffer) -> Iterator[tuple[int, int, Box]]:
    """Boxes of whole spans that have room in a binding, each with its outer index and first row."""
    outer, length, inner = box
    room = _room(x)
    if not (length * inner % ALIGNED or span * inner % ALIGNED or min(span, length) == 1):
        room += 2 * ALIGNED  # no window needs a margin
    if step := room // (length * inner):
        for first in range(0, outer, step):
            yield first, 0, Box(min(step, outer - first), length, inner)
        return
    step = max(room // (span * inner), 1) * span
    for first in range(outer):
        for row in range(0, length, step):
            yield first, row, Box(1, min(step, length - row), inner)


def _by_columns(scope: Verbs[Any], op: str, x: Buffer, box: Box, shape: tuple[int, ...]) -> Buffer:
    """For rows so long that a binding holds too few of them."""
    result = scope.buffer(shape, WIDE[x.dtype])
    source, into = x.reshape(*box), result.reshape(box.outer, box.inner)
    step = _room(x) // min(box.length, _FEWEST_ROWS)
    for start in range(0, box.inner, step):
        part, target = source[:, :, start : start + step], into[:, start : start + step]
        scope.copy(reduced(scope, op, [flat(scope, part)], Box(*part.shape), target.shape), target)
    return result


def _room(x: Buffer) -> int:
    """How many of its elements, or of their results, a window holds."""
    return capacity(WIDE[x.dtype].itemsize) - 2 * ALIGNED


def _columns(inner: int) -> int:
    return min(_power_of_two(inner), _MOST_COLUMNS)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
