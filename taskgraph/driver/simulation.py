"""The same engine on simulated devices, in virtual time and on one thread."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from taskgraph.backends.mailbox import new_mailbox
from taskgraph.backends.simulated import SimulatedDevice
from taskgraph.driver.host_memory import HostMemory
from taskgraph.driver.payloads import Function
from taskgraph.driver.runner import Runner, StandsFor
from taskgraph.driver.waiters import Waiter
from taskgraph.engine.batches import Block
from taskgraph.errors import TaskGraphError
from taskgraph.graph.nodes import Compute, Node, Upload
from taskgraph.host.arrays import Array


class Simulation(Runner):
    def __init__(self, devices: Sequence[SimulatedDevice], limit: int | None, spill: bool = True) -> None:
        """The devices share one agenda."""
        self.devices, self.agenda = devices, devices[0].agenda
        self.mailbox, self.now = new_mailbox(), lambda: self.agenda.time
        super().__init__([(device, device.profile) for device in devices], limit, spill, HostMemory())

    def block(self, node: Node, timeout: float | None, stands_for: StandsFor | None = None) -> bool:
        self.mailbox.put(partial(self.tables.waiters.add, Waiter(node, int)))
        while not (self.stopped or node.outcome):
            if not self.step():
                if timeout is None:
                    raise TaskGraphError(f"{node} would never end. It {self.explain(node)}")
                return False
        return True

    def step(self) -> bool:
        """Let the next thing happen. Returns False if there is none."""
        agenda = self.agenda
        news = self.mailbox.count() or any(each.stages.finished or each.changed() for each in self.devices)
        if news and not (agenda.events and agenda.events[0][0] <= agenda.time):
            self.pump()
            self.stopped = self.engine.closed
        elif agenda.events:
            agenda.step()
        elif self.engine.reminder:
            agenda.time += self.engine.reminder
            self.do(self.engine.quiet, False)
        else:
            return False
        return True

    def compile(self, node: Compute, device: int) -> None:
        self.agenda.at(self.now(), partial(self.do, self.engine.compiled, device, node.launch.key, None))

    def interrupt(self, node: Node) -> None:
        """No step is async here."""

    def call(self, function: Function, data: Block | Array | None) -> None:
        """Only time matters, so the user's function is not called."""
        given, result, function.started = function.given, None, self.now()
        if isinstance(given, Upload) and data is None:
            result = np.broadcast_to(np.zeros((), given.dtype), given.shape)
        self.returned(function, result, None)
