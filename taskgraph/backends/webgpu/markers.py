"""Ends each batch by writing a number that the executor checks before it drains.

When Metal drops a submission, after its watchdog's timeout or for lack of memory, wgpu reports success.
Downloads would then give zeros or old data.
"""

import struct
from typing import Any

from taskgraph.backends.webgpu.encoder import Encoder
from taskgraph.backends.webgpu.lists import Lists
from taskgraph.backends.webgpu.readbacks import READBACKS, Readbacks

_MARKER = struct.Struct("<q")
MARKER_BYTES = 2 * READBACKS * _MARKER.size
"""Each line has its own readback buffers, so that an express batch never waits for an ordinary one's."""


class Markers:
    def __init__(self, device: Any) -> None:
        self._lines = [Readbacks(device, "marker", _MARKER.size, are_markers=True) for _ in range(2)]

    def add(self, lists: Lists, encoder: Encoder, express: bool) -> None:
        readback = self._lines[express].take()
        lists.staging.append(readback.address)
        encoder.write_value(readback.buffer, _MARKER.pack(readback.turns_given + 1))

    def close(self) -> None:
        for readbacks in self._lines:
            readbacks.close()
