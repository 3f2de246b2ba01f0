"""Binding records: a pipeline with its buffers, as an executor reads it. Each is made once."""

from array import array
from collections import defaultdict
from collections.abc import Mapping

from taskgraph.backends.webgpu import native
from taskgraph.backends.webgpu.pipelines import Pipelines
from taskgraph.engine.batches import Block, Span
from taskgraph.graph.launches import Launch

Key = tuple[Launch, tuple[Span, ...]]
Record = tuple["array[int]", list[int]]
"""The words, and where the executor puts its bind groups among them."""

_MOST_RECORDS = 1 << 15


class Bindings:
    def __init__(
        self, pipelines: Pipelines, handles: Mapping[Block, int], values: Block, alignment: int
    ) -> None:
        self._pipelines, self._handles, self._values, self._alignment = pipelines, handles, values, alignment
        self.addresses: dict[Key, int] = {}
        self._records: dict[Key, Record] = {}
        self._keys: defaultdict[Block, list[Key]] = defaultdict(list)
        self._made = 0

    def make(self, launch: Launch, spans: tuple[Span, ...]) -> int:
        shader, offsets, end = launch.shader, {}, 0
        pipeline = self._pipelines.compiled.get(shader.key) or self._pipelines.compile(shader)
        words = [pipeline.handle, 0, 0, len(pipeline.groups)]
        for binding in launch.values:
            offsets[binding] = end
            if binding.space == "immediate":
                words[1:3] = end, (binding.min_size + 3) & ~3
            end += binding.min_size + -binding.min_size % self._alignment
        buffers, slots = dict(zip(launch.buffers, spans, strict=True)), []
        for group in pipeline.groups:
            members = [shader.used[position] for position in group.members]
            dynamic = [offsets.get(binding, -1) for binding in members if binding.space == "uniform"]
            slots.append(len(words))
            words += 0, native.handle(group.layout), len(members), len(dynamic)
            for binding in members:
                block, start, stop = buffers.get(binding) or (self._values, 0, 0)
                size = binding.min_size if binding.space == "uniform" else stop - start
                words += binding.binding or 0, self._handles[block], start, (size + 3) & ~3
            words += dynamic
        key, record = (launch, spans), array("q", words)
        self._records[key], self.addresses[key] = (record, slots), record.buffer_info()[0]
        for block, _, _ in spans:
            self._keys[block].append(key)
        self._made += 1
        return self.addresses[key]

    def forget(self, block: Block) -> None:
        """Submitting a bind group of a destroyed buffer would abort the process."""
        for key in self._keys.pop(block, ()):
            if self.addresses.pop(key, None):
                release([self._records.pop(key)])

    def retire(self, everything: bool = False) -> list[Record]:
        """Start afresh if many have been made. Returns those to release once their batches have finished."""
        if not (everything or self._made > _MOST_RECORDS):
            return []
        retired, self._records, self._made = list(self._records.values()), {}, 0
        self.addresses.clear()
        self._keys.clear()
        return retired


def release(records: list[Record]) -> None:
    for words, slots in records:
        for group in filter(None, map(words.__getitem__, slots)):
            native.release_bind_group(group)
