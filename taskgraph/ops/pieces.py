"""Cuts contiguous buffers into pieces that one binding can hold. Positions count elements, in C order."""

from taskgraph.graph.buffers import Buffer

BINDING_BYTES = 128 << 20
"""Every device can bind this much."""
ALIGNED = 256
"""A piece that starts at a multiple of this many elements is bound in place, whatever its dtype."""


def capacity(itemsize: int) -> int:
    """How many elements one binding holds."""
    return BINDING_BYTES // itemsize


def cut(count: int, itemsize: int, multiple: int = ALIGNED) -> list[tuple[int, int]]:
    """The starts and stops of the pieces. Even no elements make a piece, so that there is a last node."""
    if count <= (most := BINDING_BYTES // itemsize):
        return [(0, count)]
    step = max(most // multiple, 1) * multiple
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def piece(buffer: Buffer, start: int, stop: int) -> Buffer:
    """A kernel takes any shape as a flat array, so the whole needs no view."""
    if not start and stop >= buffer.size:
        return buffer
    return (buffer if buffer.ndim == 1 else buffer.reshape(-1))[start:stop]


def window(buffer: Buffer, start: int, stop: int, most: int) -> tuple[list[Buffer], int]:
    """Pieces of up to `most` around any run of elements, and where the run begins in the first.

    They hold up to `2 * ALIGNED` elements besides.
    """
    if (size := buffer.size) <= most:
        return [buffer], start
    skipped, stop = start % ALIGNED, min(stop + -stop % ALIGNED, size)
    flat = buffer if buffer.ndim == 1 else buffer.reshape(-1)
    return [flat[first : min(first + most, stop)] for first in range(start - skipped, stop, most)], skipped
