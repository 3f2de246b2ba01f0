"""Waiting for a node, from plain code or from async code, and reading its outcome."""

import asyncio
import numbers
import threading
import types
from collections.abc import Generator
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from taskgraph.driver.loops import Loop, running_loop
from taskgraph.driver.payloads import value_of
from taskgraph.driver.runner import Runner
from taskgraph.driver.waiters import Waiter
from taskgraph.errors import Cancelled, TaskGraphError, UsageError, WaitTimeoutError
from taskgraph.graph.nodes import Join, Node, Signal


def block_on(runner: Runner, node: Node, timeout: float | None = None) -> None:
    if timeout is not None and not isinstance(timeout, numbers.Real):
        raise UsageError(f"timeout= is a number of seconds, not {timeout!r}")
    if node.outcome:
        return
    if type(node) is not Signal:
        runner.check_may_wait()
    if not runner.block(node, timeout):
        raise WaitTimeoutError(f"{node} is not done after {timeout} s. It {runner.explain(node)}")


@types.coroutine
def settled(runner: Runner, node: Node, checked: bool = True) -> Generator[Any, None, None]:
    if node.outcome or runner.stopped:
        yield from anyio.lowlevel.checkpoint().__await__()
        return
    if checked and type(node) is not Signal:
        runner.check_may_wait()
    is_alone, runner.awaiting = not runner.awaiting, runner.awaiting + 1
    loop, waiter = asyncio._get_running_loop(), None
    woken: Any = None
    try:
        if is_alone and runner.spin:
            # Waking a loop from another thread takes longer than small work does. So once the other tasks
            # have had a turn, and none of them waits too, the loop is held for a moment.
            yield from (asyncio.sleep(0) if loop else anyio.lowlevel.checkpoint()).__await__()
            if runner.awaiting == 1 and runner.block(node, 2 * runner.spin):
                return
        if loop is not None:
            woken = loop.create_future()  # a fraction of the cost of anyio's event
            waiter = Waiter(node, partial(_resolve, woken), Loop(loop, threading.get_ident()))
        else:
            woken = anyio.Event()
            waiter = Waiter(node, woken.set, running_loop())
        runner.mailbox.put(partial(runner.tables.waiters.add, waiter))
        runner.mailbox.ring()
        if not runner.stopped:
            yield from (woken if loop else woken.wait()).__await__()
    finally:
        runner.awaiting -= 1
        if waiter is not None and not node.outcome:
            runner.mailbox.put(partial(runner.tables.waiters.remove, waiter))


def outcome(runner: Runner, node: Node, result: Any) -> Any:
    if (state := node.outcome) is True:
        return value_of(result)
    if state is False:
        raise Cancelled(f"{node} was dropped: {runner.unusable}")
    runner.see(state)
    raise state.error(node)


def unseen(runner: Runner, join: Join) -> list[TaskGraphError]:
    """The failures that a wait has found, which count as seen from now on."""
    failures = [pair for pair in join.failures if not pair[0].seen]
    errors = [failure.error(node) for failure, node in failures]
    for failure, _ in failures:
        runner.see(failure)
    return errors


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
