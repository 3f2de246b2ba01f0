"""Times a batch with the device's own clock, and places that on the host's.

Nothing relates the two clocks, but a batch starts after it was submitted and ends before the host
hears of it. The offset is the least that keeps all batches so far within those bounds.
"""

from typing import Any

import numpy as np

from taskgraph.backends.webgpu import native
from taskgraph.backends.webgpu.encoder import Encoder
from taskgraph.backends.webgpu.lists import COPY, END_PASS, RESOLVE, STAMP, Lists
from taskgraph.backends.webgpu.readbacks import Readbacks
from taskgraph.host.arrays import Array
from taskgraph.host.forms import Region

_PAIR = 16
STAMP_BYTES = 256
"""Room for the resolve buffer, and for the readback buffers."""


class Stamps:
    def __init__(self, device: Any, encoder: Encoder, times_empty_passes: bool) -> None:
        self._encoder, self._times_empty_passes = encoder, times_empty_passes
        self._queries = device.create_query_set(type="timestamp", count=2)
        self._resolved = device.create_buffer(label="timestamps", size=_PAIR, usage="QUERY_RESOLVE|COPY_SRC")
        self._readbacks = Readbacks(device, "timestamps", _PAIR)
        self._period = native.timestamp_period(device.queue)
        self._first_tick: int | None = None
        self._offset = -np.inf

    def begin(self, lists: Lists) -> None:
        self._stamp(lists, 0)

    def end(self, lists: Lists) -> None:
        """The first of what the lists keep is the array that will get the two ticks."""
        queries, resolved = native.handle(self._queries), native.handle(self._resolved)
        readback = self._readbacks.take()
        self._stamp(lists, 1)
        lists.commands += RESOLVE, 0, queries, resolved, 0, 0, 0
        lists.commands += COPY, 0, resolved, 0, readback.buffer, 0, _PAIR
        ticks = np.zeros(2, np.uint64)
        region = Region(ticks, ticks.dtype, False)
        lists.staging.append(readback.address)
        lists.drains += 0, readback.address, 0, region.address, region.form.table_address, 0, _PAIR
        lists.kept = ticks, region

    def read(self, ticks: Array, submitted: float, heard: float) -> tuple[float, float] | None:
        """The start and the end on the host's clock, if the device gave any."""
        first, last = ticks.tolist()
        if not 0 < first <= last:
            return None
        self._first_tick = self._first_tick or first
        started, ended = ((tick - self._first_tick) * self._period for tick in (first, last))
        self._offset = min(max(self._offset, submitted - started), heard - ended)
        return max(started + self._offset, submitted), max(ended + self._offset, submitted)

    def close(self) -> None:
        self._resolved.destroy()
        self._readbacks.close()

    def _stamp(self, lists: Lists, index: int) -> None:
        lists.commands += STAMP, 0, native.handle(self._queries), index, 0, 0, 0
        if not self._times_empty_passes:
            self._encoder.add_idle_dispatch()
        lists.commands += END_PASS, 0, 0, 0, 0, 0, 0
