"""The same engine on simulated devices, in virtual time and on one thread."""

import contextvars
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from taskgraph.backends.simulated import Agenda, SimulatedDevice, StandIn
from taskgraph.driver.mail import Ended, Waiter
from taskgraph.driver.runner import Runner
from taskgraph.driver.steps import bind_arguments, call_transfer_function, failure_of
from taskgraph.driver.tables import Calling, Compiling
from taskgraph.driver.tickets import Ticket
from taskgraph.driver.waits import borrows
from taskgraph.engine import protocol as p
from taskgraph.errors import TaskGraphError
from taskgraph.graph.nodes import Compute, Host, Upload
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
        self.agenda = Agenda(chance)
        self.devices = [
            SimulatedDevice(each, self.agenda, self._time_of, kernels, memory_limit) for each in profiles
        ]
        super().__init__(self.devices, profiles, memory_limit, spill)
        self._kernel_time, self._moves_data = kernel_time, kernels is not None

    def now(self) -> float:
        return self.agenda.time

    def may_block(self) -> bool:
        return True

    def block(
        self, ticket: Ticket, timeout: float | None, stands_for: Callable[[], Sequence[Ticket]] | None = None
    ) -> bool:
        self.put(Waiter(ticket, int, None, borrows()))
        while not (self.stopped or ticket._state):
            if not self.step():
                if timeout is None:
                    raise TaskGraphError(f"{ticket._node} would never end. It {self.explain(ticket)}")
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
        elif self.tables.reminder:
            agenda.time += self.tables.reminder
            self.send(p.Quiet(long=False))
        else:
            return False
        return True

    def start(self, job: Calling | Compiling | Ticket) -> None:
        if isinstance(job, Compiling):
            self.agenda.at(self.now(), partial(self.send, p.Compiled(job.device, job.shader.key, None)))
        elif isinstance(job, Calling):
            self.agenda.at(self.now(), partial(contextvars.Context().run, self._call, job))

    def _time_of(self, id: int) -> float:
        node = self.engine.flow.unfinished[id].node(id)
        assert isinstance(node, Compute)
        return self._kernel_time(node)

    def _call(self, job: Calling) -> None:
        ticket = job.ticket
        node, result, failure = ticket._payload.node, None, None
        if self._moves_data and not isinstance(node, Host):
            call_transfer_function(job, self.backends, self.post, self.send)
            return
        if self._moves_data and not ticket._state:
            try:
                result = bind_arguments(ticket)()
            except Exception as raised:
                failure = failure_of(ticket, raised)
        elif isinstance(node, Upload) and job.block is None:
            result = np.broadcast_to(np.zeros((), node.dtype), node.shape)
        self.post(Ended(ticket, result, failure, False, self.now(), self.now()))
