"""What went wrong, shared by the culprit and the nodes that it took with it."""

import traceback

from taskgraph.errors import Cancelled, NodeError, TaskGraphError
from taskgraph.graph.buffers import NEVER
from taskgraph.graph.nodes import Node

Kind = type[TaskGraphError]


class Failure:
    parent: "Failure | None" = None
    """The same failure in the scope that it came from."""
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

    def inherited_by(self, node: Node) -> "Failure":
        """The failure to give a node that depends on a failed one.

        Seeing an error excuses only that scope's nodes, declared by then. Others get a failure of
        their own, or they would leave their outputs unwritten without a word.
        """
        scope = node.owner
        if self.kind is Cancelled or (self.owner is scope and node.id < self.seen_at):
            return self
        inherited = scope.inherited = scope.inherited or {}
        heir: Failure | None = inherited.get(self)
        if heir is None or node.id >= heir.seen_at:
            heir = inherited[self] = Failure(self.kind, "", node, self.cause)
            heir.message, heir.culprit, heir.parent = self.message, self.culprit, self
        return heir

    def as_fault(self, node: Node) -> "Failure":
        """For the readers of what `node` should have written. They were not dropped, and must be told."""
        if self.kind is not Cancelled:
            return self
        return Failure(NodeError, "was dropped before it wrote the data", node, self.error(node))

    def error(self, node: Node) -> TaskGraphError:
        consequence = "" if node.id == self.culprit else f"{node} could not run, because "
        error = self.kind(consequence + self.message)
        error.__cause__ = self.cause
        return error
