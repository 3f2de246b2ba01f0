"""Every byte that one device holds: buffers, staging and the pool of idle blocks.

A block is counted from before it is made until it is destroyed, which is only after the last batch that
used it has finished. Handing it to a new user needs no such wait, since batches keep their order.
"""

from collections import defaultdict, deque

from taskgraph.engine.batches import Block, Use
from taskgraph.engine.protocol import Outside
from taskgraph.engine.tuning import Tuning
from taskgraph.units import RESERVE

_LONG_IDLE = 128  # batches


class Ledger:
    def __init__(self, device: int, tuning: Tuning, outside: Outside, of_all_devices: list["Ledger"]) -> None:
        self.device, self._outside, self._all = device, outside, of_all_devices
        self.limit = self.ceiling = tuning.limit
        """The ceiling is the limit, or less after the device has refused an allocation."""
        self.refusal: Exception | None = None
        self.held = self.peak = self.peak_of_all = self._overhead = tuning.overhead
        self.bytes = {"buffer": 0, "upload": 0, "download": 0}
        self.live = 0
        """The bytes of the buffers that are on the device."""
        self.borrowed = 0
        """Staging that transfer functions have, or have kept a view of."""
        self.idle_bytes = 0
        self.finished = 0
        """The number of the latest ordinary batch to finish."""
        self.posted = 0
        """Counts the batches of both lines."""
        self.blocks: dict[Block, None] = {}
        self.pool: dict[str, defaultdict[int, deque[Block]]] = {use: defaultdict(deque) for use in self.bytes}
        """By exact size, since rounding up would make a program that fits spill. Longest idle first."""
        self._patience = 0

    @property
    def capacity(self) -> int:
        """The most that buffers can have."""
        return self.ceiling - RESERVE - self.borrowed

    def is_unused(self, block: Block) -> bool:
        return block.batch is None or (block.batch.finished and block.used <= self.finished)

    def reuse(self, use: Use, size: int, newest: bool = False) -> Block:
        self.idle_bytes -= size
        return self.pool[use][size].pop() if newest else self.pool[use][size].popleft()

    def allocate(self, use: Use, size: int, optional: bool = False, leaving: int = 0) -> Block | None:
        """A new block, if the pool can give up enough room for it now, and `leaving` bytes more.

        An `optional` one displaces only blocks that have long been idle. A new block can take many
        milliseconds, so users of the pool that took each other's blocks would spend their time on that.
        """
        excess = self.held + size + leaving - self.ceiling
        if excess > self.idle_bytes or (excess > 0 and not self.trim(excess, _LONG_IDLE if optional else 0)):
            return None
        block = Block(self.device, use, size)
        if (refusal := self._outside.allocate(block)) is not None:
            # The device's real room lies between what is held and what was asked for.
            self.ceiling, self.refusal = self.held + size // 2, refusal
            self._patience = 2 * self.ceiling
            return None
        self.blocks[block] = None
        self.bytes[use] += size
        self.held += size
        self.peak = max(self.peak, self.held)
        self.peak_of_all = max(self.peak_of_all, sum(each.held for each in self._all))
        return block

    def release(self, block: Block) -> None:
        block.idle_since = self.posted
        self.idle_bytes += block.size
        self.pool[block.use][block.size].append(block)

    def note_spill(self, nbytes: int) -> None:
        """The device may have room again by now, so after a good deal of spilling it is asked anew."""
        self._patience -= nbytes
        if self._patience < 0:
            self.ceiling = self.limit

    def trim(self, nbytes: int, idle_for: int = 0) -> bool:
        """Destroy `nbytes` of the pool, or nothing if there is not that much that can go."""
        doomed: list[Block] = []
        for by_size in self.pool.values():  # staging comes last, since it takes longer to make again
            emptied = []
            for size, alike in by_size.items():
                if nbytes <= 0:
                    break
                if not alike:
                    emptied.append(size)
                for block in alike:
                    if nbytes <= 0 or block.idle_since + idle_for > self.posted or not self.is_unused(block):
                        break
                    doomed.append(block)
                    nbytes -= size
            for size in emptied:
                del by_size[size]
        for block in doomed if nbytes <= 0 else ():
            self.destroy(self.reuse(block.use, block.size))
        return nbytes <= 0

    def destroy(self, block: Block) -> None:
        del self.blocks[block]
        self.bytes[block.use] -= block.size
        self.held -= block.size
        self._outside.destroy(block)

    def close(self, kept: set[Block]) -> None:
        for block in [block for block in self.blocks if block not in kept]:
            self.destroy(block)
        self.pool = {use: defaultdict(deque) for use in self.bytes}
        self.held -= self._overhead
        self.idle_bytes = self.live = self._overhead = 0
