"""Exact top-k search by dot product, over a table that may be larger than the memory limit."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import taskgraph as tg

Table = NDArray[np.float32]
Hits = NDArray[np.void]
Query = list[float] | int
"""A vector, or the id of a stored row."""

WIDTH, BLOCK = 64, 256
LARGEST_K, MOST_QUERIES = 64, 128
"""With these, a request's hits take no more memory than a shard."""
LARGEST_SHARD = 4 << 20
"""A kernel cannot be interrupted, so this bounds how long an urgent request waits for a bulk one."""
HIT = np.dtype([("score", "f4"), ("id", "u4")])

keep_best = tg.Kernel(
    Path(__file__).with_suffix(".wgsl"), defines={"WIDTH": WIDTH, "BLOCK": BLOCK, "LARGEST_K": LARGEST_K}
)


class UnknownRow(LookupError):
    pass


def load_table(version: int, rows: int) -> Table:
    """Stands in for your embeddings. They are small whole numbers, as quantized ones are."""
    return np.random.default_rng(version).integers(-8, 8, (rows, WIDTH), np.int8).astype(np.float32)


class Index:
    """One version of the table, in shards. The scheduler spills and restores those that do not fit."""

    def __init__(self, gpu: tg.Scheduler, version: int, table: Table) -> None:
        table.flags.writeable = False  # so that host steps share it, and a failed one cannot spoil it
        self.version, self.table, self._gpu = version, table, gpu
        shard_bytes = min(LARGEST_SHARD, (gpu.memory_limit or math.inf) / 4)
        rows = int(shard_bytes / table[0].nbytes) // BLOCK * BLOCK
        self.shards: dict[int, tg.Buffer] = {}
        uploads = []
        for first_id in range(0, len(table), rows):
            part = table[first_id : first_id + rows]
            shard = self.shards[first_id] = gpu.buffer(part.shape, part.dtype, name=f"index {version}")
            uploads.append(gpu.copy_in(shard, part))
        self.loaded = gpu.gather(uploads)

    def search(self, scope: tg.Scope, queries: list[Query], k: int) -> tg.Event[Hits]:
        """The k best hits of each query: the highest score first, and among equals the lowest id.

        It declares all its work at once, so it sees this version throughout, even if `free` is next.
        """
        vectors = np.empty((len(queries), WIDTH), np.float32)
        if any(isinstance(query, int) for query in queries):
            scope.host(look_up, self.table, queries, vectors)  # a table on disk would block the loop
        else:
            vectors[:] = queries
        blocks = math.ceil(len(self.shards[0]) / BLOCK)
        asked, best = scope.upload(vectors), scope.buffer((len(queries), blocks, k), HIT)
        for first_id, shard in self.shards.items():
            call = keep_best(shard=shard, queries=asked, best=best, step=(first_id, k))
            scope.compute(call, workgroups=(blocks, len(queries)))
        return scope.copy_out(best, merge_blocks)

    def free(self) -> tg.Event[list[None]]:
        """Each shard goes when the last search that was declared on it has passed it, or is cancelled."""
        return self._gpu.gather([self._gpu.free(shard) for shard in self.shards.values()])


def look_up(table: Table, queries: list[Query], vectors: Table) -> None:
    for vector, query in zip(vectors, queries, strict=True):
        if isinstance(query, int) and not 0 <= query < len(table):
            raise UnknownRow(f"ids go from 0 to {len(table) - 1}")
        vector[:] = table[query] if isinstance(query, int) else query


def merge_blocks(best: Hits) -> Hits:
    queries, _, k = best.shape
    hits = best.reshape(queries, -1)
    return np.take_along_axis(hits, np.lexsort((hits["id"], -hits["score"]))[:, :k], axis=1)
