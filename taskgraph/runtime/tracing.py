"""The block inside which nodes are traced."""

from taskgraph.engine.tasks import Task
from taskgraph.errors import UsageError
from taskgraph.graph.nodes import Join
from taskgraph.graph.origin import caller
from taskgraph.runtime.events import block_on, settled
from taskgraph.runtime.recording import Recording
from taskgraph.runtime.runner import Runner
from taskgraph.trace.trace import Trace


class Tracing:
    """Gives a `Trace`. Leaving waits for the nodes declared inside, unless it leaves with an error."""

    def __init__(self, runner: Runner, per_kernel: bool, simulated: bool = False) -> None:
        self._runner, self._per_kernel, self._simulated = runner, per_kernel, simulated

    def __enter__(self) -> Trace:
        runner = self._runner
        with runner.lock:
            if runner.unusable or runner.recording is not None:
                raise UsageError(runner.unusable or "this scheduler is being traced already")
            trace = Trace(
                [str(adapter) for adapter in runner.adapters], runner.memory_limit, self._per_kernel
            )
            runner.trace = runner.recording = Recording(trace, runner.now, self._simulated)
            runner.recording.watch((), runner.engine)
        return trace

    async def __aenter__(self) -> Trace:
        return self.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                block_on(self._runner, self._join())
        finally:
            self._finish()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                await settled(self._runner, self._join())
        finally:
            self._finish()

    def _join(self) -> Task:
        runner = self._runner
        runner.trace = None
        task = Task(Join("trace", caller(), (), trace=runner.recording), runner.root)
        runner.post(task)
        return task

    def _finish(self) -> None:
        runner = self._runner
        with runner.lock:
            recording, runner.recording, runner.trace = runner.recording, None, None
        if recording is not None:
            recording.finish()
