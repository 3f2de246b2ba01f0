"""`map`: a scope for each item, and only a few items under way at a time."""

import contextvars
import inspect
from collections import OrderedDict, deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import anyio
import anyio.lowlevel

from taskgraph.api.events import Event
from taskgraph.api.graphs import Graph
from taskgraph.api.plans import Plan
from taskgraph.driver.loops import running_loop
from taskgraph.driver.payloads import pending
from taskgraph.driver.runner import Runner
from taskgraph.driver.waiters import Waiter
from taskgraph.driver.waits import outcome, settled
from taskgraph.errors import UsageError
from taskgraph.graph.nodes import Join, Node
from taskgraph.graph.origin import INTERNAL

_AHEAD_A_DEVICE = 8


class ItemScope(Protocol):
    """What a stream needs of an item's scope."""

    def __enter__(self) -> Self: ...
    def _nodes(self, after: Event) -> Sequence[Node]: ...
    def _leave(self, cancel: bool) -> Join | None: ...
    def _abort(self, error: BaseException | None) -> None: ...
    async def _drain(self, join: Join) -> None: ...
    def _raise_unseen(self, join: Join | None) -> None: ...
    def _report_unseen(self, join: Join, leaving_with: BaseException | None) -> None: ...


@dataclass(eq=False)
class _Item:
    scope: ItemScope
    event: Event
    left: Join | None
    """Settles when all the scope's nodes have."""

    def waits_for(self) -> Node | None:
        unsettled = (node for node in (self.left, self.event._node) if node is not None and not node.outcome)
        return None if self.event._runner.stopped else next(unsettled, None)


class _Window:
    """The items under way. Apart from `Stream`, so that the task that feeds it does not keep that alive."""

    def __init__(
        self,
        runner: Runner,
        new_scope: Callable[[], ItemScope],
        function: Callable[[Any, Any], Event],
        ahead: int,
        ordered: bool,
    ) -> None:
        self._runner, self._new_scope, self._function = runner, new_scope, function
        self._ahead, self._ordered = ahead, ordered
        self.items: OrderedDict[_Item, None] = OrderedDict()
        self._news = _News(runner)
        self.exhausted = False
        self.error: BaseException | None = None
        """Of the source or the function. Raised in its turn, after the results before it."""
        self.on_room: Callable[[], object] = _nothing
        self.stop_feeding: Callable[[], object] = _nothing

    @property
    def wants_more(self) -> bool:
        return not self.exhausted and len(self.items) < self._ahead

    def pull(self, source: Iterator[Any]) -> None:
        try:
            while self.wants_more:
                self._add(next(source))
        except StopIteration:
            self.exhausted = True
        except Exception as error:
            self.exhausted, self.error = True, error

    async def feed(self, source: AsyncIterable[Any]) -> None:
        """In a task of its own, so that results are yielded while the source has nothing to give."""
        loop = running_loop()
        assert loop is not None
        try:
            with anyio.CancelScope() as feeding:
                self.stop_feeding = partial(loop.call_soon, feeding.cancel)
                iterator = aiter(source)
                while not self.exhausted:
                    if self.wants_more:
                        self._add(await anext(iterator))
                        self._runner.do(self._news.announce)
                        await anyio.lowlevel.checkpoint()
                    else:
                        room = anyio.Event()
                        self.on_room = room.set
                        await room.wait()
        except StopAsyncIteration:
            pass
        except Exception as error:
            self.error = error
        finally:
            self.exhausted = True
            self._runner.do(self._news.announce)

    def awaited(self) -> Node | None:
        """What to wait for before asking again; None if a result is ready, or there are no more."""
        if self._ordered and self.items:
            return next(iter(self.items)).waits_for()
        news = self._news.expect()
        ready = (self._news.finished or self._runner.stopped) if self.items else self.exhausted
        return None if ready else news

    def pending(self) -> list[Node]:
        """What keeps the next result from being ready, if any one of them would do."""
        items = [next(iter(self.items))] if self._ordered and self.items else self.items
        return [node for item in items if (node := item.waits_for()) is not None]

    def take(self) -> Any:
        finished = self._news.finished
        item = finished.popleft() if finished else next(iter(self.items))
        del self.items[item]
        self.on_room()
        try:
            result = outcome(self._runner, item.event._node, item.event._result)
        except BaseException as error:
            if item.left is not None:
                item.scope._report_unseen(item.left, error)
            raise
        item.scope._raise_unseen(item.left)
        return result

    def cancel(self) -> list[tuple[ItemScope, Join]]:
        """Returns what must settle before the arrays of the dropped items are safe to touch."""
        self.exhausted, self.error = True, None
        self.stop_feeding()
        items, self.items = self.items, OrderedDict()
        return [(item.scope, join) for item in items if (join := item.scope._leave(cancel=True)) is not None]

    def _add(self, value: Any) -> None:
        if self.exhausted:
            return
        scope = self._new_scope().__enter__()
        try:
            event = self._function(scope, value)
            if not isinstance(event, Event):
                raise UsageError(
                    f"map's function must return an event, such as that of copy_out; got {event!r}"
                )
            scope._nodes(event)
        except StopIteration as error:
            scope._abort(error)
            raise UsageError("map's function raised StopIteration") from error
        except BaseException as error:
            scope._abort(error)
            raise
        self.items[item := _Item(scope, event, scope._leave(cancel=False))] = None
        if not self._ordered:
            self._runner.do(self._news.follow, item)


class _News:
    """Lists items as they finish, on the driver's thread, so that the consumer need not search."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.finished: deque[_Item] = deque()
        self.expect()

    def expect(self) -> Node:
        """A node that settles at the next news."""
        node = self._next = pending(Join("next result", INTERNAL, ()), self._runner.root)
        return node

    def announce(self) -> None:
        self._runner.complete(self._next)

    def follow(self, item: _Item) -> None:
        if (node := item.waits_for()) is None:
            self.finished.append(item)
            self.announce()
        else:
            self._runner.tables.waiters.add(Waiter(node, partial(self.follow, item)))


class Stream:
    """The results of `map`. Also a context manager: leaving it, or dropping it, cancels the rest."""

    def __init__(
        self,
        runner: Runner,
        new_scope: Callable[[], ItemScope],
        function: Callable[[Any, Any], Event] | Graph | Plan,
        items: Iterable[Any] | AsyncIterable[Any],
        ahead: int | None,
        ordered: bool,
        progress: bool,
    ) -> None:
        if isinstance(function, Graph | Plan):
            function = partial(_run, function)
        if not callable(function):
            raise UsageError(f"map takes a function, a Graph or a Plan, not {type(function).__name__}")
        if ahead is not None and (not isinstance(ahead, int) or ahead < 1):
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
        self._runner, ahead = runner, ahead or _AHEAD_A_DEVICE * len(runner.adapters)
        self._window = _Window(runner, new_scope, function, ahead, ordered)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    def __next__(self) -> Any:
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

    async def __anext__(self) -> Any:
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

    def _next(self, end: type[Exception]) -> Any:
        if not self._window.items:
            raise self._window.error or end
        result = self._window.take()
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


def _nothing() -> None:
    pass


def progress_bar(total: int | None, unit: str) -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise UsageError("progress=True needs tqdm: pip install tqdm") from None
    return tqdm(total=total, unit=unit)
