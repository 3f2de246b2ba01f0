import re

from tests.wgsl.conformance import constants, control, conversions, floats, integers, memory

TOPICS = (integers, floats, conversions, constants, control, memory)


def all_cases(pattern=""):
    """The cases whose topic or name the regular expression is found in."""
    for topic in TOPICS:
        for case in topic.cases():
            case.name = f"{topic.__name__.rpartition('.')[2]}: {case.name}"
            if re.search(pattern, case.name):
                yield case
