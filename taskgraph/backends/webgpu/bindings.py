"""Binding records: a pipeline with its buffers, as an executor reads it. Each is made once."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache

from taskgraph.backends.webgpu import native
from taskgraph.backends.webgpu.pipelines import Pipelines
from taskgraph.engine.batches import Block, Span, bounds
from taskgraph.graph.launches import Launch

Key = tuple[Launch, tuple[Span, ...]]
Record = tuple["array[int]", list[int]]
"""The words, and where the executor puts its bind groups among them."""
Bound = tuple[int, Callable[..., bytes]]
"""A record's address, and what lays out a dispatch's values as the record expects them."""

_MOST_RECORDS = 1 << 15


class Bindings:
    def __init__(
        self, pipelines: Pipelines, handles: Mapping[Block, int], values: Block, alignment: int
    ) -> None:
        self._pipelines, self._handles, self._values, self._alignment = pipelines, handles, values, alignment
        self.known: dict[Key, Bound] = {}
        self._records: dict[Key, Record] = {}
        self._keys: defaultdict[Block, list[Key]] = defaultdict(list)
        self._made = 0

    def make(self, launch: Launch, spans: tuple[Span, ...]) -> Bound:
        shader, offsets, end = launch.shader, {}, 0
        pipeline = self._pipelines.compiled.get(shader.key) or self._pipelines.compile(shader)
        words = [pipeline.handle, 0, 0, len(pipeline.groups)]
        sizes = tuple(each.min_size + -each.min_size % self._alignment for each in launch.values)
        for binding, padded in zip(launch.values, sizes, strict=True):
            offsets[binding] = end
            if binding.space == "immediate":
                words[1:3] = end, (binding.min_size + 3) & ~3
            end += padded
        bound, slots = shader.bound, []
        buffers = dict(zip([each for each in bound if each not in offsets], map(bounds, spans), strict=True))
        for group in pipeline.groups:
            members = [bound[position] for position in group.members]
            dynamic = [offsets.get(binding, -1) for binding in members if binding.space == "uniform"]
            slots.append(len(words))
            words += 0, native.handle(group.layout), len(members), len(dynamic)
            for binding in members:
                block, start, stop = buffers.get(binding) or (self._values, 0, 0)
                size = binding.min_size if binding.space == "uniform" else stop - start
                words += binding.binding or 0, self._handles[block], start, (size + 3) & ~3
            words += dynamic
        key, record = (launch, spans), array("q", words)
        self._records[key], self.known[key] = (record, slots), (record.buffer_info()[0], _padder(sizes))
        for block, _, _ in buffers.values():
            self._keys[block].append(key)
        self._made += 1
        return self.known[key]

    def forget(self, block: Block) -> None:
        """Submitting a bind group of a destroyed buffer would abort the process."""
        for key in self._keys.pop(block, ()):
            if self.known.pop(key, None):
                release([self._records.pop(key)])

    def retire(self, everything: bool = False) -> list[Record]:
        """Start afresh if many have been made. Returns those to release once their batches have finished."""
        if not (everything or self._made > _MOST_RECORDS):
            return []
        retired, self._records, self._made = list(self._records.values()), {}, 0
        self.known.clear()
        self._keys.clear()
        return retired


@lru_cache(maxsize=256)
def _padder(sizes: tuple[int, ...]) -> Callable[..., bytes]:
    return struct.Struct("".join(f"{size}s" for size in sizes)).pack


def release(records: list[Record]) -> None:
    for words, slots in records:
        for group in filter(None, map(words.__getitem__, slots)):
            native.release_bind_group(group)
