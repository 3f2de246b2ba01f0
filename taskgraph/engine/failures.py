"""What went wrong, shared by the culprit and the nodes that it took with it."""

import traceback
from dataclasses import dataclass

from taskgraph.errors import Cancelled, NodeError, TaskGraphError
from taskgraph.graph.buffers import NEVER, Owner
from taskgraph.graph.nodes import Node


@dataclass(eq=False)
class Failure:
    kind: type[TaskGraphError]
    reason: str
    culprit: Node
    owner: Owner
    cause: BaseException | None = None
    """Only carried. The engine never looks at it."""
    parent: "Failure | None" = None
    seen: bool = False
    seen_at: int = NEVER
    """The id of the first node that was declared after the user saw it."""

    @classmethod
    def of(cls, node: Node, owner: Owner, cause: BaseException) -> "Failure":
        described = "".join(traceback.format_exception_only(cause)).strip()
        return cls(NodeError, f"failed: {described}", node, owner, cause)

    def as_fault(self, node: Node, owner: Owner) -> "Failure":
        """For the readers of what `node` should have written. They were not dropped, and must be told."""
        if self.kind is not Cancelled:
            return self
        return Failure(NodeError, "was dropped before it wrote the data", node, owner, self.error(node))

    def error(self, node: Node) -> TaskGraphError:
        message = f"{self.culprit} {self.reason}"
        error = self.kind(message if node is self.culprit else f"{node} could not run, because {message}")
        error.__cause__ = self.cause
        return error
