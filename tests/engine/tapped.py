"""Listens to all that crosses the engine's boundary."""

from unittest import mock

from taskgraph.engine.core import Engine
from taskgraph.engine.protocol import Outside

REQUESTS = [name for name in vars(Outside) if not name.startswith("_")]


class Answering:
    """An `Outside` that hands each request to `answer(name, arguments)`."""

    def __init__(self, answer):
        for name in REQUESTS:
            setattr(self, name, lambda *arguments, name=name: answer(name, arguments))


def tapped(hear):
    """Engines that are made inside this block call `hear(what, value)`, for as long as they live.

    `what` is "start", "tell", "advance", the name of a request, or "answer" for what that returned.
    """

    class Tapped(Engine):
        def __init__(self, root, tunings, spill, outside):
            def answer(name, arguments):
                hear(name, arguments)
                hear("answer", result := getattr(outside, name)(*arguments))
                return result

            hear("start", (root, tunings, spill))
            super().__init__(root, tunings, spill, Answering(answer))

        def tell(self, message):
            hear("tell", message)
            super().tell(message)

        def advance(self):
            hear("advance", None)
            super().advance()

    return mock.patch("taskgraph.driver.runner.Engine", Tapped)
