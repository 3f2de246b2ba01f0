"""The table of a segment's states is obeyed, and has nothing in it that is never used."""

import contextlib
import itertools

import pytest

from taskgraph.engine.segments import Segment
from taskgraph.engine.states import BLOCKED, FINISHED, TRANSITIONS, State
from tests.engine.moves import counted_moves
from tests.engine.simulated import check_a_program_with_failures

MOVES = sorted({move for moves in TRANSITIONS.values() for move in moves})


def reachable_from(state):
    found = {state}
    for _ in State:
        found |= {target for each in found for target in TRANSITIONS[each].values()}
    return found


def test_every_state_lies_on_a_way_from_the_first_to_the_last():
    assert reachable_from(BLOCKED) == set(State) == set(TRANSITIONS)
    assert all(FINISHED in reachable_from(state) for state in State)
    assert not TRANSITIONS[FINISHED]


@pytest.mark.parametrize("state", State)
def test_a_move_follows_the_table_or_raises_and_changes_nothing(state):
    for move in [*MOVES, "vanish"]:
        segment = Segment.__new__(Segment)
        segment.state = state
        refusal = pytest.raises(RuntimeError, match=f"{state.value} cannot {move}")
        with contextlib.nullcontext() if move in TRANSITIONS[state] else refusal:
            segment.move(move)
        assert segment.state is TRANSITIONS[state].get(move, state)


def test_random_programs_take_every_move_and_finish_every_segment():
    with counted_moves() as taken:
        for seed, devices in itertools.product(range(4), (1, 2)):
            check_a_program_with_failures(seed, devices)
    assert set(taken) == {(state, move) for state, moves in TRANSITIONS.items() for move in moves}
    for state in set(State) - {BLOCKED, FINISHED}:
        entered = sum(count for (source, move), count in taken.items() if TRANSITIONS[source][move] is state)
        assert entered == sum(count for (source, _), count in taken.items() if source is state), state
