"""Host memory for spills and for copies between devices."""

import weakref
from collections import defaultdict

import numpy as np

from taskgraph.host.arrays import Array
from taskgraph.host.forms import Region
from taskgraph.units import MiB

_MOST_SPARE = 512 * MiB
_SMALLEST_SPARE = MiB // 4


class HostMemory:
    """Arrays are used again, since the first write to a new one costs more than the copy does."""

    def __init__(self) -> None:
        self._used: dict[weakref.ref[Region], tuple[Array, bool]] = {}
        """With each array, whether it may be used again."""
        self._unused: list[weakref.ref[Region]] = []
        self._spare: defaultdict[int, list[Array]] = defaultdict(list)
        self._spare_bytes = 0

    def take(self, nbytes: int) -> Region | None:
        """The memory lasts as long as the region does."""
        self.collect()
        if self._spare.get(nbytes):
            array, self._spare_bytes = self._spare[nbytes].pop(), self._spare_bytes - nbytes
        else:
            try:
                array = np.empty(nbytes, np.uint8)
            except MemoryError:
                had_spare = self._spare_bytes
                self.trim()
                return self.take(nbytes) if had_spare else None
        region = Region(array, array.dtype, False)
        self._used[weakref.ref(region, self._unused.append)] = array, nbytes >= _SMALLEST_SPARE
        return region

    def give_away(self, region: Region) -> Array:
        """To a transfer function, which may keep it."""
        array, _ = self._used[weakref.ref(region)]
        self._used[weakref.ref(region)] = array, False
        return array

    def collect(self) -> None:
        while self._unused:
            array, reusable = self._used.pop(self._unused.pop())
            if reusable and self._spare_bytes + array.nbytes <= _MOST_SPARE:
                self._spare[array.nbytes].append(array)
                self._spare_bytes += array.nbytes

    def trim(self) -> None:
        self._spare.clear()
        self._spare_bytes = 0
