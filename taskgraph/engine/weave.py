"""Lays out a batch's long kernels: which share a pass, and which copies go beside them."""

import math
from bisect import bisect_right
from itertools import accumulate

from taskgraph.engine.batches import BESIDE, NEW_PASS, Block, Operation, bounds

_SHARE_ALIGNMENT = 1 << 16


def weave(work: list[Operation], long: list[int], copies: list[Operation]) -> list[Operation]:
    """Start a pass at each group of long kernels, with the group's share of the copies in front.

    A barrier in a pass waits for all before it, copies too, so one link of a chain can hide only its own
    share. Those for a pass's first use of a buffer come at its start, so a group runs side by side.
    """
    groups = _groups(work, long)
    shares: dict[int, list[Operation]] = {first: [] for first in groups}
    places = list(shares.values())
    for use in ("upload", "download"):
        moves = [move for move in copies if use in (move[2].use, move[4].use)]
        total, placed = sum(move[-1] for move in moves), 0
        ends = [_aligned(total * kernels / len(long)) for kernels in accumulate(groups.values())]
        for _, tag, source, source_start, target, start, nbytes in moves:
            done = 0
            while done < nbytes:
                group = bisect_right(ends, placed)
                part = min(nbytes - done, _aligned(ends[group] - placed))
                places[group].append((BESIDE, tag, source, source_start + done, target, start + done, part))
                done, placed = done + part, placed + part
    starts = {first: [(NEW_PASS, 0), *share] for first, share in shares.items() if share or groups[first] > 1}
    return [each for index, operation in enumerate(work) for each in (*starts.get(index, ()), operation)]


def _groups(work: list[Operation], long: list[int]) -> dict[int, int]:
    """Consecutive long kernels that need no barrier between them: how many, by the index of the first."""
    groups: dict[int, int] = {}
    is_written: dict[Block, bool] = {}
    first = 0
    for index in long:
        _, _, launch, spans, *_ = work[index]
        uses = [(bounds(span)[0], each.writes) for span, each in zip(spans, launch.buffers, strict=False)]
        depends = any(block in is_written and (writes or is_written[block]) for block, writes in uses)
        if depends or not groups or index != first + groups[first]:
            first, groups[index], is_written = index, 0, {}
        groups[first] += 1
        is_written.update(uses)
    return groups


def _aligned(nbytes: float) -> int:
    return math.ceil(nbytes / _SHARE_ALIGNMENT) * _SHARE_ALIGNMENT
