"""A declared node as the driver keeps it, with the user's objects that the engine must not hold."""

import contextvars
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskgraph.driver.loops import Loop
from taskgraph.engine.failures import Failure
from taskgraph.graph.buffers import Owner
from taskgraph.graph.nodes import Download, Fetch, Host, Node, Parts, Send, Step, Upload
from taskgraph.graph.verbs import Handle
from taskgraph.host.forms import Region


class ScopeState(Owner):
    """What the driver knows of a scope."""

    __slots__ = ("failures", "has_children", "has_failed", "settled")

    def __init__(self, family: object, parent: "ScopeState | None" = None) -> None:
        super().__init__(family, parent)
        self.has_children = self.has_failed = False
        self.settled = 0
        self.failures: dict[Failure, Node] = {}
        """Those that nobody has seen."""
        if parent is not None:
            parent.has_children = True


class Ticket(Handle):
    """Events are made of this, so that a node costs one object less. Hence the private names."""

    __slots__ = ("__weakref__", "_after", "_id", "_node", "_payload", "_result", "_runner", "_state")
    _owner: ScopeState
    _id: int

    def __init__(
        self,
        runner: Any,
        owner: ScopeState,
        node: Node,
        after: Sequence["Ticket"] = (),
        payload: Any = None,
        result: Any = None,
    ) -> None:
        self._runner = runner
        self._owner = owner
        self._node = node
        self._after = after
        self._payload = payload
        """Arrays to keep alive, or a `Function`."""
        self._result = result
        self._state: Failure | bool = False
        """True once it has succeeded."""


@dataclass(slots=True, eq=False)
class Function:
    """A host step or a transfer function."""

    node: Upload | Download | Host
    variables: contextvars.Context | None = None
    loop: Loop | None = None
    """Both are those of the caller that declared a host step."""
    running: bool = False
    outputs: tuple[dict[str, Any], str] | None = None
    """Where a graph's run wants its result."""


def lower_upload(parts: Parts) -> tuple[Send, Any]:
    """The node for the engine, and its payload."""
    name, origin, accesses, _, dtype, source = parts
    if isinstance(source, np.ndarray):
        return Send(name, origin, accesses, Region(source, dtype, True)), source
    return Send(name, origin, accesses, None), Function(Upload(*parts))


def lower_download(parts: Parts, answer: Any, counted: bool) -> tuple[Fetch, Any, Any]:
    """The node for the engine, its payload, and its result."""
    name, origin, accesses, shape, dtype, target = parts
    if private := target is None:
        target = answer = np.empty(shape, dtype)
    elif not isinstance(target, np.ndarray):
        return Fetch(name, origin, accesses, None), Function(Download(*parts)), None
    return Fetch(name, origin, accesses, Region(target, dtype, False), private, counted), target, answer


def lower_host(node: Host, loop: Loop | None) -> tuple[Step, Function]:
    regions = [Region(array, array.dtype, False) for array in node.arrays]
    return Step(node.given_name, node.origin, (), regions), Function(node, contextvars.copy_context(), loop)
