"""How threads wake each other: in C if that part is built, and otherwise in Python."""

import importlib
import os
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from taskgraph.errors import UsageError


class Doorbell(Protocol):
    """Wakes one thread, from any thread or finalizer. A ring is remembered until it is heard."""

    def ring(self) -> None: ...

    def wait(self, timeout: float, spin: float, other: Any = ..., /) -> bool:
        """Rings `other` first. Stays awake for `spin` seconds, if it can do that without the GIL."""


class Mailbox(Doorbell, Protocol):
    def put(self, message: Any, /) -> None:
        """Adds it and rings, if not at once. Ctrl-C cannot come between the two."""

    def take(self) -> list[Any]: ...

    def count(self) -> int: ...


class _PythonDoorbell:
    """`threading.Event` is not safe in finalizers, and `SimpleQueue.get` can miss a very short timeout."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):  # it has been rung already
            self._silent.release()

    def wait(self, timeout: float, spin: float, other: Doorbell | None = None) -> bool:
        if other is not None:
            other.ring()
        return self._silent.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))


class _PythonMailbox:
    def __init__(self) -> None:
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self._first: list[Any] = []
        self.put, self.count = self._queue.put, self._queue.qsize

    def ring(self) -> None:
        self.put(None)

    def wait(self, timeout: float, spin: float, other: Doorbell | None = None) -> bool:
        if other is not None:
            other.ring()
        with suppress(Empty):
            self._first.append(self._queue.get(timeout=timeout if timeout < threading.TIMEOUT_MAX else None))
        return bool(self._first)

    def take(self) -> list[Any]:
        messages, self._first = self._first + [self._queue.get() for _ in range(self.count())], []
        return [message for message in messages if message is not None]


def _load() -> Any:
    wanted = os.environ.get("TASKGRAPH_EXECUTOR", "")
    if wanted not in ("", "native", "python"):
        raise UsageError(f"TASKGRAPH_EXECUTOR is 'native' or 'python', not {wanted!r}")
    try:
        return None if wanted == "python" else importlib.import_module("taskgraph.backends.webgpu._executor")
    except ImportError:
        if wanted:
            raise
        return None


NATIVE = _load()
"""The module of the native executor, or None."""
new_doorbell: Any = NATIVE.Mailbox if NATIVE else _PythonDoorbell
new_mailbox: Any = NATIVE.Mailbox if NATIVE else _PythonMailbox
