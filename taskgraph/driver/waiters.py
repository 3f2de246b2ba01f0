"""Who waits for which node. Only the driver's thread touches this."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from taskgraph.driver.loops import Loop
from taskgraph.graph.nodes import Node

loans: ContextVar[tuple[list[None], ...]] = ContextVar("taskgraph loans", default=())
"""A list for each loan that this thread or task has taken, which is emptied when it ends."""


@dataclass(slots=True, eq=False)
class Waiter:
    node: Node
    wake: Any
    """A doorbell, or a function to call: on `loop` if there is one, and else on the driver's thread."""
    loop: Loop | None = None
    borrows: bool = field(default_factory=lambda: any(loans.get()))
    """It has a buffer on loan, which it cannot return meanwhile."""


class Waiters:
    def __init__(self) -> None:
        self.waiting: dict[Node, dict[Waiter, None]] = {}
        self.borrowers = 0
        self._due: list[Waiter] = []

    def add(self, waiter: Waiter) -> None:
        if waiter.node.outcome:
            self._due.append(waiter)
        else:
            self.waiting.setdefault(waiter.node, {})[waiter] = None
            self.borrowers += waiter.borrows

    def remove(self, waiter: Waiter) -> None:
        if (waiters := self.waiting.get(waiter.node, {})).pop(waiter, True) is None:
            self.borrowers -= waiter.borrows
            if not waiters:
                del self.waiting[waiter.node]

    def settled(self, nodes: Iterable[Node]) -> None:
        for node in filter(self.waiting.__contains__, nodes) if self.waiting else ():
            for waiter in self.waiting.pop(node):
                self.borrowers -= waiter.borrows
                self._due.append(waiter)

    def wake(self) -> list[Any]:
        """Returns the doorbells to ring."""
        doorbells = []
        by_loop: defaultdict[Loop, list[Callable[[], object]]] = defaultdict(list)
        for waiter in self._due:  # which a function may add to
            if waiter.loop is not None:
                by_loop[waiter.loop].append(waiter.wake)
            elif callable(waiter.wake):
                waiter.wake()
            else:
                doorbells.append(waiter.wake)
        self._due.clear()
        for loop, wakes in by_loop.items():
            loop.call_soon(_call_all, wakes)  # once for all, since each wake-up of a loop is a system call
        return doorbells


def _call_all(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()
