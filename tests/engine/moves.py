"""Counts the moves that segments take through the table of states."""

import collections
import contextlib
from unittest import mock

from taskgraph.engine.states import TRANSITIONS


@contextlib.contextmanager
def counted_moves():
    """Gives a counter of (state, move)."""
    taken = collections.Counter()

    class Row(dict):
        def __getitem__(self, move):
            target = super().__getitem__(move)
            taken[self.state, move] += 1
            return target

    rows = {state: Row(moves) for state, moves in TRANSITIONS.items()}
    for state, row in rows.items():
        row.state = state
    with mock.patch.dict(TRANSITIONS, rows):
        yield taken
