from dataclasses import replace

import pytest

from tests.wgsl.conformance.cases import exact, family
from tests.wgsl.conformance.runner import describe, is_bad, run, summarise
from tests.wgsl.conformance.topics import all_cases


@pytest.mark.parametrize(
    "adapter", [pytest.param(None, id="best"), pytest.param("opengl", marks=pytest.mark.mesa)]
)
def test_kernels_compute_what_the_specification_says(adapter):
    outcomes = list(run(all_cases(), adapter))
    if bad := [describe(outcome) for outcome in outcomes if is_bad(outcome)]:
        pytest.fail("\n".join([summarise(outcomes), *bad]), pytrace=False)


def test_the_runner_finds_the_bad_cases_in_a_shader():
    (case,) = family("a + 1", "T -> T", exact(lambda a: a + 1), ["u32"], widths=[1])
    cases = [
        case,
        replace(case, body="return select(a + 1, 0, a == 7);"),
        replace(case, body="return missing;", may_refuse="exp"),
        replace(case, body="return missing;", name="allowed", may_refuse="missing"),
    ]
    outcomes = list(run(cases))
    assert [outcome.verdict for outcome in outcomes] == ["right", "wrong", "wrong", "refused"]
    assert outcomes[1].detail.endswith("(7) is 0, not 8")
