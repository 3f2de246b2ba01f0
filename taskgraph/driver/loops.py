"""The caller's event loop, asyncio or trio, as other threads see it.

anyio's own ways into a loop from a thread block until the loop has answered, and need a task group.
The driver can afford neither.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, NamedTuple

import anyio.lowlevel

Async = Callable[[], Coroutine[Any, Any, None]]
_spawned: set[object] = set()  # asyncio holds its tasks only weakly


class Loop(NamedTuple):
    token: Any
    thread: int

    def call_soon(self, function: Callable[..., object], *args: object) -> bool:
        """From any thread. Returns False if the loop has ended."""
        is_asyncio = isinstance(self.token, asyncio.AbstractEventLoop)
        try:
            (self.token.call_soon_threadsafe if is_asyncio else self.token.run_sync_soon)(function, *args)
        except RuntimeError:
            return False
        return True

    def spawn(self, function: Async, context: Context, afterwards: Callable[[], Any] = lambda: None) -> None:
        """From the loop's thread: start a task that belongs to no caller. It must not raise.

        A loop that is ending may never start it. `afterwards` is called at least in that case.
        """
        if isinstance(self.token, asyncio.AbstractEventLoop):
            task = self.token.create_task(function(), context=context)
            _spawned.add(task)
            task.add_done_callback(_spawned.discard)
            task.add_done_callback(lambda _: afterwards())
        else:
            import trio

            try:
                trio.lowlevel.spawn_system_task(function, context=context)
            except RuntimeError:
                afterwards()


def running_loop() -> Loop | None:
    try:
        token = asyncio.get_running_loop()
    except RuntimeError:
        try:
            token = anyio.lowlevel.current_token().native_token  # type: ignore[assignment]
        except RuntimeError:
            return None
    return Loop(token, threading.get_ident())
