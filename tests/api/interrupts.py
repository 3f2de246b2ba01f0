"""Raises KeyboardInterrupt at each Python call of an action in turn, as Ctrl-C can."""

import asyncio
import contextlib
import dis
import inspect
import itertools
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import taskgraph

_PACKAGE = str(Path(taskgraph.__file__).parent) + os.sep


class Interrupt:
    """Comes at the start of one call, counting those of this thread that enter or leave the package."""

    def __init__(self, number):
        self._left, self.place, self.swallowed = number, None, False
        self._task = None

    def during(self, action, *arguments):
        """Returns the result of a plain or async action, or None if it was interrupted."""
        if inspect.iscoroutinefunction(action):
            return asyncio.run(self._during_async(action, arguments))
        with self._armed():
            return action(*arguments)
        return None

    async def _during_async(self, action, arguments):
        """The loop's callbacks and other tasks are spared: there, an interrupt ends the loop itself."""
        self._task = asyncio.current_task()
        with self._armed():
            return await action(*arguments)
        return None

    @contextlib.contextmanager
    def _armed(self):
        before, hook = sys.gettrace(), sys.unraisablehook

        def unraisable(details):
            if details.exc_type is KeyboardInterrupt:
                self.swallowed = True  # by Python, in a finalizer
            else:
                hook(details)

        with mock.patch.object(sys, "unraisablehook", unraisable):
            # An interrupt in a finalizer unsets it, and Python 3.11 may then call it once more.
            kept_alive = self._trace
            sys.settrace(kept_alive)
            try:
                yield
            except KeyboardInterrupt as error:
                if self.place is None:
                    raise
                traceback.clear_frames(error.__traceback__)  # from Python 3.12, contextlib leaves a cycle
                error.__traceback__ = None
                return
            finally:
                sys.settrace(before)
        assert self.place is None or self.swallowed, "the interrupt was lost"

    def _trace(self, frame, event, argument):
        opcode, where = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if opcode != dis.opmap["RESUME"] or where & 2:
            return  # Python looks for no signals as it goes back into an `await`
        if self._task is not None and asyncio.current_task() is not self._task:
            return
        frames = [frame, frame.f_back or frame]
        if any(each.f_code.co_filename.startswith(_PACKAGE) for each in frames):
            self._left -= 1
            if self._left < 0:
                self.place = f"{frame.f_code.co_qualname}, called by {frames[1].f_code.co_qualname}"
                raise KeyboardInterrupt


def at_every_call(attempt):
    """Calls `attempt(interrupt)` with later and later interrupts, until one comes too late."""
    for number in itertools.count():
        interrupt = Interrupt(number)
        try:
            attempt(interrupt)
        except BaseException as error:
            error.add_note(f"Interrupt {number} came at the start of {interrupt.place}")
            raise
        if interrupt.place is None:
            assert number, "the action never entered the package"
            return
