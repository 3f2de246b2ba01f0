"""Lets the smaller tiles at an array's ends use the same blocks of device memory as the others.

The pool matches sizes exactly. With other sizes, each such tile would wait for the device to finish, and
then have the blocks destroyed and made anew.
"""

from typing import Any

from taskgraph.graph.buffers import Storage


class BlockSizes:
    """The first tile is the largest. Buffers correspond if they are the same line's, and come in turn."""

    def __init__(self) -> None:
        self._of_the_first: dict[tuple[Any, ...], int] = {}
        self._seen: dict[tuple[Any, ...], int] = {}
        self._tiles = 0

    def begin_tile(self) -> None:
        self._seen.clear()
        self._tiles += 1

    def spare_for(self, storage: Storage) -> int:
        kind = storage.origin, storage.dtype
        self._seen[kind] = turn = self._seen.get(kind, 0) + 1
        if self._tiles == 1:
            self._of_the_first[kind, turn] = storage.nbytes
        return max(self._of_the_first.get((kind, turn), 0) - storage.nbytes, 0) if storage.nbytes else 0
