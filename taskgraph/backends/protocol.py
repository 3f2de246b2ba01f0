"""What the driver needs from a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from taskgraph.engine.batches import Batch, Block
from taskgraph.graph.launches import Shader
from taskgraph.host.arrays import Array


@dataclass(frozen=True)
class Adapter:
    """A GPU, or a program that stands in for one, as `devices()` lists it. Pass it to `Scheduler`."""

    name: str
    kind: Literal["discrete", "integrated", "software"]
    backend: str
    features: frozenset[str] = field(repr=False)
    limits: Mapping[str, int] = field(repr=False, hash=False)
    index: int = field(default=0, repr=False)
    """Its place in `devices()`, which tells equal cards apart."""

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}, {self.backend})"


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
