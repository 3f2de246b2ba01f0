"""The block inside which nodes are traced."""

import weakref
from functools import partial

from taskgraph.driver.payloads import pending
from taskgraph.driver.recording import Recording
from taskgraph.driver.runner import Runner
from taskgraph.driver.waits import block_on, settled
from taskgraph.errors import UsageError
from taskgraph.graph.nodes import Join, Node
from taskgraph.graph.origin import caller
from taskgraph.trace.trace import Trace


class Tracing:
    """Gives a `Trace`. Leaving waits for the nodes declared inside, unless it leaves with an error."""

    def __init__(self, runner: Runner, per_kernel: bool, simulated: bool = False) -> None:
        self._runner, self._per_kernel, self._simulated = runner, per_kernel, simulated

    def __enter__(self) -> Trace:
        runner = self._runner
        with runner.lock:
            if runner.unusable or runner.tracing():
                raise UsageError(runner.unusable or "this scheduler is being traced already")
            trace = Trace(list(map(str, runner.adapters)), runner.memory_limit, self._per_kernel)
            recording = self._recording = Recording(trace, runner.now, self._simulated)
            # If an interrupt keeps the block from being entered or left, dropping this ends the trace.
            runner.tracing = weakref.ref(self, lambda _: runner.do(_detach, runner, recording))
            try:
                runner.do(_attach, runner, recording)
                runner.put = partial(_put_timed, runner, recording)
            except BaseException:
                self._finish()
                raise
        return trace

    async def __aenter__(self) -> Trace:
        return self.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                block_on(self._runner, self._end())
        finally:
            self._finish()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                await settled(self._runner, self._end())
        finally:
            self._finish()

    def _end(self) -> Node:
        runner = self._runner
        end = pending(Join("trace", caller(), ()), runner.root)
        runner.do(runner.engine.trace, "", True)
        runner.do(self._recording.when_settled, partial(runner.complete, end))
        return end

    def _finish(self) -> None:
        runner, recording = self._runner, self._recording
        with runner.lock:
            recording.is_over, runner.put, runner.tracing = True, runner.mailbox.put, lambda: None
            runner.do(_detach, runner, recording)
            if runner.tables.recording is recording:
                runner.tables.recording = None
        recording.finish()


def _attach(runner: Runner, recording: Recording) -> None:
    if not recording.is_over:
        runner.tables.recording = recording
        runner.engine.trace("per kernel" if recording.trace.per_kernel else "together", True)
        for device in runner.engine.devices:
            recording.begin(device.index, device.ledger.held, [s for s in device.resident if not s.adopted])


def _detach(runner: Runner, recording: Recording) -> None:
    if runner.tables.recording in (recording, None):
        runner.tables.recording = None
        runner.engine.trace("", False)
    if runner.tracing() is None:
        runner.put = runner.mailbox.put


def _put_timed(runner: Runner, recording: Recording, mail: object) -> None:
    if isinstance(mail, Node):
        recording.queued[mail] = runner.now()
    else:
        runner.mailbox.put(partial(recording.queued.__setitem__, None, runner.now()))
    runner.mailbox.put(mail)
