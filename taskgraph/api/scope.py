"""Scopes: the verbs, on a running scheduler, with a lifetime of their own."""

import itertools
import logging
import operator
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import anyio

from taskgraph.api import tiling
from taskgraph.api.events import Event, UserEvent
from taskgraph.api.gathering import take_apart
from taskgraph.api.graphs import Graph
from taskgraph.api.loans import Loan
from taskgraph.api.plans import Plan
from taskgraph.api.streams import Stream
from taskgraph.api.window import Options
from taskgraph.driver.checks import PLACEHOLDER_OUTSIDE_GRAPH
from taskgraph.driver.payloads import (
    Gathered,
    Later,
    gathered_in,
    lower_download,
    lower_host,
    lower_upload,
    pending,
)
from taskgraph.driver.runner import Runner
from taskgraph.driver.runs import declare_run
from taskgraph.driver.tracing import Tracing
from taskgraph.driver.waits import block_on, settled, unseen
from taskgraph.engine import segments
from taskgraph.errors import Cancelled, TaskGraphError, UsageError
from taskgraph.graph import nodes
from taskgraph.graph.buffers import Access, Buffer, Input, Output, Storage, access_of
from taskgraph.graph.nodes import (
    Download,
    Gather,
    Host,
    Join,
    Node,
    Parts,
    Ping,
    Recover,
    Run,
    Send,
    Signal,
    Upload,
)
from taskgraph.graph.origin import INTERNAL, Origin, caller
from taskgraph.graph.verbs import Verbs
from taskgraph.host.arrays import Array
from taskgraph.host.forms import Region
from taskgraph.host.strided import Picks
from taskgraph.tiles.grid import Place
from taskgraph.tiles.job import Job
from taskgraph.tiles.reading import TileScope

logger = logging.getLogger("taskgraph")

MOST_PENDING = 1_000_000
_new_event = partial(object.__new__, Event)  # its constructor would take longer than its three stores do


class Scope(Verbs[Event]):
    """Use it with `with` or `async with`. Leaving waits for its nodes and frees its buffers.

    An error or a cancellation drops the nodes that are not yet submitted, and leaving then waits
    only for the host copies that are under way.
    """

    _owner: segments.Scope

    def __init__(self, runner: Runner, state: segments.Scope, parent: "Scope | None" = None) -> None:
        self._runner = runner
        self._owner = state
        self._parent = parent  # keeps the scheduler open
        self._refusal = None if parent is None else "a scope is used inside `with gpu.scope() as scope:`"
        self._count = itertools.count()
        """Of the nodes and runs that it has declared."""
        self._release = runner.mailbox.put
        self._small_need, self._known_launches = runner.checks.small_need, runner.checks.known_launches

    def event(self, *, name: str | None = None) -> UserEvent:
        """An event that the caller completes, with `set(value)` or `fail(error)`."""
        self._check_open()
        signal = pending(Signal(name, caller(), (), None), self._owner)
        event = UserEvent(self._runner, signal, self)
        self._owner.needs_join = True  # the driver may have yet to hear that it has failed
        self._runner.put(signal)
        return event

    def run(
        self,
        graph: Graph | Plan,
        inputs: Mapping[str, Any] | None = None,
        *,
        outputs: Mapping[str, Any] | None = None,
        after: Event | Iterable[Event] | None = None,
        name: str | None = None,
    ) -> Event:
        """Run a graph or a plan. The result maps output names to arrays.

        An input is an array, a parameter's value or a `Buffer`. `outputs` gives arrays or buffers
        to write to. Arrays are borrowed until the event completes.
        """
        self._check_open()
        inputs, outputs = {} if inputs is None else inputs, {} if outputs is None else outputs
        for given in (inputs, outputs):
            for value in given.values() if isinstance(given, dict | Mapping) else ():
                if type(value) is Buffer:
                    self._check_usable(access_of(value).storage)
                elif type(value) in (Input, Output):
                    raise UsageError(PLACEHOLDER_OUTSIDE_GRAPH)
        if not isinstance(graph, Plan | Graph):
            raise UsageError(f"run takes a Graph or a Plan, not {type(graph).__name__}")
        runner, earlier = self._runner, () if after is None else self._nodes(after)
        plan = graph._compiled_for(runner.memory_limit)
        if runner.tilings:
            (signature := plan.signature).check_names(inputs, outputs)
            arrays = [(a, writes) for some, writes in signature.given_arrays(inputs, outputs) for a in some]
            accesses = signature.given_accesses(inputs, outputs)
            earlier = [*earlier, *tiling.to_follow(runner, self._owner, accesses, arrays + signature.arrays)]
        next(self._count)
        end = pending(Run(name, caller(), ()), self._owner, earlier)
        return Event(runner, end, declare_run(runner, plan, inputs, outputs, end))

    def scope(self, *, priority: int | None = None, name: str | None = None) -> "Scope":
        """A scope inside this one. A higher `priority` goes first; by default it is this one's."""
        self._check_open()
        self._owner.needs_join = True
        state = segments.Scope(self._owner.family, self._owner, _checked_priority(priority))
        if name is not None:
            state.name = str(name)
        return Scope(self._runner, state, self)

    def gather(self, events: Any) -> Event:
        """For a list, tuple or dict of events: an event of the same container, with their results."""
        found, assemble = take_apart(events, "gather takes")
        earlier, results = self._nodes(found), [event._result for event in found]
        result = Gathered([*earlier, *gathered_in(results)], results, assemble, [])
        return self._declare(Gather(None, caller(), ()), earlier, None, result)

    def recover(self, buffer: Buffer) -> Event[None]:
        """Make a buffer that a dropped or failed node spoiled readable, as the nodes that did run left it."""
        return self._declare(Recover(None, caller(), self._use(buffer, True, True)), ())

    def ping(self) -> Event[None]:
        """A tiny round trip on each device, ahead of other work. It fails with `DeviceLostError`."""
        origin, devices = caller(), range(len(self._runner.adapters))
        pings = [self._declare(Ping(f"ping device {each}", origin, (), each), ()) for each in devices]
        return self._declare(Gather("ping", origin, ()), self._nodes(pings)) if pings[1:] else pings[0]

    def cancel(self) -> None:
        """Drop all that is not yet submitted, inner scopes' work included. The scope stays usable."""
        runner = self._runner
        for tiles in tiling.within(runner, self._owner):
            tiles.cancel()
        runner.do(runner.engine.drop, self._owner)
        runner.catch_up()

    def trace(self, per_kernel: bool = False) -> Tracing:
        """`with` or `async with` it to record the nodes declared meanwhile, in this scope and those inside.

        By default the schedule is left alone, and whole submissions are timed. `per_kernel=True`
        submits and times each kernel by itself, which ends the overlap.
        """
        return Tracing(self._runner, self._owner, per_kernel)

    @property
    def priority(self) -> int:
        return self._owner.priority

    @property
    def name(self) -> str | None:
        return self._owner.name

    def map(
        self,
        function: Callable[["Scope", Any], Any] | Graph | Plan,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ahead: int | None = None,
        ordered: bool = True,
        progress: bool = False,
        priority: int | None = None,
        return_exceptions: bool = False,
        concurrent_io: bool = False,
    ) -> Stream:
        """Call `function(scope, item)`, which returns an event or a container of them, and yield the results.

        For a graph or a plan, each item is its inputs. At most `ahead` items are pulled and not yet
        yielded. `ordered=False` yields results as they finish. `progress=True` shows a bar, with tqdm.
        `return_exceptions=True` yields an item's error in its place. The items' `copy_in` functions run one
        at a time in order, and so do their `copy_out` functions, unless `concurrent_io=True`.
        """
        self._check_open()
        new_scope = partial(self.scope, priority=_checked_priority(priority))
        options = Options(ahead, ordered, return_exceptions, concurrent_io)
        return Stream(self._runner, new_scope, function, items, options, progress)

    def map_tiles(
        self,
        function: Callable[..., Any],
        source: Any,
        out: Any = None,
        *,
        chunks: int | Sequence[int | None] | None = None,
        depth: int | Sequence[int] = 0,
        boundary: str | complex = "reflect",
        progress: bool = False,
        priority: int | None = None,
        after: Event | Iterable[Event] | None = None,
    ) -> Event:
        """Call `function(tile, *buffers)` for each tile of `source`, and store what it returns in `out`.

        Each is an array of NumPy, Zarr or HDF5, or a tuple of them. The result is `out`, or a new array.
        A buffer has a halo of `depth`, which `boundary` fills beyond the array's edges, as in scipy.ndimage.
        `chunks` is a tile's shape without the halo; by default it suits the limit and the stores' own chunks.
        """
        self._check_open()
        runner, earlier = self._runner, self._nodes(after)
        if runner.is_in_a_tile():
            raise UsageError("map_tiles cannot be called from the function of another")
        job = Job(function, source, out, chunks, depth, boundary, runner.memory_limit, len(runner.adapters))
        tiles = tiling.Tiling(runner, self, job, progress, priority)
        tiles.start(self, [Event(runner, node) for node in earlier])
        return tiles.event

    def room(self, pending: int = 1024) -> Event:
        """An event that completes once no more than `pending` nodes are unfinished.

        Wait for it in a loop that could otherwise declare without end.
        """
        if not isinstance(pending, int) or pending < 0:
            raise UsageError(f"pending= is a number of nodes, not {pending!r}")
        return Event(self._runner, self._join(Join("room", caller(), (), leaving=pending)))

    def lend(self, buffer: Buffer) -> Loan:
        """`with` or `async with` it for the buffer's `wgpu.GPUBuffer`, once earlier nodes are done."""
        self._use(buffer, True, True)
        if buffer.base or not buffer.nbytes:
            raise UsageError("only a whole buffer that is not empty can be lent")
        declare = partial(self._declare_loan, buffer, caller())
        return Loan(self._runner, partial(self.event, name="end of loan"), declare)

    async def wait(self) -> None:
        """Wait for everything declared so far, and raise the failures that nobody has seen."""
        join = self._join(Join("wait", caller(), ()))
        try:
            await settled(self._runner, join)
        finally:
            self._withdraw(join)
        self._raise_unseen(join)

    def wait_sync(self, timeout: float | None = None) -> None:
        """As `wait`, but blocking."""
        join = self._join(Join("wait", caller(), ()))
        try:
            block_on(self._runner, join, timeout)
        finally:
            self._withdraw(join)
        self._raise_unseen(join)

    def __enter__(self) -> Self:
        (self._parent or self)._check_open()
        if self._parent is not None:
            if self._owner.closed or self._refusal is None:
                raise UsageError("a scope can be entered only once")
            self._refusal = None
            self._runner.scopes[self._owner] = None
        return self

    async def __aenter__(self) -> Self:
        return self.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            return self._abort(error)
        try:
            for end in self._ends_of_tilings() if self._runner.tilings else ():
                block_on(self._runner, end)
            if (join := self._leave(cancel=False)) is not None:
                block_on(self._runner, join)
        except BaseException as interruption:
            self._abort(interruption)
            raise
        self._raise_unseen(join)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            return await self._abort_async(error)
        try:
            for end in self._ends_of_tilings() if self._runner.tilings else ():
                await settled(self._runner, end)
            if (join := self._leave(cancel=False)) is not None:
                await settled(self._runner, join)
        except BaseException as interruption:
            await self._abort_async(interruption)
            raise
        self._raise_unseen(join)

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<{type(self).__name__}{name} of priority {self.priority}>"

    def _declare(self, node: Node, after: Sequence[Node], payload: Any = None, result: Any = None) -> Event:
        runner = self._runner
        if self._refusal or runner.unusable or runner.mailbox.count() + runner.root.pending >= MOST_PENDING:
            self._check_open()
        if runner.tilings:
            after = [*after, *self._tilings_before(node)]
        node.owner, node.after, node.outcome = self._owner, after, False
        event = _new_event()
        event._runner, event._node, event._result = runner, node, result
        next(self._count)
        if payload is not None:
            runner.tables.payloads[node] = payload
        runner.put(node)
        return event

    def _declare_indirect(self, node: Node, after: Sequence[Node], grid: Event) -> Event:
        return self._declare(node, after, grid._result)

    def _declare_upload(self, parts: Parts, after: Sequence[Node], copy: bool) -> Event:
        send, source, _ = lower_upload(parts)
        region, runner = send.region, self._runner
        if region is None or copy or send.accesses[0].storage.nbytes >= self._small_need - 3:
            self._check_node(Upload(*parts))
        if region is None or not copy:
            event = self._declare(send, after, source)
            if region is not None:
                # Only now: an earlier writer of the array has either finished, or will be found pending.
                region.sample = region.form.sample(source)
            return event
        after = [*after, *self._tilings_before(send)]
        runner.put(partial(runner.intake.before_snapshot, region, is_stale := Later()))
        event = Event(runner, pending(send, self._owner, after))
        next(self._count)
        runner.put(partial(runner.intake.snapshot, send, source, source.copy(order="K"), is_stale))
        return event

    def _declare_download(self, parts: Parts, after: Sequence[Node], answer: Any, counted: bool) -> Event:
        _, _, (access,), _, _, target = parts
        if access.storage.nbytes >= self._small_need - 3 or (answer is None and target is not None):
            self._check_node(Download(*parts))
        fetch, payload, result = lower_download(parts, answer, counted)
        return self._declare(fetch, after, payload, result)

    def _declare_host(self, node: Host, after: Sequence[Node], inputs: Sequence[Event]) -> Event:
        self._check_node(node)
        gathered = gathered_in(results := [each._result for each in inputs])  # it gets their arrays too
        step, function, result = lower_host(node, [*after[: len(inputs)], *gathered], results)
        return self._declare(step, [*after, *gathered], function, result)

    def _declare_loan(self, buffer: Buffer, origin: Origin, returned: Event) -> Event:
        accesses, runner = self._use(buffer, True, True), self._runner
        self._check_node(begin := pending(nodes.Loan(None, origin, accesses, begins=True), self._owner))
        begin.after = self._tilings_before(begin)
        end = pending(nodes.Loan("return", origin, accesses, begins=False), self._owner, [returned._node])
        begun = Event(runner, begin, lent := Later())
        runner.tables.payloads[begin] = lent
        runner.put(partial(runner.engine.declare, [begin, end]))  # both or neither
        return begun

    def _tile(self, place: Place, of: tiling.Tiling) -> "Tile":
        self._owner.needs_join = True
        return Tile(self._runner, segments.Scope(self._owner.family, self._owner), self, place, of)

    def _tilings_before(self, node: Node) -> list[Node]:
        return tiling.to_follow(self._runner, self._owner, node.accesses, tiling.touched_by(node))

    def _ends_of_tilings(self) -> list[Node]:
        """To wait for these spares declaring all their tiles at once."""
        if ends := [tiles.event._node for tiles in tiling.within(self._runner, self._owner)]:
            self._runner.check_may_wait()
        return ends

    def _leave_tilings(self, cancel: bool) -> None:
        """No tile can be declared in this scope from now on, or use its buffers."""
        for tiles in tiling.within(self._runner, self._owner):
            (tiles.cancel if cancel else tiles.declare_rest)()
        if not cancel:
            freed = [Access(each, 0, each.nbytes, False, True) for each in list(self._owner.storages)]
            tiling.to_follow(self._runner, self._owner, freed, ())

    def _check_node(self, node: Node) -> None:
        self._check_open()
        self._runner.checks.node(node)

    def _accept(self, storage: Storage) -> None:
        is_usual = storage.nbytes <= self._small_need and storage.home is None
        if self._refusal or self._runner.unusable or not is_usual:
            self._check_open()
            self._runner.checks.buffer(storage)
        self._owner.storages[storage] = None

    def _check_open(self) -> None:
        if refusal := self._runner.unusable or self._refusal:
            raise UsageError(refusal)
        if self._runner.mailbox.count() + self._runner.root.pending >= MOST_PENDING:
            raise UsageError(
                f"{MOST_PENDING:,} nodes are pending. Wait inside the loop, with `await gpu.room()` or "
                "`gpu.room().result()`, or use map() or wait()"
            )

    def _join(self, join: Join) -> Join:
        if self._runner.unusable:
            raise UsageError(self._runner.unusable)
        self._runner.put(pending(join, self._owner))
        return join

    def _withdraw(self, join: Join) -> None:
        if not join.outcome:
            self._runner.do(self._runner.engine.withdraw, join)

    def _leave(self, cancel: bool) -> Join | None:
        """Returns what to wait for, unless all its nodes have succeeded already."""
        state, runner = self._owner, self._runner
        if runner.tilings:
            self._leave_tilings(cancel)
        # This is read first, since a failure is noted before it is counted.
        idle = next(self._count) == state.settled and not (self._refusal or state.needs_join)
        self._refusal = "this scope has been left" if self._parent else "this scheduler is closed"
        state.closed = True
        if self._parent is not None:
            runner.scopes.pop(state, None)
        if state.storages and not runner.stopped:
            runner.put(partial(runner.engine.declare, list(state.storages)))
        join = None if idle else pending(Join("leave", INTERNAL, ()), state)
        if join is not None and not runner.stopped:
            runner.put(partial(runner.engine.cancel, join) if cancel else join)
        return join

    def _abort(self, error: BaseException | None) -> None:
        if (join := self._leave(cancel=True)) is not None:
            self._await_drop(join, error)

    async def _abort_async(self, error: BaseException | None) -> None:
        if (join := self._leave(cancel=True)) is None:
            return
        try:
            if not isinstance(error, GeneratorExit):
                await self._drain(join)
        finally:
            # asyncio's own cancellation gets past a shield, and no array may be written after this.
            self._await_drop(join, error)

    def _await_drop(self, join: Join, error: BaseException | None) -> None:
        if not self._runner.is_needed_here():
            self._runner.block(join, None)
        self._report_unseen(join, error)

    async def _drain(self, join: Join) -> None:
        with anyio.CancelScope(shield=True):
            await settled(self._runner, join, checked=False)

    def _raise_unseen(self, join: Join | None) -> None:
        if join is None:
            return
        if not join.outcome and self._owner.own:
            raise TaskGraphError(self._runner.unusable)
        if errors := unseen(self._runner, join):
            first, *others = errors
            for other in others[:20]:
                first.add_note(f"Also: {other}")
            if len(others) > 20:
                first.add_note(f"And {len(others) - 20} more failures.")
            raise first

    def _report_unseen(self, join: Join, leaving_with: BaseException | None) -> None:
        """Another exception is on its way out, and may be a cancellation that nobody will look at."""
        for error in unseen(self._runner, join):
            logger.error("a node failed in a scope that was cancelled or left with an error", exc_info=error)
            if isinstance(leaving_with, Exception) and not isinstance(leaving_with, Cancelled):
                leaving_with.add_note(f"Also: {error}")


class Tile(Scope, TileScope):
    """The scope of one tile of `map_tiles`."""

    def __init__(
        self, runner: Runner, state: segments.Scope, parent: Scope, place: Place, of: tiling.Tiling
    ) -> None:
        super().__init__(runner, state, parent)
        self._tiling = of
        self.inner: tuple[slice, ...] = place.inner
        """The slices of its buffers without the halo."""
        self.region: tuple[slice, ...] = place.region
        """The same elements' slices of the whole array."""

    def _accept(self, storage: Storage) -> None:
        super()._accept(storage)
        storage.spare = self._tiling.block_sizes.spare_for(storage)

    def _tilings_before(self, node: Node) -> list[Node]:
        if not self._tiling.is_oldest:
            return super()._tilings_before(node)
        self._tiling.uses.add_tiles_node(node.accesses)
        return self._tiling.gates

    def _copy_in_picks(self, buffer: Buffer, array: Array, picks: Picks) -> None:
        region = Region(array, buffer.dtype, True, picks)
        self._declare(Send(None, caller(), self._use(buffer, False, True), region), (), array)
        region.sample = region.form.sample(array)


def _checked_priority(priority: Any) -> int | None:
    try:
        return None if priority is None else operator.index(priority)
    except TypeError:
        raise UsageError(f"priority= is a whole number, and higher goes first; got {priority!r}") from None
