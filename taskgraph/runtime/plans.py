"""Compiled graphs."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from taskgraph.engine.ledger import UNLIMITED
from taskgraph.graph.buffers import Owner, Storage
from taskgraph.graph.nodes import Node
from taskgraph.plan import pickling
from taskgraph.plan.compiler import Peak, Schedule
from taskgraph.plan.fusion import Allowance, Step, steps_of
from taskgraph.plan.instance import Signature
from taskgraph.plan.profile import Profile
from taskgraph.runtime.pictured import Pictured
from taskgraph.trace.trace import Estimate, Trace
from taskgraph.units import RESERVE, format_bytes

if TYPE_CHECKING:
    import networkx


class Plan(Pictured):
    """A graph in the order in which it will run. Made by `Graph.compile`; needs no device, and pickles."""

    def __init__(
        self, schedule: Schedule, limit: int | None, homes: dict[Storage, int], devices: int
    ) -> None:
        self._schedule, self._limit, self._homes, self._devices = schedule, limit, homes, devices
        self._template = schedule.template
        self._fused: dict[tuple[int | None, bool], list[Step]] = {}
        self._single_steps = functools.cache(lambda: steps_of(schedule.template, schedule.indices, None))
        self._steps_as_written = functools.cache(
            lambda: steps_of(schedule.template, sorted(schedule.indices), None)
        )

    @property
    def order(self) -> tuple[Node, ...]:
        """The nodes, each with a `name` and a `kind`, and a free after each buffer's last use."""
        return tuple(self._schedule.order)

    @property
    def peak_bytes(self) -> int:
        """The most bytes of buffers alive at once. What passes a scheduler's limit is spilled."""
        return self._schedule.peak.nbytes

    @property
    def peak(self) -> Peak:
        """The node at which that happens, and the buffers alive then. Print it."""
        return self._schedule.peak

    @property
    def written_inputs(self) -> frozenset[str]:
        """The inputs that a run may change in place, if they are given as buffers."""
        return frozenset(name for name, written in self._signature.used.items() if written)

    def to_networkx(self) -> "networkx.DiGraph[int]":
        """As `Graph.to_networkx`. Nodes also have a `step`, the `live_bytes` during it, and a `device`."""
        network = self._network()
        for step, (index, live) in enumerate(zip(self._schedule.indices, self._schedule.live, strict=True)):
            accesses = sorted(self._template.nodes[index].accesses, key=lambda access: not access.writes)
            homes = (self._homes.get(access.storage, access.storage.home) for access in accesses)
            network.nodes[index].update(step=step, live_bytes=live, device=next(homes, None))
        return network

    def estimate(
        self, profile: Profile | Sequence[Profile], kernel_times: Trace | Mapping[str, float] | None = None
    ) -> Estimate:
        """Run the plan on simulated devices, under the limit that it was compiled for.

        `kernel_times` is a trace of the same kernels, at any size, or the seconds for one dispatch by
        the name of a node or a kernel. Without it, kernels count as tiny.
        """
        from taskgraph.runtime.simulation import estimate  # which runs plans, and so imports this file

        return estimate(self, profile, kernel_times)

    @functools.cached_property
    def _signature(self) -> Signature:
        return Signature(self._template)

    def _fused_steps(self, limit: int | None, several_devices: bool) -> list[Step]:
        if (limit, several_devices) not in self._fused:
            fits = limit is None or self.peak_bytes <= limit - RESERVE
            # While spilling, small steps leave room to restore the next one's buffers.
            step_bytes = UNLIMITED if fits or limit is None else limit // 4
            allowance = Allowance(self._schedule.live, step_bytes, self._homes if several_devices else None)
            self._fused[limit, several_devices] = steps_of(self._template, self._schedule.indices, allowance)
        return self._fused[limit, several_devices]

    def __getstate__(self) -> dict[str, Any]:
        homes = [self._homes.get(storage) for storage in pickling.storages_of(self._template)]
        plan = {
            "order": self._schedule.indices,
            "limit": self._limit,
            "homes": homes,
            "devices": self._devices,
        }
        return pickling.encode(self._template) | plan

    def __setstate__(self, state: dict[str, Any]) -> None:
        template = pickling.decode(state, Owner(family=object()))
        placed = zip(pickling.storages_of(template), state["homes"], strict=True)
        homes = {storage: home for storage, home in placed if home is not None}
        Plan.__init__(self, Schedule(template, state["order"]), state["limit"], homes, state["devices"])

    def __repr__(self) -> str:
        return f"<Plan of {len(self._template.nodes)} nodes, peak {format_bytes(self.peak_bytes)}>"
