"""Listens to all that crosses the engine's boundary."""

from functools import partialmethod
from unittest import mock

from taskgraph.engine.core import Engine
from taskgraph.engine.protocol import Outside

INPUTS = [name for name in vars(Engine) if not name.startswith("_")]
REQUESTS = [name for name in vars(Outside) if not name.startswith("_")]


class Answering:
    """An `Outside` that hands each request to `answer(name, arguments)`."""

    def __init__(self, answer):
        for name in REQUESTS:
            setattr(self, name, lambda *arguments, name=name: answer(name, arguments))


def tapped(hear):
    """Engines that are made inside this block call `hear(what, value)`, for as long as they live.

    `what` is "start", the name of an input or of a request, or "answer" for what a request returned.
    """

    class Tapped(Engine):
        is_inside = False

        def __init__(self, root, tunings, spill, outside):
            def answer(name, arguments):
                hear(name, arguments)
                hear("answer", result := getattr(outside, name)(*arguments))
                return result

            hear("start", (root, tunings, spill))
            super().__init__(root, tunings, spill, Answering(answer))

        def told(self, name, *arguments):
            """One input may call another, which a replay then does again by itself."""
            was_inside, self.is_inside = self.is_inside, True
            if not was_inside:
                hear(name, arguments)
            getattr(Engine, name)(self, *arguments)
            self.is_inside = was_inside

    for name in INPUTS:
        setattr(Tapped, name, partialmethod(Tapped.told, name))
    return mock.patch("taskgraph.driver.runner.Engine", Tapped)
