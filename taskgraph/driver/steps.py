"""Calls the user's functions: host steps, plain or async, and transfer functions."""

import contextvars
import inspect
import logging
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import anyio
import numpy as np

from taskgraph.backends.protocol import Backend
from taskgraph.driver.loops import Loop
from taskgraph.driver.mail import Ended
from taskgraph.driver.tables import Calling
from taskgraph.driver.tickets import Function, Ticket
from taskgraph.driver.workers import Workers
from taskgraph.engine.failures import Failure
from taskgraph.engine.protocol import Lost, Message, ViewDropped
from taskgraph.errors import DeviceLostError, UsageError
from taskgraph.graph.nodes import Download, Host, ResultOf, Upload
from taskgraph.host.arrays import Array

logger = logging.getLogger("taskgraph")

Post = Callable[[Ended], None]
Send = Callable[[Message], None]

# Steps may block, and a blocked one must not hold up the others.
_MOST_THREADS = 512

current_step: contextvars.ContextVar[Ticket | None] = contextvars.ContextVar("taskgraph step", default=None)


class Steps:
    def __init__(self, post: Post, send: Send) -> None:
        self._post, self._send = post, send
        self.workers = Workers("step", _MOST_THREADS)
        self._async: dict[Ticket | None, tuple[Loop, anyio.CancelScope | None]] = {}

    def start(self, job: Calling, backends: Sequence[Backend]) -> None:
        ticket = job.ticket
        function: Function = ticket._payload
        function.running = True
        if function.variables is None:
            self.workers.submit(
                partial(
                    contextvars.Context().run, call_transfer_function, job, backends, self._post, self._send
                )
            )
            return
        call, variables = bind_arguments(ticket), function.variables.copy()
        variables.run(current_step.set, ticket)
        if inspect.iscoroutinefunction(call.func) and function.loop is not None:
            self._start_async(ticket, call, function.loop, variables)
        else:
            self.workers.submit(partial(variables.run, self._run_plain, ticket, call, function.loop))

    def interrupt(self, ticket: Ticket) -> None:
        if (running := self._async.get(ticket)) is not None:
            running[0].call_soon(self._cancel, ticket)

    def any_on_thread(self, thread: int) -> bool:
        return any(self.needs_thread(each, thread) and each and not each._state for each in list(self._async))

    def needs_thread(self, ticket: Ticket | None, thread: int) -> bool:
        """Whether it is an async step whose loop runs on that thread."""
        running = self._async.get(ticket)
        return running is not None and running[0].thread == thread

    def _run_plain(self, ticket: Ticket, call: Callable[[], Any], loop: Loop | None) -> None:
        started, result, error = time.perf_counter(), None, None
        try:
            result = None if ticket._state else call()
            if inspect.iscoroutine(coroutine := result):
                if loop is not None:
                    self._start_async(ticket, lambda: coroutine, loop, contextvars.copy_context())
                    return
                result = anyio.run(lambda: coroutine)
        except BaseException as raised:
            error = raised
        self._post(_ended(ticket, result, error, started))

    def _start_async(
        self, ticket: Ticket, call: Callable[[], Awaitable[Any]], loop: Loop, variables: contextvars.Context
    ) -> None:
        self._async[ticket] = loop, None
        # A loop that ends first drops the call without a word.
        unstarted = weakref.finalize(call, self._never_ran, ticket)
        unstarted.atexit = False
        step = partial(self._run_async, ticket, call, loop, unstarted)
        if not loop.call_soon(loop.spawn, step, variables, unstarted):
            unstarted()

    def _never_ran(self, ticket: Ticket) -> None:
        del self._async[ticket]
        error = UsageError("the event loop that declared this step has ended")
        self._post(_ended(ticket, None, error, time.perf_counter()))

    async def _run_async(
        self, ticket: Ticket, call: Callable[[], Awaitable[Any]], loop: Loop, unstarted: Any
    ) -> None:
        unstarted.detach()
        started, result = time.perf_counter(), None
        error: BaseException | None = None
        try:
            with anyio.CancelScope() as scope:
                self._async[ticket] = loop, scope
                result = None if ticket._state else await call()
        except BaseException as raised:
            error = raised
            if isinstance(raised, anyio.get_cancelled_exc_class()):
                raise
        finally:
            del self._async[ticket]
            self._post(_ended(ticket, result, error, started))

    def _cancel(self, ticket: Ticket) -> None:
        if (running := self._async.get(ticket)) is not None and running[1] is not None:
            running[1].cancel()


def bind_arguments(ticket: Ticket) -> partial[Any]:
    node: Host = ticket._payload.node
    values = [
        ticket._after[arg.position]._result if isinstance(arg, ResultOf) else arg for arg in node.arguments
    ]
    return partial(node.function, *values)


def failure_of(ticket: Ticket, error: BaseException) -> Failure:
    return Failure.of(ticket._node, ticket._owner, error)


def log_late(failure: Failure) -> None:
    if isinstance(failure.cause, Exception):
        logger.error("a function raised after it was dropped", exc_info=failure.error(failure.culprit))


def _ended(
    ticket: Ticket, result: Any, error: BaseException | None, started: float, kept: bool = False
) -> Ended:
    ticket._payload.running = False
    failure = None if error is None else failure_of(ticket, error)
    if failure is not None and ticket._state:  # the driver may have stopped since, and would never hear
        log_late(failure)
        failure = None
    return Ended(ticket, result, failure, kept, started, time.perf_counter())


class _Window:
    """The base of the array that a transfer function sees. It lives exactly as long as any view of that."""

    def __init__(self, memory: Array, buffer: object) -> None:
        self.__array_interface__ = memory.__array_interface__
        self._keeps_alive = buffer, memory


def call_transfer_function(job: Calling, backends: Sequence[Backend], post: Post, send: Send) -> None:
    ticket, block, started = job.ticket, job.block, time.perf_counter()
    node: Upload | Download = ticket._payload.node
    function: Any = node.source if isinstance(node, Upload) else node.target
    memory = None if block is None else backends[block.device].memory(block)
    if block is not None and memory is None:
        lost = backends[block.device].lost or DeviceLostError()
        send(Lost(block.device, lost))
        ended = _ended(ticket, None, None, started)
        ended.failure = Failure(
            DeviceLostError, "failed, because the device was lost", ticket._node, ticket._owner, lost
        )
        post(ended)
        return
    current_step.set(ticket)
    array: Any
    result, error, watch = None, None, None
    try:
        if block is None or memory is None:
            array = (
                np.zeros(node.shape, node.dtype)
                if job.array is None
                else job.array.view(node.dtype).reshape(node.shape)
            )
        else:
            raw = np.asarray(
                _Window(memory[job.at :][: node.accesses[0].nbytes], backends[block.device].buffer(block))
            )
            if isinstance(node, Upload):
                raw.fill(0)
            watch, array = weakref.ref(raw.base), raw.view(node.dtype).reshape(node.shape)
            del raw
        result = _checked(function(array), array, isinstance(node, Upload))
        if isinstance(node, Upload):
            result = array if block is None else None
    except BaseException as raised:
        result, error = None, raised
        traceback.clear_frames(raised.__traceback__)  # or the error would keep the view
    array = None
    window = watch and watch()
    if window is not None and error is None and isinstance(node, Upload):
        # A block that stays mapped cannot go to the device, so its content goes by another.
        result = np.array(window).view(node.dtype).reshape(node.shape)
    post(_ended(ticket, result, error, started, kept=window is not None))
    if window is not None:
        weakref.finalize(window, send, ViewDropped(ticket._id)).atexit = False
    del window  # the error's traceback holds this frame


def _checked(result: Any, array: Array, fills: bool) -> Any:
    if inspect.iscoroutine(result):
        result.close()
        raise UsageError("a transfer function cannot be async: use a host step, then an ordinary transfer")
    if (
        fills
        and isinstance(result, np.ndarray)
        and result.ndim
        and result.size
        and not np.may_share_memory(result, array)
    ):
        raise UsageError("a copy_in function must fill the array that it is given, as in view[...] = data")
    return result
