"""What makes the engine quick, seen in what is run: segments, shared batches, express and recall."""

import contextlib

import numpy as np
import pytest

import taskgraph as tg
from taskgraph.engine.batches import KERNEL
from taskgraph.engine.states import READY
from tests.engine.moves import counted_moves
from tests.engine.programs import mix, mix_on_host
from tests.engine.simulated import Checked

SEEDS = range(6)
LONG, SHORT = 4096, 4  # elements; a kernel takes a microsecond for each
FIRST_SHORT = 1000


class Watched(Checked):
    """Kernels are named by their `k`. It lists those that are posted, and those that have run."""

    def __init__(self, seed):
        self.posted, self.ran = [], []
        super().__init__(
            seed, kernel_time=lambda node: node.accesses[-1].nbytes / 4e6, kernels={"mix": self.mix}
        )
        device, submit = self.devices[0], self.devices[0].submit

        def watch(batch):
            self.posted += [name_of(each[-1][0]) for each in batch.operations if each[0] == KERNEL]
            submit(batch)

        device.submit = watch

    def mix(self, a, b, k):
        self.ran.append(name_of(k))
        mix_on_host(a, b, k)

    def warm_up(self):
        """Compile the kernel, and let the engine learn what it costs."""
        for _ in range(8):
            with self.scope.scope() as scope:
                chain(scope, LONG, [0])
        self.posted.clear()
        self.ran.clear()
        return self

    def fill_the_queue(self):
        """Until many more kernels are posted than the device has been given."""
        while len(self.ran) < 5 or len(self.posted) < len(self.ran) + 7:
            assert self.step()


def name_of(k):
    return int(np.frombuffer(k, np.uint32)[0])


def chain(scope, size, names):
    """Returns the buffer that the kernels write, and their events."""
    ones, total = scope.upload(np.ones(size, np.uint32)), scope.buffer(size, np.uint32)
    return total, [scope.compute(mix(a=ones, b=total, k=k), threads=size) for k in names]


def answer(names):
    total = 0
    for k in names:
        total = (total * 3 + 1 + k) % 2**32
    return total


def assert_holds(scope, buffer, names):
    assert set(scope.copy_out(buffer).result().tolist()) == {answer(names)}


@pytest.mark.parametrize("seed", SEEDS)
def test_consecutive_nodes_share_a_segment(seed):
    simulation = Watched(seed).warm_up()
    with counted_moves() as taken, simulation.scope.scope() as scope:
        total, _ = chain(scope, SHORT, range(200))
        assert_holds(scope, total, range(200))
    assert 1 <= taken[READY, "issue"] <= 4
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_loop_gets_back_to_long_segments_once_its_kernel_is_compiled(seed):
    simulation = Watched(seed)
    with counted_moves() as taken, simulation.scope.scope() as scope:
        ones, total = scope.upload(np.ones(SHORT, np.uint32)), scope.buffer(SHORT, np.uint32)
        for k in range(600):
            scope.compute(mix(a=ones, b=total, k=k), threads=SHORT)
            while k == 199 and not simulation.posted:
                assert simulation.step()
        assert_holds(scope, total, range(600))
    assert 200 <= taken[READY, "issue"] <= 210


@pytest.mark.parametrize("seed", SEEDS)
def test_the_segments_of_many_scopes_share_a_submission(seed):
    simulation = Watched(seed).warm_up()
    before = simulation.stats().submissions
    with contextlib.ExitStack() as stack:
        scopes = [stack.enter_context(simulation.scope.scope()) for _ in range(40)]
        results = [scope.copy_out(chain(scope, SHORT, [k])[0]) for k, scope in enumerate(scopes)]
    assert [each.result().tolist() for each in results] == [[answer([k])] * SHORT for k in range(40)]
    assert simulation.stats().submissions - before <= 8
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_short_unrelated_work_overtakes_what_is_posted(seed):
    simulation = Watched(seed).warm_up()
    with simulation.scope.scope() as slow, simulation.scope.scope() as quick:
        total, _ = chain(slow, LONG, range(60))
        simulation.fill_the_queue()
        last_posted = simulation.posted[-1]
        assert_holds(quick, chain(quick, SHORT, [FIRST_SHORT])[0], [FIRST_SHORT])
        assert_holds(slow, total, range(60))
    assert simulation.ran.index(FIRST_SHORT) < simulation.ran.index(last_posted)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("tie", ["reads its result", "overwrites its input", "is declared after it"])
def test_short_work_that_is_tied_to_the_queue_keeps_its_place(seed, tie):
    simulation = Watched(seed).warm_up()
    with simulation.scope.scope() as slow, simulation.scope.scope() as quick:
        ones, total = slow.upload(np.ones(SHORT, np.uint32)), slow.buffer(LONG, np.uint32)
        events = [slow.compute(mix(a=ones, b=total, k=k), threads=LONG) for k in range(8)]
        while not simulation.posted:
            assert simulation.step()
        a = total[:SHORT] if tie == "reads its result" else quick.buffer(SHORT, np.uint32)
        b = ones if tie == "overwrites its input" else quick.buffer(SHORT, np.uint32)
        after = events[-1] if tie == "is declared after it" else None
        quick.compute(mix(a=a, b=b, k=FIRST_SHORT), threads=SHORT, after=after).result()
        assert_holds(slow, total, range(8))
    assert simulation.ran == [*range(8), FIRST_SHORT]
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_cancelled_work_that_is_posted_but_not_submitted_never_runs(seed):
    simulation, others = Watched(seed).warm_up(), range(100, 130)
    with simulation.scope.scope() as bystander:
        with contextlib.suppress(InterruptedError), simulation.scope.scope() as scope:
            _, events = chain(scope, LONG, range(60))
            simulation.fill_the_queue()
            total, _ = chain(bystander, LONG, others)
            raise InterruptedError
        assert_holds(bystander, total, others)
    simulation.assert_at_rest()
    ran = [k for k in simulation.ran if k not in others]
    assert ran == list(range(len(ran)))
    assert len(ran) in simulation.posted
    for event in events[: len(ran)]:
        event.result()
    for event in events[len(ran) :]:
        with pytest.raises(tg.Cancelled):
            event.result()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_posted_reader_of_recalled_work_fails_and_never_runs(seed):
    simulation = Watched(seed).warm_up()
    with simulation.scope.scope() as outer:
        shared, target = outer.buffer(LONG, np.uint32), np.full(LONG, 7, np.uint32)
        with contextlib.suppress(InterruptedError), simulation.scope.scope() as scope:
            ones = scope.upload(np.ones(SHORT, np.uint32))
            for k in range(6):
                scope.compute(mix(a=ones, b=shared, k=k), threads=LONG)
            copy = outer.buffer(LONG, np.uint32)
            outer.compute(mix(a=shared, b=copy, k=100), threads=LONG)
            fetched = outer.copy_out(copy, target)
            chain(outer, LONG, range(200, 210))
            while 100 not in simulation.posted:
                assert simulation.step()
            raise InterruptedError
        with pytest.raises(tg.NodeError, match="dropped before it wrote"):
            fetched.result()
    simulation.assert_at_rest()
    assert 100 not in simulation.ran
    assert (target == 7).all()
