"""What the driver needs from a device."""

from dataclasses import dataclass
from typing import Any, Protocol

from taskgraph.backends.adapter import Adapter
from taskgraph.backends.limits import Limits
from taskgraph.engine.batches import Batch, Block
from taskgraph.graph.launches import Shader
from taskgraph.host.arrays import Array


@dataclass(slots=True)
class Report:
    """A batch has finished. Times are by `time.perf_counter`."""

    batch: Batch
    lost: bool
    submitted: float
    started: float
    ended: float
    stamped: bool
    """Whether `started` and `ended` come from the device's clock, not from watching it."""
    filling: tuple[float, float]
    draining: tuple[float, float]


class Backend(Protocol):
    """One device. `validate` and `compile` are for any thread, and the rest for the driver's."""

    adapter: Adapter
    limits: Limits
    overhead: int
    """The device memory that it holds for itself."""
    waves: bool
    executor: str
    lost: Exception | None

    def validate(self, shader: Shader) -> None:
        """Raise `ShaderError` if the shader is not valid. Quick, unlike `compile`."""

    def compile(self, shader: Shader) -> None: ...

    def allocate(self, block: Block) -> Exception | None: ...

    def adopt(self, block: Block, buffer: Any) -> None: ...

    def destroy(self, block: Block) -> None: ...

    def buffer(self, block: Block) -> Any:
        """The object to lend."""

    def memory(self, block: Block) -> Array | None:
        """The bytes of staging that no batch is using, unless the device is lost."""

    def submit(self, batch: Batch) -> None: ...

    def collect(self) -> list[Report]:
        """Does not block."""

    def changed(self) -> int:
        """The id of an upload whose source no longer matches its sample, or 0."""

    def pause(self) -> tuple[int, int]: ...

    def resume(self, skipped: list[int]) -> None: ...
