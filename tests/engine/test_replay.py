"""The engine's requests follow from its inputs alone: a pickled log of those gives them again."""

import contextlib
import io
import pickle

import pytest

import taskgraph as tg
from taskgraph.engine.batches import Batch, Block
from taskgraph.engine.core import Engine
from taskgraph.engine.failures import Failure
from taskgraph.graph.buffers import Owner, Storage
from taskgraph.graph.launches import Launch, Shader
from taskgraph.graph.nodes import Node
from taskgraph.host.forms import Region
from tests.engine.programs import assert_matches, declare, new_host, random_limit, random_program
from tests.engine.simulated import Checked
from tests.engine.tapped import REQUESTS, Answering, tapped


class Transcript:
    """Requests as values that compare equal between runs. Objects are numbered as they appear."""

    def __init__(self):
        self.requests, self.failures, self._numbers = [], [], {}

    def add(self, name, arguments):
        self.requests.append((name, self._plain(arguments)))
        if name == "settled" and not arguments[1]:
            self.failures.append(arguments[0][0].outcome)

    def _plain(self, value):
        match value:
            case list() | tuple():
                return [self._plain(each) for each in value]
            case Batch():
                work = value.staging, value.fills, value.checks, value.operations, value.drains
                return value.device, value.express, value.number, value.follows, self._plain(work)
            case Block():
                return self._number(value), value.device, value.use, value.size
            case Failure():
                return self._number(value), value.kind, value.message
            case Region():
                return value.address, value.form.shape, value.form.strides
            case Launch() | Shader():
                return value.key
            case Node():
                return self._number(value), value.id, self._plain(value.outcome)
            case Owner() | Storage():
                return self._number(value)
        return value

    def _number(self, thing):
        return self._numbers.setdefault(thing, len(self._numbers))


class Log(pickle.Pickler):
    """Each input as it was when the engine got it. Kernels, and failures of its own, are only named."""

    def __init__(self):
        self.file, self.transcript, self.launches = io.BytesIO(), Transcript(), {}
        super().__init__(self.file, protocol=3)  # later ones number their memo anew at each load

    def hear(self, what, value):
        if what in REQUESTS:
            self.transcript.add(what, value)
        else:
            self.dump((what, value))

    def persistent_id(self, value):
        if type(value) is Launch:
            self.launches[str(id(value))] = value
            return str(id(value))
        failures = self.transcript.failures
        return failures.index(value) if type(value) is Failure and value in failures else None


class Replay(pickle.Unpickler):
    def __init__(self, log):
        self._file, self._size = io.BytesIO(log.file.getvalue()), log.file.tell()
        self._expected, self.transcript = log.transcript.requests, Transcript()
        self._launches = log.launches
        super().__init__(self._file)

    def run(self):
        engine = Engine(*self.load()[1], Answering(self._answer))
        while self._file.tell() < self._size:
            what, arguments = self.load()
            assert what != "answer", f"{self._expected[len(self.transcript.requests)]} was not asked for"
            getattr(engine, what)(*arguments)
        assert engine.closed and self.transcript.requests == self._expected

    def persistent_load(self, name):
        return self._launches[name] if isinstance(name, str) else self.transcript.failures[name]

    def _answer(self, name, arguments):
        self.transcript.add(name, arguments)
        assert self.transcript.requests[-1] == self._expected[len(self.transcript.requests) - 1]
        what, answer = self.load()
        assert what == "answer", f"{name} was asked for too early"
        return answer


@pytest.mark.parametrize("trouble", ["none", "failures", "a small card", "a cancellation", "a lost device"])
@pytest.mark.parametrize("seed", range(6))
def test_a_simulated_run(seed, trouble):
    log, devices = Log(), 1 + seed % 2
    with tapped(log.hear):
        simulation = Checked(seed, random_limit(seed), devices)
    simulation.devices[0].room = 700_000 if trouble == "a small card" else None
    with contextlib.suppress(InterruptedError, tg.TaskGraphError), simulation.scope.scope() as outer:
        for index in range(2):
            program = random_program(seed * 2 + index, 30, devices, failures=trouble == "failures")
            with contextlib.suppress(tg.NodeError), outer.scope() as scope:
                declare(program, scope, new_host(), simulation.now_and_then)
                if index and trouble == "a cancellation":
                    raise InterruptedError
                if index and trouble == "a lost device":
                    simulation.devices[0].lose(RuntimeError("unplugged"))
    simulation.assert_at_rest()
    assert sum(name == "submit" for name, _ in log.transcript.requests) > 5
    Replay(log).run()


@pytest.mark.parametrize("seed", range(2))
def test_a_run_on_real_wgpu_replays_without_a_device(seed):
    log, program, host = Log(), random_program(seed, failures=True), new_host()
    with tapped(log.hear), tg.Scheduler(memory_limit="1MiB", waves=bool(seed)) as gpu:
        events, _ = declare(program, gpu, host)
        assert_matches(program, events, host)
    Replay(log).run()
