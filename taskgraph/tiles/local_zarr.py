"""Reads and writes a Zarr array entirely on the calling thread.

Zarr's own slicing does every caller's copying on one thread, which then sets the pace.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

from taskgraph.host.arrays import Array
from taskgraph.tiles.grid import Box


class OnThisThread:
    def __init__(self, array: Any) -> None:
        self._array = array.async_array

    @staticmethod
    def suits(given: Any) -> bool:
        """A remote store belongs to Zarr's own event loop, and a subclass may slice in its own way."""
        is_plain = _full_name(given) == "zarr.Array" and hasattr(given, "async_array")
        return is_plain and _full_name(given.store) in ("zarr.LocalStore", "zarr.MemoryStore")

    def read_into(self, box: Box, array: Array) -> None:
        from zarr.buffer.cpu import NDBuffer

        _run_here(self._array.get_orthogonal_selection(box, out=NDBuffer.from_numpy_array(array)))

    def __setitem__(self, box: Box, data: Array) -> None:
        _run_here(self._array.setitem(box, data))


def _run_here(coroutine: Coroutine[Any, Any, Any]) -> None:
    with asyncio.Runner(loop_factory=_LoopWithoutThreads) as runner:
        runner.run(coroutine)


class _LoopWithoutThreads(asyncio.SelectorEventLoop):
    """Tiles keep the cores busy already, and each hand-over to a thread is one more wait for the GIL."""

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        future = self.create_future()
        future.set_result(func(*args))
        return future


def _full_name(value: object) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
