"""Threads that start when there is work for them.

They are daemons, unlike those of `ThreadPoolExecutor`, so a step that never returns cannot keep
the interpreter from exiting.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from taskgraph.host.machine import cores

_WAKE_EVERY = 0.02  # seconds
# A thread that ends finalizes its thread-locals, and one of those may wait for the scheduler.
_LONGEST_ENDING = 1.0


def copy_threads() -> int:
    """One thread moves a few GB/s. Two cores are left for the caller and the driver, if there are many."""
    return min(cores(), max(cores() - 2, 4), 16)


class Workers:
    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unfinished: list[None] = []  # a counter whose updates are atomic
        self._stopping, self._has_stopped = threading.RLock(), False
        self.keeps_waking: Callable[[], bool] = lambda: False
        """While this holds, idle threads wake often, and so finalize what they made and others dropped."""

    def submit(self, job: Callable[[], object]) -> None:
        """The job must not raise. If no more threads can be started, it waits for a free one."""
        with self._stopping:
            if not (has_stopped := self._has_stopped):
                self._unfinished.append(None)
                self._jobs.put(job)
                if len(self._threads) < min(len(self._unfinished), self._most):
                    with suppress(RuntimeError):
                        self.start()
        if has_stopped:
            threading.Thread(target=job, name=f"taskgraph {self._name}", daemon=True).start()

    def stop(self, wait: bool) -> None:
        """Without `wait`, this waits for the threads only if all of them are idle."""
        with self._stopping:
            self._has_stopped = True
        for _ in range(len(self._threads) + 1):  # Ctrl-C can keep a thread from being listed
            self._jobs.put(None)
        deadline = time.monotonic() + _LONGEST_ENDING
        for thread in self._threads if wait or not self._unfinished else ():
            thread.join(None if wait else deadline - time.monotonic())

    def start(self) -> None:
        """Add a thread."""
        thread = threading.Thread(target=self._work, name=f"taskgraph {self._name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _next_job(self) -> Callable[[], object] | None:
        while self.keeps_waking():
            with suppress(Empty):
                return self._jobs.get(timeout=_WAKE_EVERY)
        return self._jobs.get()

    def _work(self) -> None:
        while (job := self._next_job()) is not None:
            job()
            del job  # it holds the user's arrays
            self._unfinished.pop()
