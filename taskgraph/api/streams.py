"""`map`'s results, for plain and for async code."""

import contextvars
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any, Generic, Self

import anyio.lowlevel

from taskgraph.api.events import T_co
from taskgraph.api.graphs import Graph
from taskgraph.api.plans import Plan
from taskgraph.api.window import ItemScope, Options, Window
from taskgraph.driver.loops import running_loop
from taskgraph.driver.runner import Runner
from taskgraph.driver.waits import settled
from taskgraph.engine import segments
from taskgraph.errors import UsageError
from taskgraph.graph.nodes import Join


class Stream(Generic[T_co]):
    """The results of `map`. Also a context manager: leaving it, or dropping it, cancels the rest."""

    def __init__(
        self,
        runner: Runner,
        owner: segments.Scope,
        new_scope: Callable[[], ItemScope],
        function: Callable[[Any, Any], Any] | Graph | Plan,
        items: Iterable[Any] | AsyncIterable[Any],
        options: Options,
        progress: bool,
    ) -> None:
        if isinstance(function, Graph | Plan):
            function = partial(_run, function)
        if not callable(function):
            raise UsageError(f"map takes a function, a Graph or a Plan, not {type(function).__name__}")
        if (ahead := options.ahead) is not None and (not isinstance(ahead, int) or ahead < 1):
            raise UsageError(f"ahead= is a number of items, at least 1; got {ahead!r}")
        if inspect.iscoroutinefunction(function):
            raise UsageError("map's function cannot be async: declare the async part with scope.host")
        self._async = items if isinstance(items, AsyncIterable) else None
        try:
            self._plain = iter(items) if isinstance(items, Iterable) or self._async is None else None  # type: ignore[arg-type]
        except TypeError:
            raise UsageError(
                f"map takes a plain or async iterable of items, not {type(items).__name__}"
            ) from None
        self._bar = progress_bar(len(items) if isinstance(items, Sized) else None, "it") if progress else None
        self._runner, self._window = runner, Window(runner, owner, new_scope, function, options)

    def __iter__(self) -> Iterator[T_co]:
        return self

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self

    def __next__(self) -> T_co:
        if self._plain is None:
            raise UsageError("the items are async, so the results need `async for`")
        self._runner.check_may_wait()
        try:
            self._window.pull(self._plain)
            while node := self._window.awaited():
                self._runner.block(node, None, self._window.pending)
            return self._next(StopIteration)
        except BaseException:
            self.close()
            raise

    async def __anext__(self) -> T_co:
        self._runner.check_may_wait()
        window, loop = self._window, running_loop()
        await anyio.lowlevel.checkpoint()
        if self._async is not None and loop is not None:
            loop.spawn(partial(window.feed, self._async), contextvars.copy_context())
            self._plain = self._async = None
        elif self._plain is not None:
            window.pull(self._plain)
        while node := window.awaited():
            await settled(self._runner, node, checked=False)
        try:
            return self._next(StopAsyncIteration)
        except BaseException:
            await self.aclose()
            raise

    def close(self) -> None:
        """Cancel the items that have not been yielded."""
        self._finish(self._window.cancel())

    async def aclose(self) -> None:
        dropped = self._window.cancel()
        try:
            for scope, join in dropped:
                await scope._drain(join)
            await self._window.source_at_rest()
        finally:
            self._finish(dropped)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if hasattr(self, "_window"):
            dropped = self._window.cancel()
            self._finish(dropped if self._runner.may_block() else [])

    def _next(self, end: type[Exception]) -> T_co:
        if not self._window.items:
            raise self._window.error or end
        result: T_co = self._window.take()
        if self._bar is not None:
            self._bar.update()
        return result

    def _finish(self, dropped: list[tuple[ItemScope, Join]]) -> None:
        for scope, join in dropped:
            self._runner.block(join, None)
            scope._report_unseen(join, None)
        if self._bar is not None:
            self._bar.close()


def _run(graph: Graph | Plan, scope: Any, inputs: Any) -> Any:
    return scope.run(graph, inputs)


def progress_bar(total: int | None, unit: str) -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise UsageError("progress=True needs tqdm: pip install tqdm") from None
    return tqdm(total=total, unit=unit)
