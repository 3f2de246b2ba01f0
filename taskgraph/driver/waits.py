"""Waiting for a ticket, from plain code or from async code, and reading its outcome."""

import asyncio
import contextvars
import numbers
import threading
import types
from collections.abc import Generator
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from taskgraph.driver.loops import Loop, running_loop
from taskgraph.driver.mail import Do, Waiter
from taskgraph.driver.runner import Runner
from taskgraph.driver.tickets import Ticket
from taskgraph.engine.protocol import Withdrawn
from taskgraph.errors import Cancelled, TaskGraphError, UsageError, WaitTimeoutError
from taskgraph.graph.nodes import Join, Signal

loans: contextvars.ContextVar[tuple[list[None], ...]] = contextvars.ContextVar("taskgraph loans", default=())
"""A list for each loan that this thread or task has taken, which is emptied when it ends."""


def borrows() -> bool:
    return any(loans.get())


def is_settled(ticket: Ticket) -> bool:
    return bool(ticket._state)


def block_on(ticket: Ticket, timeout: float | None = None) -> None:
    runner: Runner = ticket._runner
    if timeout is not None and not isinstance(timeout, numbers.Real):
        raise UsageError(f"timeout= is a number of seconds, not {timeout!r}")
    if ticket._state:
        return
    if type(ticket._node) is not Signal:
        runner.check_may_wait()
    if not runner.block(ticket, timeout):
        raise WaitTimeoutError(f"{ticket._node} is not done after {timeout} s. It {runner.explain(ticket)}")


@types.coroutine
def settled(ticket: Ticket, checked: bool = True) -> Generator[Any, None, None]:
    runner: Runner = ticket._runner
    if ticket._state or runner.stopped:
        yield from anyio.lowlevel.checkpoint().__await__()
        return
    if checked and type(ticket._node) is not Signal:
        runner.check_may_wait()
    is_alone, runner.awaiting = not runner.awaiting, runner.awaiting + 1
    try:
        if is_alone and runner.spin:
            # Waking a loop from another thread takes longer than small work does. So once the other tasks
            # have had a turn, and none of them waits too, the loop is held for a moment.
            yield from (
                asyncio.sleep(0) if asyncio._get_running_loop() else anyio.lowlevel.checkpoint()
            ).__await__()
            if runner.awaiting == 1 and runner.block(ticket, 2 * runner.spin):
                return
        yield from _woken(ticket, runner)
    finally:
        runner.awaiting -= 1


def _woken(ticket: Ticket, runner: Runner) -> Generator[Any, None, None]:
    woken: Any
    if (loop := asyncio._get_running_loop()) is not None:
        woken = loop.create_future()  # a fraction of the cost of anyio's event
        waiter = Waiter(ticket, partial(_resolve, woken), Loop(loop, threading.get_ident()), borrows())
    else:
        event = anyio.Event()
        woken, waiter = event.wait(), Waiter(ticket, event.set, running_loop(), borrows())
    try:
        runner.mailbox.put(waiter)
        runner.mailbox.ring()
        if not runner.stopped:
            yield from woken.__await__()
    except BaseException:
        runner.mailbox.put(Do(partial(runner.tables.waiters.remove, waiter)))
        raise
    finally:
        if loop is None:
            woken.close()


def outcome(ticket: Ticket) -> Any:
    state = ticket._state
    if state is True:
        return None if type(ticket._node) is Join else ticket._result
    if state is False:
        raise Cancelled(f"{ticket._node} was dropped: {ticket._runner.unusable}")
    ticket._runner.see(state)
    raise state.error(ticket._node)


def unseen(join: Ticket) -> list[TaskGraphError]:
    """The failures that a wait has found, which count as seen from now on."""
    failures = [pair for pair in join._result or () if not pair[0].seen]
    errors = [failure.error(node) for failure, node in failures]
    for failure, _ in failures:
        join._runner.see(failure)
    return errors


def withdraw(join: Ticket) -> None:
    if not join._state:
        runner: Runner = join._runner
        runner.do(lambda: runner.intake.tell(Withdrawn(getattr(join, "_id", 0))))


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
