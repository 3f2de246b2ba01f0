"""Cuts flat buffers into pieces that one binding can hold."""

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
    if count <= (most := capacity(itemsize)):
        return [(0, count)]
    step = max(most // multiple, 1) * multiple
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def piece(buffer: Buffer, start: int, stop: int) -> Buffer:
    return buffer if not start and stop >= len(buffer) else buffer[start:stop]


def window(buffer: Buffer, start: int, stop: int) -> tuple[Buffer, int]:
    """A piece around any run of elements, up to `2 * ALIGNED` longer, and where they begin in it."""
    skipped = start % ALIGNED
    return piece(buffer, start - skipped, stop + -stop % ALIGNED), skipped
