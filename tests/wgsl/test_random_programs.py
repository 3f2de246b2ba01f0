"""Random programs compute on a device what the specification says."""

import pytest

import taskgraph as tg
from tests.wgsl.random_programs import program
from tests.wgsl.random_programs.run import mismatches


@pytest.fixture(scope="module", params=["best", pytest.param("opengl", marks=pytest.mark.mesa)])
def scheduler(request):
    with tg.Scheduler() if request.param == "best" else tg.Scheduler(request.param) as scheduler:
        yield scheduler


@pytest.mark.parametrize("seed", range(14))
def test_a_random_program_agrees_with_the_evaluator(scheduler, seed):
    assert not mismatches(scheduler, program(seed))


def test_a_seed_always_gives_the_same_program():
    assert program(0).source == program(0).source != program(1).source
