"""An async dependency-graph task scheduler for GPU compute, on wgpu."""

from taskgraph import ops
from taskgraph.api.events import Event
from taskgraph.api.graphs import Graph
from taskgraph.api.plans import Plan
from taskgraph.api.scheduler import Scheduler, devices
from taskgraph.api.scope import Scope, Tile
from taskgraph.backends.adapter import Adapter
from taskgraph.errors import (
    Cancelled,
    DeviceError,
    DeviceLostError,
    MemoryLimitError,
    NodeError,
    ShaderError,
    TaskGraphError,
    UsageError,
    WaitTimeoutError,
)
from taskgraph.graph.buffers import Buffer
from taskgraph.graph.kernels import Kernel
from taskgraph.moved import register_old_names as _register_old_names
from taskgraph.plan.profile import Profile
from taskgraph.trace.stats import Stats
from taskgraph.trace.trace import Trace

__all__ = [
    "Adapter",
    "Buffer",
    "Cancelled",
    "DeviceError",
    "DeviceLostError",
    "Event",
    "Graph",
    "Kernel",
    "MemoryLimitError",
    "NodeError",
    "Plan",
    "Profile",
    "Scheduler",
    "Scope",
    "ShaderError",
    "Stats",
    "TaskGraphError",
    "Tile",
    "Trace",
    "UsageError",
    "WaitTimeoutError",
    "devices",
    "ops",
]

_register_old_names()
