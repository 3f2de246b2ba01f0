"""Segments, the unit of scheduling, and the engine's record of a scope."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from taskgraph.engine.batches import Batch, Block
from taskgraph.engine.failures import Failure
from taskgraph.engine.protocol import Declare
from taskgraph.engine.states import BLOCKED, TRANSITIONS
from taskgraph.errors import Cancelled
from taskgraph.graph.buffers import Access, Owner, Storage
from taskgraph.graph.nodes import Node
from taskgraph.host.forms import Region

_EMPTY: Mapping[Any, Any] = MappingProxyType({})

Part = tuple[int, "Segment", int, int, Any]
"""A segment's nodes in one batch: a running number, the segment, the first id, the end, and the batch."""


class Segment:
    """Consecutive nodes of one scope, which are issued in program order and need no edges among them.

    A node stands alone in its segment if it may have to wait for more than the issue of earlier ones.
    What most segments never need has its default on the class, which is quicker to make but slower to read.
    """

    may_wait_long = False
    """It stands alone for more than a compile."""
    gates: Mapping[int, bool] = _EMPTY
    """The nodes that it was declared after and waits for: until they are done, or if False, issued."""
    in_order = False
    """It must not take the express line."""

    # Known only once it has had to wait.
    positions: dict[Storage, list[int]] | None = None
    earlier: "Segment | None" = None
    later: "Segment | None" = None
    """Its neighbours among those of its scope that are not yet issued."""
    growth = 0
    """The bytes that it leaves allocated, with those of the later ones that have passed it."""
    passed_by = 0

    # For a transfer function or a copy between devices.
    staging: Block | None = None
    region: Region | None = None
    returned = False
    device: int | None = None
    relayed = relay_device = 0
    relay_batch: Batch | None = None

    # For the end of a graph's run.
    nodes_left = 0
    causes: Mapping[int, Failure] = _EMPTY

    def __init__(self, scope: "Scope", declared: Declare, first: int) -> None:
        self.scope, self.declared = scope, declared
        self.first = self.next = self.stop = first
        """Its ids are `first:stop`, and those before `next` have been issued."""
        self.state = BLOCKED
        self.unsettled = self.unfinished = self.blockers = 0
        self.alone = self.issued = False
        self.awaits_writer = False
        """An earlier node writes its source, so what that held at the call means nothing."""
        self.followers: list[Segment] | None = None
        """They wait until this is issued."""
        self.awaited: list[int] | None = None
        """Its nodes that are others' gates until it is issued."""
        self.failures: Mapping[int, Failure] = _EMPTY
        self.run: Segment | None = None
        self.parts: tuple[Part, ...] = ()
        self.accesses: Sequence[Access] | None = None
        """Known only once it has had to wait."""

    def move(self, event: str) -> None:
        try:
            self.state = TRANSITIONS[self.state][event]
        except KeyError:
            raise RuntimeError(f"a segment that is {self.state.value} cannot {event}") from None

    def node(self, id: int) -> Node:
        return self.declared.nodes[id - self.declared.first]

    def nodes(self, start: int) -> list[Node]:
        return self.declared.nodes[start - self.declared.first : self.stop - self.declared.first]


class Scope:
    """It exists only while the scope has something pending."""

    level = peak = base = ahead = promised = 0
    """Run one call at a time, the waiting segments add `peak` bytes at most, and `level` in the end."""
    issued_level = 0
    newest: Segment | None = None
    last_function = 0
    steps_running = 0

    def __init__(self, owner: Owner, parent: "Scope | None") -> None:
        self.owner = owner
        self.ancestors: tuple[Scope, ...] = () if parent is None else (parent, *parent.ancestors)
        self.own = self.pending = 0
        """Unsettled nodes: its own, and those together with its inner scopes'."""
        self.segments: OrderedDict[Segment, None] = OrderedDict()
        """Those with unsettled nodes, inner scopes' included, as declared."""
        self.joins: OrderedDict[Segment, None] | None = None
        self.rooms: list[tuple[int, int, Segment]] | None = None
        self.ready: list[tuple[int, Segment]] = []
        self.started = False
        """It has taken memory for what it has pending."""
        self.oldest: Segment | None = None
        self.ordinary: Batch | None = None
        """The latest ordinary batch with any of its nodes."""

    def inherit(self, failure: Failure, id: int) -> Failure:
        """The failure to give one of its nodes that depends on a failed one.

        Seeing an error excuses only that scope's nodes, declared by then. Others get a failure of
        their own, or they would leave their outputs unwritten without a word.
        """
        if failure.kind is Cancelled or (failure.owner is self.owner and id < failure.seen_at):
            return failure
        inherited = self.owner.inherited = self.owner.inherited or {}
        heir: Failure | None = inherited.get(failure)
        if heir is None or id >= heir.seen_at:
            heir = Failure(failure.kind, failure.reason, failure.culprit, self.owner, failure.cause, failure)
            inherited[failure] = heir
        return heir


def with_item(mapping: Mapping[Any, Any], key: Any, value: Any) -> dict[Any, Any]:
    """Adds to a mapping that may still be the shared, empty default."""
    own = mapping if isinstance(mapping, dict) else {}
    own[key] = value
    return own
