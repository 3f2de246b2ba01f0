"""Events: the outcome of a node, for async code and for plain code."""

from collections.abc import Generator
from typing import Any

from taskgraph.driver.mail import Ended
from taskgraph.driver.steps import failure_of
from taskgraph.driver.tickets import Ticket
from taskgraph.driver.waits import block_on, outcome, settled
from taskgraph.engine.protocol import Withdrawn
from taskgraph.errors import UsageError


class Event(Ticket):
    """Await it, or call `result()`. A wait that times out or is cancelled stops only that wait."""

    __slots__ = ()

    @property
    def name(self) -> str:
        return self._node.name

    def done(self) -> bool:
        """Whether the node has finished, failed or been dropped."""
        return bool(self._state or self._runner.stopped)

    def result(self, timeout: float | None = None) -> Any:
        """Block until the node is done, then return its result or raise its error."""
        block_on(self, timeout)
        return outcome(self)

    def __await__(self) -> Generator[Any, None, Any]:
        yield from settled(self)
        return outcome(self)

    def __repr__(self) -> str:
        state = (
            "pending"
            if not self.done()
            else "done"
            if isinstance(self._state, bool)
            else self._state.kind.__name__
        )
        return f"<Event of {self._node}: {state}>"


class Awaited(Event):
    """The node behind a user event. It lives while that does, or a node waits for it, and no longer."""

    __slots__ = ()

    def __del__(self) -> None:
        if getattr(self, "_id", 0) and not self._state and not self._runner.stopped:
            self._runner.send(Withdrawn(self._id))


class UserEvent(Event):
    """An event that the caller completes, once, from any thread."""

    __slots__ = ("_claims", "_scope", "_stands_for")

    def __init__(self, awaited: Awaited, scope: object) -> None:
        self._claims: dict[int, object] = {}
        """The first call to complete it claims it, or the driver does so on its behalf."""
        self._stands_for, awaited._payload = awaited, self._claims
        self._owner, self._node = awaited._owner, awaited._node
        self._scope = scope  # a scheduler that nothing else refers to must stay open for it

    def set(self, value: Any = None) -> None:
        self._complete(Ended(self._stands_for, value))

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, BaseException):
            raise UsageError(f"fail takes an exception, such as RuntimeError('why'), not {error!r}")
        self._complete(Ended(self._stands_for, failure=failure_of(self, error)))

    def done(self) -> bool:
        return bool(self._claims) or self._stands_for.done()

    def result(self, timeout: float | None = None) -> Any:
        return self._stands_for.result(None if self._claims else timeout)

    def __await__(self) -> Generator[Any, None, Any]:
        return (yield from self._stands_for.__await__())

    def __repr__(self) -> str:
        return repr(self._stands_for)

    def _complete(self, message: Ended) -> None:
        # It is sent before it is claimed, so that Ctrl-C cannot leave it claimed and never completed.
        if not self._claims:
            self._stands_for._runner.post(message)
        if self._claims.setdefault(0, message.claim) is not message.claim:
            raise UsageError(f"{self._node} has been completed already")
