"""The same engine and verbs on simulated devices, in virtual time and on one thread."""

import contextvars
import heapq
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from taskgraph.backends.protocol import Adapter
from taskgraph.backends.simulated import KernelTime, SimulatedDevice, StandIn
from taskgraph.engine import messages as m
from taskgraph.engine.ledger import UNLIMITED
from taskgraph.engine.tasks import Task
from taskgraph.engine.tuning import tune
from taskgraph.errors import TaskGraphError, UsageError
from taskgraph.graph.kernels import Kernel
from taskgraph.graph.nodes import Compute, Host, Upload
from taskgraph.plan.instance import BLANK
from taskgraph.plan.profile import Profile
from taskgraph.runtime.copies import copy_pieces, is_small, part_size
from taskgraph.runtime.plans import Plan
from taskgraph.runtime.runner import Posted, Runner
from taskgraph.runtime.scope import Scope
from taskgraph.runtime.steps import bind_arguments, call_transfer_function
from taskgraph.runtime.tracing import Tracing
from taskgraph.trace.trace import Estimate, Trace
from taskgraph.units import KiB

_OVERHEAD = 145 * KiB  # about what the real backend holds for itself


class Simulation(Runner):
    """With `kernels`, data moves and functions are called. `chance` stretches delays at random."""

    def __init__(
        self,
        profiles: Sequence[Profile],
        memory_limit: int | None = None,
        spill: bool = True,
        kernel_time: KernelTime = lambda node: 0.0,
        kernels: Mapping[str, StandIn] | None = None,
        chance: random.Random | None = None,
    ) -> None:
        limits = defaultdict(
            lambda: UNLIMITED, {f"min-{s}-buffer-offset-alignment": 4 for s in ("storage", "uniform")}
        )
        adapters = [Adapter(p.name, "discrete", "simulated", frozenset(), limits) for p in profiles]
        tunings = [tune(profile, memory_limit, _OVERHEAD) for profile in profiles]
        super().__init__(adapters, profiles, tunings, spill)
        self.devices = [SimulatedDevice(profile, kernel_time, kernels, memory_limit) for profile in profiles]
        self.scope = Scope(self, self.root)
        self._moves_data, self._chance = kernels is not None, chance
        self._time = 1.0
        self._copiers_free_at = 0.0
        self._last_answers = [0.0] * len(profiles)
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []
        self._ties = itertools.count()
        self.post(m.Trim())

    def post(self, message: Posted) -> None:
        self.inbox.append(message)

    def now(self) -> float:
        return self._time

    def validate(self, kernel: Kernel, device: int) -> None:
        """A simulated device runs any kernel."""

    def may_block(self) -> bool:
        return True

    def block_any(self, tasks: Sequence[Task], timeout: float | None) -> bool:
        while not (self.stopped or any(task.settled for task in tasks)):
            if not self.step():
                if timeout is None:
                    raise TaskGraphError(f"{tasks[0].node} would never end. It {self.explain(tasks[0])}")
                return False
        return True

    def step(self) -> bool:
        """Let the next thing happen. Returns False if there is none."""
        if self.inbox and not (self._agenda and self._agenda[0][0] <= self._time):
            instructions, settled = self.pump()
            self._time += len(settled) * self.devices[0].profile.node_time
            for instruction in instructions:
                self._obey(instruction)
            self.stopped = self.engine.closed
        elif self._agenda:
            time, _, happen = heapq.heappop(self._agenda)
            self._time = max(self._time, time)
            happen()
        else:
            return False
        return True

    def spend(self, seconds: float) -> None:
        self._time += seconds

    def _obey(self, instruction: m.Instruction) -> None:
        now = self._time
        if isinstance(instruction, m.Allocate):
            self._at(now, partial(self.post, self.devices[instruction.block.device].allocate(instruction)))
        elif isinstance(instruction, m.Destroy):
            self.devices[instruction.block.device].destroy(instruction)
        elif isinstance(instruction, m.Batch):
            heard, completed = self.devices[instruction.device].submit(instruction, now)
            self._time += self.devices[instruction.device].profile.submit_time
            earliest = self._last_answers[instruction.device]
            self._last_answers[instruction.device] = self._at(
                heard, partial(self._complete, completed), earliest
            )
        elif isinstance(instruction, m.HostCopy):
            self._at(*self._plan_copy(instruction))
        elif isinstance(instruction, m.Compile):
            self._at(now, partial(self.post, m.Compiled(instruction, None, now, now)))
        elif isinstance(instruction, m.Step):
            self._at(now, partial(contextvars.Context().run, self._call, instruction))

    def _at(self, time: float, happen: Callable[[], object], earliest: float = 0.0) -> float:
        if self._chance is not None:
            time += self._chance.choice((0, 1e-5, 1e-4, 1e-3, 1e-2)) * self._chance.random()
        time = max(time, earliest)
        heapq.heappush(self._agenda, (time, next(self._ties), happen))
        return time

    def _complete(self, completed: m.Completed) -> None:
        self.devices[completed.batch.device].apply(completed.batch)
        self.post(completed)

    def _plan_copy(self, job: m.HostCopy) -> tuple[float, Callable[[], None]]:
        """All devices share the copy threads, and no part ends sooner than one thread can do it."""
        profile, nbytes = self.devices[0].profile, sum(piece.nbytes for piece in job.pieces)
        started = self._time
        if not is_small(job):
            started = max(started, self._copiers_free_at)
            rate = min(profile.host_total_rate, profile.host_copy_rate * profile.copy_threads)
            self._copiers_free_at = started + nbytes / rate
        part = min(nbytes, part_size(nbytes, profile.copy_threads))
        ended = max(started + part / profile.host_copy_rate, self._copiers_free_at * (not is_small(job)))

        heard = ended if is_small(job) else ended + profile.submit_time  # two threads have to wake

        def copy() -> None:
            errors: dict[Task, BaseException] = {}
            if self._moves_data:
                copy_pieces(job, job.pieces, errors)
            self.post(m.Copied(job, errors, started, ended))

        return heard, copy

    def _call(self, step: m.Step) -> None:
        task, node = step.task, step.task.node
        if self._moves_data and not isinstance(node, Host):
            call_transfer_function(step, self.post)
            return
        result, error = None, None
        if self._moves_data and isinstance(node, Host) and task.failure is None:
            try:
                result = bind_arguments(task, node)()
            except Exception as raised:
                error = raised
        elif isinstance(node, Upload) and step.block is None:
            result = np.broadcast_to(np.zeros((), node.dtype), node.shape)
        self.post(m.Returned(task, result, error, False, self._time, self._time))


def estimate(
    plan: Plan, profile: Profile | Sequence[Profile], kernel_times: Trace | Mapping[str, float] | None
) -> Estimate:
    profiles = [profile] if isinstance(profile, Profile) else profile
    if not (isinstance(profiles, Sequence) and profiles and all(isinstance(p, Profile) for p in profiles)):
        raise UsageError(
            "estimate takes a Profile, or one for each device. Read a saved one with Profile.load(path)"
        )
    if any(isinstance(node, Compute) and node.indirect for node in plan.order):
        raise UsageError("a plan with an indirect dispatch cannot be estimated: its size depends on the data")
    simulation = Simulation(profiles, plan._limit, kernel_time=_kernel_time(plan, kernel_times))
    inputs = dict.fromkeys(plan._template.inputs, BLANK)
    simulation.scope.run(plan, inputs).result()  # as in a measurement, the first run only warms up
    spilled, began = simulation.stats().spilled_bytes, simulation.now()
    with Tracing(simulation, per_kernel=False, simulated=True) as timeline:
        run = simulation.scope.run(plan, inputs)
        simulation.spend(len(plan._fused_steps(plan._limit, len(profiles) > 1)) * profiles[0].node_time / 2)
        run.result()
    stats = simulation.stats()
    return Estimate(
        simulation.now() - began, stats.peak_device_bytes, stats.spilled_bytes - spilled, timeline
    )


def _kernel_time(plan: Plan, times: Trace | Mapping[str, float] | None) -> KernelTime:
    if not (times is None or isinstance(times, Trace | Mapping)):
        raise UsageError(f"kernel_times is a Trace, or maps names to seconds; got {times!r}")
    rates = times.seconds_per_workgroup() if isinstance(times, Trace) else {}
    given = {} if times is None or isinstance(times, Trace) else times

    def seconds(node: Compute) -> float:
        if node.members:
            return sum(map(seconds, node.members))
        (kernel, _), _, workgroups = node.summary[0]
        if kernel.name in rates:
            return rates[kernel.name] * workgroups
        time = given.get(node.name, given.get(kernel.name, 0.0 if times is None else None))
        if not (isinstance(time, int | float) and time >= 0):
            raise UsageError(
                f"kernel_times has no time in seconds for {node}, nor for its kernel {kernel.name!r}"
            )
        return time

    for node in plan.order:
        if isinstance(node, Compute):
            seconds(node)
    return seconds
