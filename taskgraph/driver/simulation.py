"""The same engine on simulated devices, in virtual time and on one thread."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from taskgraph.backends.mailbox import new_mailbox
from taskgraph.backends.simulated import Agenda, SimulatedDevice, StandIn
from taskgraph.driver.payloads import Function
from taskgraph.driver.runner import Runner, StandsFor
from taskgraph.driver.steps import bind_arguments
from taskgraph.driver.transfers import call_transfer_function
from taskgraph.driver.waiters import Waiter
from taskgraph.driver.waits import borrows
from taskgraph.engine.batches import Block
from taskgraph.errors import TaskGraphError
from taskgraph.graph.nodes import Compute, Host, Node, Upload
from taskgraph.host.arrays import Array
from taskgraph.plan.profile import Profile


class Simulation(Runner):
    """With `kernels`, data moves and functions are called. `chance` stretches delays at random."""

    def __init__(
        self,
        profiles: Sequence[Profile],
        memory_limit: int | None = None,
        spill: bool = True,
        kernel_time: Callable[[Compute], float] = lambda node: 0.0,
        kernels: Mapping[str, StandIn] | None = None,
        chance: random.Random | None = None,
    ) -> None:
        self.agenda, self._moves_data = Agenda(chance), kernels is not None
        self.devices = [SimulatedDevice(p, self.agenda, kernel_time, kernels, memory_limit) for p in profiles]
        self.mailbox = new_mailbox()
        super().__init__(list(zip(self.devices, profiles, strict=True)), memory_limit, spill)

    def now(self) -> float:
        return self.agenda.time

    def block(self, node: Node, timeout: float | None, stands_for: StandsFor | None = None) -> bool:
        self.mailbox.put(partial(self.tables.waiters.add, Waiter(node, int, None, borrows())))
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

    def call(self, function: Function, data: Block | Array | None) -> None:
        self.agenda.at(self.now(), partial(self._call, function, data))

    def interrupt(self, node: Node) -> None:
        """No step is async here."""

    def _call(self, function: Function, data: Block | Array | None) -> None:
        given, result, error, function.started = function.given, None, None, self.now()
        if self._moves_data and not isinstance(given, Host):
            call_transfer_function(self, function, data)
            return
        if self._moves_data and not function.node.outcome:
            try:
                result = bind_arguments(function)()
            except Exception as raised:
                error = raised
        elif isinstance(given, Upload) and data is None:
            result = np.broadcast_to(np.zeros((), given.dtype), given.shape)
        self.returned(function, result, error)
