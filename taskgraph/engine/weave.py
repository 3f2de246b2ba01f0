"""Lays out a wave: which copies go beside which kernels."""

import math

from taskgraph.engine.batches import BESIDE, Operation

_SHARE_ALIGNMENT = 1 << 16


def weave(kernels: list[Operation], long: list[int], copies: list[Operation]) -> list[Operation]:
    """Put an equal share of the copies before each long kernel.

    A kernel that depends on the one before it waits for all copies in front of it too, so one
    kernel of a chain can hide only its own share.
    """
    shares: dict[int, list[Operation]] = {index: [] for index in long}
    places = list(shares)
    for use in ("upload", "download"):
        moves = [move for move in copies if use in (move[2].use, move[4].use)]
        share, placed = _aligned(sum(move[-1] for move in moves) / len(places)), 0
        for _, tag, source, source_start, target, start, nbytes in moves:
            done = 0
            while done < nbytes:
                part = min(nbytes - done, _aligned(share - placed % share))
                beside = BESIDE, tag, source, source_start + done, target, start + done, part
                shares[places[min(placed // share, len(places) - 1)]].append(beside)
                done, placed = done + part, placed + part
    return [each for index, kernel in enumerate(kernels) for each in (*shares.get(index, ()), kernel)]


def _aligned(nbytes: float) -> int:
    return math.ceil(nbytes / _SHARE_ALIGNMENT) * _SHARE_ALIGNMENT
