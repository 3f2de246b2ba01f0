"""Lays out a wave: which copies go beside which kernels."""

from taskgraph.engine.batches import Move, Operation

_SHARE_ALIGNMENT = 1 << 16


def weave(kernels: list[Operation], long: list[int], copies: list[Move]) -> list[Operation]:
    """Put an equal share of the copies before each long kernel.

    A kernel that depends on the one before it waits for all copies in front of it too, so one
    kernel of a chain can hide only its own share.
    """
    shares: dict[int, list[Operation]] = {index: [] for index in long}
    places = list(shares)
    for use in ("upload", "download"):
        moves = [move for move in copies if use in (move.source.use, move.target.use)]
        share = -(-sum(move.nbytes for move in moves) // len(places) // _SHARE_ALIGNMENT) * _SHARE_ALIGNMENT
        placed = 0
        for move in moves:
            done = 0
            while done < move.nbytes:
                room = -(-(share - placed % share) // _SHARE_ALIGNMENT) * _SHARE_ALIGNMENT
                part = min(move.nbytes - done, room)
                share_of_it = Move(
                    move.tag,
                    move.source,
                    move.source_start + done,
                    move.target,
                    move.start + done,
                    part,
                    True,
                )
                shares[places[min(placed // share, len(places) - 1)]].append(share_of_it)
                done, placed = done + part, placed + part
    woven: list[Operation] = []
    for index, kernel in enumerate(kernels):
        woven += [*shares.get(index, ()), kernel]
    return woven
