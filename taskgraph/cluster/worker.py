"""What lives in a worker process: one scheduler for all its threads, its plans, and the constants.

The state is held by worker plugins. Dask's scheduler keeps those and gives them to every worker that
joins, so a replacement gets them even if no other worker has survived.
"""

import asyncio
import functools
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import distributed
import numpy as np
from numpy.typing import NDArray
from tblib import pickling_support  # type: ignore[import-untyped]

import taskgraph as tg
from taskgraph.cluster.seats import adapters_to_use, take_seat

Shape = tuple[int, ...]
Build = Callable[[Shape], tg.Graph | tg.Plan]

_REMEMBERED_PLANS = 256


@dataclass(frozen=True)
class Constant:
    """An array that stays on each worker's device. Made by `Cluster.constant`; pass it as an input."""

    shape: Shape
    dtype: np.dtype[Any]
    _key: str

    def __repr__(self) -> str:
        return f"<Constant {self.dtype}{list(self.shape)}>"


class Resident(distributed.WorkerPlugin):
    """A constant's data, and its buffer from the first use on."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self._uploaded: tuple[tg.Scheduler, tg.Buffer] | None = None

    def setup(self, worker: distributed.Worker) -> None:
        self._uploading = threading.Lock()

    def buffer_on(self, gpu: tg.Scheduler, name: str) -> tg.Buffer:
        """The buffer is freed once Dask drops this plugin, since nothing else refers to it."""
        with self._uploading:
            if self._uploaded is None or self._uploaded[0] is not gpu:
                buffer = gpu.buffer(self._array.shape, self._array.dtype, name=name)
                gpu.copy_in(buffer, self._array, name=f"upload the constant {name}").result()
                self._uploaded = gpu, buffer
            return self._uploaded[1]


class Session(distributed.WorkerPlugin):
    """One `Cluster`'s share of a worker."""

    def __init__(self, name: str, device: str | None, memory_limit: int | str | None) -> None:
        self.name, self._device, self._memory_limit = name, device, memory_limit
        self._gpu: tg.Scheduler | None = None

    async def setup(self, worker: distributed.Worker) -> None:
        self._opening, self._compiling = threading.Lock(), threading.Lock()
        self._plans = functools.lru_cache(_REMEMBERED_PLANS)(self._compile)
        answer = await worker.scheduler.run_function(
            function=pickle.dumps(take_seat), args=pickle.dumps((self.name, worker.address))
        )
        self._seat: int = answer["result"]
        await asyncio.to_thread(self.scheduler)

    async def teardown(self, worker: distributed.Worker) -> None:
        if self._gpu is not None:
            await asyncio.to_thread(self._gpu.close)

    def scheduler(self) -> tg.Scheduler:
        # Dask only logs a late worker's failure to set up, so each task tries again, and reports it.
        with self._opening:
            if self._gpu is None:
                adapters = adapters_to_use(tg.devices(), self._device)
                self._gpu = tg.Scheduler(
                    adapters[self._seat % len(adapters)], memory_limit=self._memory_limit
                )
            return self._gpu

    def plan(self, recipe: bytes, shape: Shape) -> tg.Plan:
        with self._compiling:
            return self._plans(recipe, shape)

    def _compile(self, recipe: bytes, shape: Shape) -> tg.Plan:
        work = pickle.loads(recipe)
        if callable(work):
            work = work(shape)
        if not isinstance(work, tg.Graph | tg.Plan):
            raise tg.UsageError(f"the function must return a Graph or a Plan, not {type(work).__name__}")
        return work.compile(memory_limit=self._memory_limit) if isinstance(work, tg.Graph) else work


def recipe_of(work: object, what: str = "the graph") -> bytes:
    """Pickled here, so that a worker can recognise it without loading and compiling it again."""
    try:
        recipe: bytes = cloudpickle.dumps(work)
    except (TypeError, pickle.PicklingError) as error:
        raise tg.UsageError(f"{what} cannot be sent to the workers: {error}") from error
    return recipe


def session_here(session: str) -> Session:
    try:
        plugins = distributed.get_worker().plugins
    except ValueError:
        raise tg.UsageError("this runs only on the workers: compute it with the cluster's client") from None
    state = plugins.get(session)
    if not isinstance(state, Session):
        raise tg.UsageError("the Cluster that declared this work is closed, or has other workers")
    return state


def run_graph(session: str, recipe: bytes, inputs: Mapping[str, Any], shape: Shape = ()) -> dict[str, Any]:
    """The body of a task. `shape` is for a recipe that is a function."""
    state = session_here(session)
    gpu, plan = state.scheduler(), state.plan(recipe, shape)

    def on_device(name: str, constant: Constant) -> tg.Buffer:
        resident = distributed.get_worker().plugins.get(constant._key)
        if not isinstance(resident, Resident):
            raise tg.UsageError(f"input {name!r}: the constant has been freed")
        if name in plan.written_inputs:
            raise tg.UsageError(f"input {name!r} is a constant, and the graph writes it: copy it first")
        return resident.buffer_on(gpu, name)

    with portable_errors():
        constants = {name: on_device(name, v) for name, v in inputs.items() if isinstance(v, Constant)}
        # A scope of its own keeps one task's failure and memory apart from the other threads'.
        with gpu.scope() as scope:
            return dict(scope.run(plan, {**inputs, **constants}).result())


def stats_of(session: str, dask_worker: distributed.Worker) -> tg.Stats | None:
    """None for a worker that is still starting, or has no device."""
    state = dask_worker.plugins.get(session)
    return state._gpu.stats() if isinstance(state, Session) and state._gpu is not None else None


@contextmanager
def portable_errors() -> Iterator[None]:
    """Dask sends a bare `Exception` in place of an error whose cause does not pickle."""
    try:
        yield
    except tg.TaskGraphError as error:
        pickling_support.install(error)
        try:
            pickle.loads(cloudpickle.dumps(error))
        except Exception:
            error.__cause__, error.__context__ = RuntimeError(repr(error.__cause__)), None
        raise
