"""Scopes that wait for the same thing: the highest rank first, and within a rank first come first served."""

import itertools
from collections import OrderedDict

from taskgraph.engine.segments import Scope


class Queue(dict[Scope, int]):
    """Maps each scope to the rank with which it joined."""

    def __init__(self) -> None:
        self.by_rank: dict[int, OrderedDict[Scope, int]] = {}
        self._tickets = itertools.count()

    def add(self, scope: Scope) -> None:
        rank = self[scope] = scope.rank
        if rank not in self.by_rank:
            self.by_rank[rank] = OrderedDict()
        self.by_rank[rank][scope] = next(self._tickets)

    def remove(self, scope: Scope) -> None:
        del (alike := self.by_rank[rank := self.pop(scope)])[scope]
        if not alike:
            del self.by_rank[rank]

    def move_to_end(self, scope: Scope) -> None:
        alike = self.by_rank[self[scope]]
        alike.move_to_end(scope)
        alike[scope] = next(self._tickets)

    def first(self) -> Scope:
        return next(iter(self.by_rank[max(self.by_rank)]))

    def in_order(self) -> list[Scope]:
        return [scope for rank in sorted(self.by_rank, reverse=True) for scope in self.by_rank[rank]]

    def longest_below(self, rank: int) -> Scope | None:
        """Of the scopes with a lower rank, the one that has waited longest."""
        heads = [next(iter(alike.items())) for each, alike in self.by_rank.items() if each < rank]
        return min(heads, key=lambda head: head[1])[0] if heads else None

    def has_ahead(self, scope: Scope, rank: int, only_equals: bool) -> bool:
        """Whether another scope would go before this one."""
        if not only_equals and self and max(self.by_rank) > rank:
            return True
        return next(iter(self.by_rank.get(rank, ())), scope) is not scope
