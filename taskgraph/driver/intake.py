"""Reads the mail: nodes and abandoned storages, which go to the engine, and functions to call."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from taskgraph.driver.payloads import Later
from taskgraph.driver.steps import log_late
from taskgraph.driver.tables import Tables
from taskgraph.engine.core import Engine
from taskgraph.engine.failures import Failure
from taskgraph.graph.buffers import Storage
from taskgraph.graph.nodes import Node, Run, Send, WithArray
from taskgraph.host.arrays import Array
from taskgraph.host.forms import Region, given_to_a_step

_MOST_NODES = 512  # of a run at a time, so that the device starts on a long one while the rest is made


class Intake:
    def __init__(self, engine: Engine, tables: Tables) -> None:
        self._engine, self._tables = engine, tables

    def read(self, mail: list[Any]) -> None:
        for are_functions, items in groupby(mail, callable):
            if are_functions:
                for function in items:
                    function()
            else:
                self._engine.declare(list(items))

    def run(self, items: Iterator[Node | Storage], end: Run, payloads: dict[Node, Any]) -> None:
        self._tables.payloads.update(payloads)
        while some := list(islice(items, _MOST_NODES)):
            self._engine.declare(some, end)

    def before_snapshot(self, region: Region, is_stale: Later) -> None:
        """A copy of an array is right only if no node that writes it was pending before it began."""
        is_stale.value = self._engine.flow.is_written(region)

    def snapshot(self, node: Send, source: Array, copy: Array, is_stale: Later) -> None:
        if node.region is not None and not is_stale.value:
            node.region, node.private, source = Region(copy, node.region.form.packed, True), True, copy
        self._tables.payloads[node] = source
        self._engine.declare([node])

    def ended(self, node: WithArray, result: Later, value: Any, failure: Failure | None, kept: bool) -> None:
        """A function has returned, or the user has completed an event."""
        if node.segment is None or self._engine.closed:
            return
        if node not in node.segment.failures:
            result.value = value
        elif failure is not None:
            self._tables.jobs.append(partial(log_late, failure, node))
        region = None
        if isinstance(value, np.ndarray):
            region = Region(value, value.dtype, True) if type(node) is Send else given_to_a_step(value)
        self._engine.returned(node, failure, region, kept)
