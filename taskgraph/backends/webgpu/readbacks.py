"""Small buffers that batches take in turn, to bring a few bytes of their own back to the host."""

import itertools
from typing import Any

from taskgraph.backends.webgpu import native
from taskgraph.backends.webgpu.lists import StagingRecord

READBACKS = 8


class Readbacks:
    def __init__(self, device: Any, label: str, size: int, are_markers: bool = False) -> None:
        self._buffers = [
            device.create_buffer(label=label, size=size, usage="MAP_READ|COPY_DST") for _ in range(READBACKS)
        ]
        records = [StagingRecord(native.handle(each), size, is_marker=are_markers) for each in self._buffers]
        self._records = itertools.cycle(records)

    def take(self) -> StagingRecord:
        return next(self._records)

    def close(self) -> None:
        for buffer in self._buffers:
            buffer.destroy()
