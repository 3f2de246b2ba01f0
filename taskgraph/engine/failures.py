"""What went wrong, shared by the culprit and the nodes that it took with it."""

import traceback

from taskgraph.errors import Cancelled, NodeError, TaskGraphError
from taskgraph.graph.buffers import NEVER, Storage
from taskgraph.graph.nodes import Node
from taskgraph.host.forms import Region

Kind = type[TaskGraphError]


class Failure:
    parent: "Failure | None" = None
    """The same failure in the scope that it came from."""
    route = ""
    """What it has spread through, where the user may not know that this is shared."""
    seen = False
    seen_at = NEVER
    """The id of the first node that was declared after the user saw it."""

    def __init__(self, kind: Kind, reason: str, culprit: Node, cause: BaseException | None = None) -> None:
        """It does not keep the culprit, whose outcome it is: the cycle would keep the cause's frames."""
        self.kind, self.message, self.cause = kind, f"{culprit} {reason}", cause
        self.culprit, self.owner = culprit.id, culprit.owner

    @classmethod
    def of(cls, node: Node, cause: BaseException) -> "Failure":
        described = "".join(traceback.format_exception_only(cause)).strip()
        return cls(NodeError, f"failed: {described}", node, cause)

    @property
    def is_news(self) -> bool:
        """Whether the user has yet to learn of it."""
        return self.kind is not Cancelled and self.seen_at == NEVER

    def inherited_by(self, node: Node, through: Storage | Region | None = None) -> "Failure":
        """The failure to give a node that depends on a failed one.

        Seeing an error excuses only that scope's nodes, declared by then. Others get a failure of
        their own, or they would leave their outputs unwritten without a word.
        """
        scope, heir = node.owner, self
        if self.kind is Cancelled:
            return self
        if self.owner is not scope or node.id >= self.seen_at:
            inherited = scope.inherited = scope.inherited or {}
            if (heir := inherited.get(self, self)) is self or node.id >= heir.seen_at:
                heir = inherited[self] = Failure(self.kind, "", node, self.cause)
                heir.message, heir.culprit, heir.parent = self.message, self.culprit, self
                heir.route = self.route if through is None else ""
        if through is not None and not heir.route:
            heir.route = _route(through)
        return heir

    def as_fault(self, node: Node) -> "Failure":
        """For the readers of what `node` should have written. They were not dropped, and must be told."""
        if self.kind is not Cancelled:
            return self
        return Failure(NodeError, "was dropped before it wrote the data", node, self.error(node))

    def error(self, node: Node) -> TaskGraphError:
        is_own = node.id == self.culprit
        error = self.kind(
            self.message if is_own else f"{node} could not run, because {self.message}{self.route}"
        )
        error.__cause__ = self.cause
        return error


def _route(shared: Storage | Region) -> str:
    if isinstance(shared, Storage):
        return (
            f"\nThe failure spread through {shared}, which both use and the first may write. To part them, "
            "declare its binding `read` where a kernel only reads it, or give each a buffer of its own."
        )
    return (
        f"\nThe failure spread through a writable array of {shared.form.dtype} {shared.form.shape}, which "
        "both use. To part them, make it read-only with `array.flags.writeable = False` if host steps only "
        "read it, or give each a copy of its own."
    )
