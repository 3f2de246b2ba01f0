"""Runs `map_tiles`: a scope for each tile, and only a few tiles declared at a time.

When a tile ends, a host step declares the next. Results must still be as if the call had declared them all.
So a later call that may use the same data first has the rest declared, and then follows the whole job.
"""

import logging
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from taskgraph.api.events import Event, UserEvent
from taskgraph.api.streams import ItemScope, progress_bar
from taskgraph.driver.runner import Runner
from taskgraph.driver.waiters import Waiter
from taskgraph.driver.waits import block_on
from taskgraph.engine import segments
from taskgraph.engine.failures import Failure
from taskgraph.errors import Cancelled, TaskGraphError, UsageError
from taskgraph.graph.buffers import Access, Storage
from taskgraph.graph.nodes import Fetch, Node, Step, Transfer
from taskgraph.graph.origin import calling_from
from taskgraph.host.arrays import Array
from taskgraph.tiles.blocks import BlockSizes
from taskgraph.tiles.grid import Place
from taskgraph.tiles.job import Job

logger = logging.getLogger("taskgraph")

_MOST_DECLARED = 4096
"""Tiles that have not ended. At that many, declaring the rest waits."""
Touched = Sequence[tuple[Array, bool]]
"""Host arrays, and whether each is written."""


class TilingScope(ItemScope, Protocol):
    """What a tiling needs of its scopes."""

    _owner: segments.Scope

    def scope(self) -> "TilingScope": ...
    def event(self, *, name: str) -> UserEvent: ...
    def host(self, function: Any, /, *, after: Any, name: str) -> Event: ...
    def _tile(self, place: Place, of: "Tiling") -> Any: ...


class Tiling:
    def __init__(self, runner: Runner, scope: TilingScope, job: Job, progress: bool) -> None:
        self._runner, self._job, self.owner = runner, job, scope._owner
        self._bar = progress_bar(len(job.grid), "tile") if progress else None
        self._places, self._declared = iter(job.grid), 0
        self._under_way: dict[int, Event] = {}
        """By a tile's number, what completes once all its nodes have ended."""
        self._lock = threading.RLock()
        self.thread: int | None = None
        """The one that is declaring a tile."""
        self._has_ended = False
        self._older = {storage for each in list(runner.scopes) for storage in list(each.storages)}
        """The buffers that the function could know."""
        self._used: dict[Storage, bool] = {}
        self._used_later: dict[Storage, bool] = {}
        """Those that tiles have used, and that later calls have without waiting: whether each was written."""
        self.is_oldest = False
        """As of the latest tile. Its nodes then have no other tiling to follow."""
        self.block_sizes = BlockSizes()
        self._scope, self._end = scope.scope(), scope.event(name="map_tiles")
        self._from_the_call = calling_from(self._end._node.origin)
        self.event = Event(runner, self._end._node, self._end._result)

    def start(self, scope: TilingScope, after: list[Event]) -> None:
        others = running(self._runner)
        after = after + [other.event for other in others if self._job.must_follow(other._job)]
        try:
            self._scope.__enter__()
            scope.host(_nothing, after=self._end, name="map_tiles")  # waits and cancellation count this
            gate = self._scope.scope().__enter__()
            self._opened = gate.host(_nothing, after=after, name="start of map_tiles")
            self._runner.tilings[self] = None
            self._follow(gate, -1, None)
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._fail(
            Failure(Cancelled, "was dropped: its scope was cancelled or left with an error", self._end._node)
        )

    def declare_rest(self) -> None:
        while self._declare_next():
            if far_behind := self._under_way.get(self._declared - _MOST_DECLARED):
                block_on(self._runner, far_behind._node)

    def precedes(self, owner: segments.Scope, accesses: Sequence[Access], arrays: Touched) -> bool:
        """Whether a later call has to follow it. If so, all its tiles are declared by now."""
        if any(self._has_array(array, writes) for array, writes in arrays):
            self.declare_rest()
            return True
        if not (older := [access for access in accesses if access.storage in self._older]):
            return False
        # A service's requests should not pay for every tile, so other scopes go by the tiles so far.
        if owner is self.owner:
            self.declare_rest()
        with self._lock:
            if not self._declared:
                self._declare_next()
            if not any(_conflicts(access, self._used) for access in older):
                _note(older, self._used_later)
                return False
        self.declare_rest()
        return True

    def note_use(self, accesses: Sequence[Access]) -> None:
        """By one of its own tiles."""
        for access in accesses:
            if access.storage not in self._older:
                continue
            if _conflicts(access, self._used_later):
                raise UsageError(
                    f"a tile uses {access.storage}, which a later call has used already: "
                    "wait for map_tiles before another scope uses that buffer"
                )
            _note([access], self._used)

    def _has_array(self, array: Array, writes: bool) -> bool:
        stores = self._job.outs + self._job.sources * writes
        return any(each.array is not None and np.may_share_memory(each.array, array) for each in stores)

    def _declare_next(self) -> bool:
        """Returns whether there was a tile left."""
        with self._lock:
            if self._has_ended or self.thread is not None or (place := next(self._places, None)) is None:
                return False
            try:
                self.thread = threading.get_ident()
                self._from_the_call(partial(self._declare, place))
            except BaseException as error:
                self._fail_with(error)
                if not isinstance(error, Exception):
                    raise
            finally:
                self.thread = None
            return True

    def _declare(self, place: Place) -> None:
        number, self._declared = self._declared, self._declared + 1
        earlier = [self._opened, self._under_way.get(number - self._job.ahead)]
        self.is_oldest = running(self._runner)[:1] == [self]
        self.block_sizes.begin_tile()
        tile = self._scope._tile(place, self).__enter__()
        try:
            self._job.declare(
                tile, place, [each for each in earlier if each and each._node.outcome is not True]
            )
        finally:
            self._follow(tile, number, place)

    def _follow(self, scope: TilingScope, number: int, place: Place | None) -> None:
        """Leave the scope, and go on once all its nodes have ended in any way."""
        scope._owner.needs_join = True
        join = scope._leave(cancel=False)
        assert join is not None
        ended = self._under_way[number] = Event(self._runner, join)
        self._scope.host(partial(self._go_on, scope, ended, number, place), after=ended, name="next tile")

    def _go_on(self, scope: Any, ended: Event, number: int, place: Place | None) -> None:
        try:
            self._opened.result()
            scope._raise_unseen(ended._node)
            if place is not None:
                self._job.finish(place)
            with self._lock:
                del self._under_way[number]
                if place is not None and self._bar is not None:
                    self._bar.update()
                while len(self._under_way) < self._job.ahead and self._declare_next():
                    pass
                if not self._under_way and self._stop():
                    self._scope._leave(cancel=False)
                    del self._runner.tilings[self]
                    self._end.set(self._job.result)
        except BaseException as error:
            self._fail_with(error)

    def _fail_with(self, error: BaseException) -> None:
        node = self._end._node
        if self._runner.unusable and isinstance(error, UsageError):
            self._fail(Failure(Cancelled, f"was dropped: {self._runner.unusable}", node))
        elif isinstance(error, TaskGraphError):
            self._fail(Failure(type(error), f"failed: {error}", node, error.__cause__ or error))
        else:
            self._fail(Failure.of(node, error))

    def _fail(self, failure: Failure) -> None:
        """Its event fails only once nothing writes the arrays any more."""
        if not self._stop():
            return
        complete = partial(self._complete_with, failure)
        if failure.kind is Cancelled:
            self._runner.tilings.pop(self, None)
        if (join := self._scope._leave(cancel=True)) is None:
            complete()
        else:
            self._runner.do(self._runner.tables.waiters.add, Waiter(join, complete))

    def _complete_with(self, failure: Failure) -> None:
        """The first failure stands for those of the other tiles, which would keep their arrays spoiled."""
        for ended in list(self._under_way.values()):
            for other, node in list(ended._node.owner.failures.items()):
                if failure.kind is Cancelled and not other.seen:
                    logger.error("a tile failed in a scope that was cancelled", exc_info=other.error(node))
                self._runner.see(other)
        self._end._complete(None, failure)

    def _stop(self) -> bool:
        """Returns whether that is news. It waits for the function and for the writes under way."""
        with self._lock:
            is_news, self._has_ended = not self._has_ended, True
        for store in self._job.outs:
            store.close()
        if is_news and self._bar is not None:
            self._bar.close()
        return is_news


def running(runner: Runner) -> list[Tiling]:
    """In the order of their calls. One that has failed counts until the user knows of that."""
    for tiling in list(runner.tilings):
        if isinstance(failure := tiling.event._node.outcome, Failure) and failure.seen:
            runner.tilings.pop(tiling, None)
    return list(runner.tilings)


def within(runner: Runner, scope: segments.Scope) -> list[Tiling]:
    return [tiling for tiling in running(runner) if tiling.owner.lies_in(scope)]


def is_in_a_tile(runner: Runner) -> bool:
    return any(tiling.thread == threading.get_ident() for tiling in running(runner))


def to_follow(
    runner: Runner, owner: segments.Scope, accesses: Sequence[Access], arrays: Touched
) -> list[Node]:
    """The ends of the earlier tilings that a call must come after."""
    ends = []
    for tiling in running(runner):
        if tiling.thread == threading.get_ident():
            tiling.note_use(accesses)
            break
        if tiling.precedes(owner, accesses, arrays):
            ends.append(tiling.event._node)
    return ends


def touched_by(node: Node) -> Touched:
    if isinstance(node, Step):
        return [(region.view(), True) for region in node.arguments]
    if isinstance(node, Transfer) and node.region is not None and not node.private:
        return [(node.region.view(), type(node) is Fetch)]
    return []


def _conflicts(access: Access, uses: dict[Storage, bool]) -> bool:
    return access.storage in uses and (access.writes or uses[access.storage])


def _note(accesses: Sequence[Access], uses: dict[Storage, bool]) -> None:
    for access in accesses:
        uses[access.storage] = access.writes or uses.get(access.storage, False)


def _nothing() -> None:
    pass
