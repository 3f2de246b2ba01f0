"""Calls a function on a worker thread once a node has settled."""

import contextvars
import logging
from collections.abc import Callable
from functools import partial

from taskgraph.driver.runner import Runner
from taskgraph.driver.steps import detach_from_caller
from taskgraph.driver.waiters import Waiter
from taskgraph.graph.nodes import Node

logger = logging.getLogger("taskgraph")


def call_when_settled(runner: Runner, node: Node, function: Callable[[], object]) -> None:
    variables = contextvars.copy_context()
    variables.run(detach_from_caller, None)
    job = partial(variables.run, _call, function, node)
    unclaimed = [job]

    def start() -> None:
        """Both threads may get here if the driver is just stopping."""
        try:
            runner.call_back(unclaimed.pop())
        except IndexError:
            return

    if not (node.outcome or runner.stopped):
        runner.mailbox.put(partial(runner.tables.waiters.add, Waiter(node, start, borrows=False)))
    if node.outcome or runner.stopped:
        start()


def _call(function: Callable[[], object], node: Node) -> None:
    try:
        function()
    except BaseException:
        logger.exception("a callback of %s raised", node)
