"""Which long kernels share a pass, and where a wave's copies go."""

import random

import pytest

from taskgraph.engine.batches import BESIDE, KERNEL, MOVE, NEW_PASS, Block
from taskgraph.engine.weave import weave
from taskgraph.graph.kernels import launch_of
from taskgraph.units import MiB
from tests.engine.programs import mix

BLOCKS = {name: Block(0, "buffer", 16 * MiB) for name in "abcdef"}
UP, DOWN = Block(0, "upload", 16 * MiB), Block(0, "download", 16 * MiB)


def kernels(text):
    """Each word reads its first letter and writes its second. One in capitals is short."""
    words = text.split()
    work = [(KERNEL, word, launch_of(mix, ()), tuple(map(BLOCKS.get, word.lower()))) for word in words]
    return work, [index for index, word in enumerate(words) if word.islower()]


def outline(operations):
    marks = {NEW_PASS: "|", BESIDE: "copy"}
    return " ".join(marks.get(code, tag) for code, tag, *_ in operations)


@pytest.mark.parametrize(
    "expected",
    ["| ab ac ad", "| ab ac | ab ac", "ab bc cd", "ab | bc bd", "ab | ca de", "| ab ac EF | ad ae"],
)
def test_independent_kernels_start_a_pass_and_a_chain_does_not(expected):
    assert outline(weave(*kernels(expected.replace("|", "")), [])) == expected


def test_each_group_gets_a_share_of_the_copies_by_its_length():
    woven = weave(*kernels("ab ac ad bc"), [(MOVE, 0, UP, 0, BLOCKS["f"], 0, 4 * MiB)])
    assert outline(woven) == "| copy ab ac ad | copy bc"
    assert [each[-1] for each in woven if each[0] == BESIDE] == [3 * MiB, MiB]


@pytest.mark.parametrize("seed", range(20))
def test_each_byte_is_copied_once_and_the_kernels_keep_their_order(seed):
    chance = random.Random(seed)
    work, long = kernels(" ".join("".join(chance.sample("abcd", 2)) for _ in range(chance.randint(1, 12))))
    routes = [chance.choice([(UP, BLOCKS["e"]), (BLOCKS["f"], DOWN)]) for _ in range(4)]
    copies = [
        (MOVE, tag, source, 256, target, 512, 4 * chance.randint(1, 200_000))
        for tag, (source, target) in enumerate(routes)
    ]
    woven = weave(work, long, copies)
    assert [each for each in woven if each[0] == KERNEL] == work
    for _, tag, source, _, target, _, nbytes in copies:
        done = 0
        for part in (each for each in woven if each[:2] == (BESIDE, tag)):
            assert part[2:6] == (source, 256 + done, target, 512 + done)
            done += part[6]
        assert done == nbytes
