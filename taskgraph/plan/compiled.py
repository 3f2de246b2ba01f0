"""A graph in its planned order, with all that its runs share."""

import functools

from taskgraph.graph.buffers import Storage
from taskgraph.plan.compiler import Schedule
from taskgraph.plan.program import Programs
from taskgraph.plan.signature import Signature


class Compiled:
    def __init__(
        self, schedule: Schedule, limit: int | None, homes: dict[Storage, int], devices: int
    ) -> None:
        self.schedule, self.limit, self.homes, self.devices = schedule, limit, homes, devices

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self.schedule.template)

    @functools.cached_property
    def as_planned(self) -> Programs:
        return Programs(self.signature, self.schedule.indices)

    @functools.cached_property
    def as_written(self) -> Programs:
        return Programs(self.signature, sorted(self.schedule.indices))
