"""Counts work, so that a few lines cannot ask for an endless amount of it."""

from taskgraph.wgsl.source import File


class Budget:
    def __init__(self, limit: int, problem: str) -> None:
        """`problem` is the message, with {} in place of the limit."""
        self._left = limit
        self._problem = problem.format(f"{limit:,}")

    def spend(self, amount: int, file: File, offset: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise file.error(offset, self._problem)
