"""The block inside which nodes are traced."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial

from taskgraph.driver.payloads import pending
from taskgraph.driver.recording import Recording
from taskgraph.driver.runner import Runner
from taskgraph.driver.waits import block_on, settled
from taskgraph.engine.segments import Scope
from taskgraph.errors import UsageError
from taskgraph.graph.nodes import Join, Node
from taskgraph.graph.origin import caller
from taskgraph.trace.trace import Trace


class Tracing:
    """Gives a `Trace`. Leaving waits for the nodes declared inside, unless it leaves with an error."""

    _recording: Recording | None = None

    def __init__(
        self,
        runner: Runner,
        scope: Scope,
        per_kernel: bool,
        simulated: bool = False,
        tilings: Callable[[], list[Node]] = list,
    ) -> None:
        """`tilings` gives the ends of the scope's calls of `map_tiles`, which have nodes yet to declare."""
        self._tilings = tilings
        self._runner, self._scope, self._per_kernel, self._simulated = runner, scope, per_kernel, simulated

    def __enter__(self) -> Trace:
        runner, self._earlier_tilings = self._runner, self._tilings()
        with runner.lock:
            if runner.unusable or (self._recording and not self._recording.is_over):
                raise UsageError(runner.unusable or "this block is running already: call trace() for each")
            trace = Trace(list(map(str, runner.adapters)), runner.memory_limit, self._per_kernel)
            recording = self._recording = Recording(trace, self._scope, runner.now, self._simulated)
            # If an interrupt keeps the block from being entered or left, dropping this ends the trace.
            recording.block = weakref.ref(self, lambda _: runner.do(_detach, runner, recording))
            try:
                runner.tables.recordings.add(recording)
                runner.do(_attach, runner, recording)
                runner.put = partial(_put_timed, runner)
            except BaseException:
                self._finish()
                raise
        return trace

    async def __aenter__(self) -> Trace:
        return self.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                for node in self._to_wait_for():
                    block_on(self._runner, node)
        finally:
            self._finish()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                for node in self._to_wait_for():
                    await settled(self._runner, node)
        finally:
            self._finish()

    def _to_wait_for(self) -> Iterator[Node]:
        yield from (each for each in self._tilings() if each not in self._earlier_tilings)
        runner, end = self._runner, pending(Join("trace", caller(), ()), self._scope)
        assert self._recording is not None
        runner.do(_await_nodes, runner, self._recording, end)
        yield end

    def _finish(self) -> None:
        runner, recording = self._runner, self._recording
        assert recording is not None
        with runner.lock:
            runner.do(_detach, runner, recording)
            recording.is_over, recording.block = True, None
            runner.tables.recordings.remove(recording)
        recording.finish()


def _attach(runner: Runner, recording: Recording) -> None:
    if not recording.is_over:
        recording.has_begun = recording.takes_nodes = True
        _tell_the_engine(runner, recording.scope)
        for device in runner.engine.devices:
            own = [s for s in device.resident if not s.adopted and recording.covers(s)]
            recording.begin(device.index, device.ledger.held, own)


def _await_nodes(runner: Runner, recording: Recording, end: Node) -> None:
    recording.takes_nodes = False
    _tell_the_engine(runner, recording.scope)
    recording.when_settled(partial(runner.complete, end))


def _detach(runner: Runner, recording: Recording) -> None:
    runner.tables.recordings.remove(recording)
    recording.block = None
    _tell_the_engine(runner, recording.scope)
    if not runner.tables.recordings:
        runner.put = runner.mailbox.put


def _tell_the_engine(runner: Runner, scope: Scope) -> None:
    recordings = runner.tables.recordings
    runner.engine.trace(scope, recordings.mode(scope), bool(recordings))


def _put_timed(runner: Runner, mail: object) -> None:
    recordings = runner.tables.recordings
    if isinstance(mail, Node):
        for recording in recordings.around(mail.owner):
            recording.queued[mail] = runner.now()
    else:
        runner.mailbox.put(partial(setattr, recordings, "mailed", runner.now()))
    runner.mailbox.put(mail)
