"""Random programs compute on a device what the specification says."""

import pytest

import taskgraph as tg
from taskgraph.wgsl.evaluate import Evaluator
from taskgraph.wgsl.parse_module import parse
from taskgraph.wgsl.source import Source
from taskgraph.wgsl.terms import Terms
from tests.wgsl.random_programs import program
from tests.wgsl.random_programs.run import mismatches


@pytest.fixture(scope="module", params=["best", pytest.param("opengl", marks=pytest.mark.mesa)])
def scheduler(request):
    with tg.Scheduler() if request.param == "best" else tg.Scheduler(request.param) as scheduler:
        yield scheduler


@pytest.mark.parametrize("seed", range(14))
def test_a_random_program_agrees_with_the_evaluator(scheduler, seed):
    assert not mismatches(scheduler, program(seed))


@pytest.mark.parametrize("seed", range(14, 17))
def test_checking_its_indices_changes_nothing(scheduler, seed):
    assert not mismatches(scheduler, program(seed), checked=True)


@pytest.mark.parametrize("seed", range(17, 23))
def test_the_type_of_every_expression_is_known(seed):
    """A mend would pass over one that is not."""
    module = parse(Source.of(program(seed).source, "random"))
    for declaration in module.declarations.values():
        terms = Terms(module, Evaluator(module, {}), declaration).by_step.values()
        operands = [each for term in terms for each in term.arguments]
        assert [each.step for each in operands if each.type is None] == []


def test_a_seed_always_gives_the_same_program():
    assert program(0).source == program(0).source != program(1).source
