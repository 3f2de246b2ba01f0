"""Nodes that have failed, and memory that is on its way back, do not trouble the work that comes later."""

import contextlib

import numpy as np
import pytest

import taskgraph as tg
from taskgraph.units import RESERVE, MiB
from tests.api.support import explode
from tests.engine.programs import STAND_INS, mix
from tests.engine.simulated import Checked, WithData

SEEDS = range(6)
A_MIB = MiB // 4  # elements


def keep_busy(gpu):
    """Gives the first device more work than it takes at once. Returns what that reads, and writes."""
    a, b = (gpu.buffer(4, "u4", device=0) for _ in range(2))
    for _ in range(4):
        gpu.compute(mix(a=a, b=b, k=1), threads=4).result()
    for _ in range(6):
        gpu.compute(mix(a=a, b=b, k=1), threads=4)
    return a, b


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("ending", ["fails", "is cancelled"])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_array_of_a_dead_download_can_be_used_again_at_once(seed, ending, copy):
    simulation = Checked(seed, kernel_time=lambda node: 5e-3)
    (x, _), out = keep_busy(simulation.scope), np.zeros(4, "u4")
    with contextlib.suppress(tg.NodeError, InterruptedError), simulation.scope.scope() as scope:
        scope.copy_out(x, out, after=scope.host(explode) if ending == "fails" else scope.event())
        if ending == "is cancelled":
            raise InterruptedError
    out[:] = 5
    with simulation.scope.scope() as scope:
        again = scope.copy_out(scope.upload(out, copy=copy))
        if copy:
            out[:] = 6
    assert again.result().tolist() == [5] * 4


def test_a_recall_spares_a_buffer_that_another_device_has_replaced_since():
    simulation = WithData([tg.Profile()] * 2, None, True, lambda node: 5e-3, STAND_INS)
    gpu, nines = tg.Scope(simulation, simulation.root), np.full(4, 9, "u4")
    (_, x), z = keep_busy(gpu), gpu.buffer(4, "u4")
    with contextlib.suppress(InterruptedError), gpu.scope() as scope:
        dropped = scope.compute(mix(a=x, b=z, k=1), threads=4)
        simulation.pump()
        gpu.copy_in(z, nines).result()
        raise InterruptedError
    with pytest.raises(tg.Cancelled):
        dropped.result()
    assert gpu.copy_out(z).result().tolist() == [9] * 4


@pytest.mark.parametrize("before_the_drop", ["nothing", "a pause", "a wait"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_loop_that_fits_by_dropping_handles_never_spills(seed, before_the_drop):
    simulation, data = Checked(seed, 4 * MiB), np.ones(A_MIB, "u4")
    gpu = simulation.scope
    kept = [gpu.upload(data), gpu.upload(data)]
    for index in range(12):
        x = gpu.upload(data)
        gpu.compute(mix(a=kept[index % 2], b=x, k=1), threads=4)
        if before_the_drop == "a pause":
            simulation.pump()
        elif before_the_drop == "a wait":
            gpu.room(1000)
        del x
    gpu.wait_sync()
    assert simulation.stats().spilled_bytes == 0


@pytest.mark.parametrize("release", ["free", "drop"])
@pytest.mark.parametrize("seed", SEEDS)
def test_memory_that_is_freed_early_is_kept_for_the_node_that_counts_on_it(seed, release):
    simulation = Checked(seed, 2 * MiB + RESERVE + 4096, spill=False)
    gpu = simulation.scope
    small, old = gpu.buffer(4, "u4"), gpu.buffer(A_MIB, "u4")
    gpu.fill(old, 1).result()
    gpu.fill(small, 2, after=gpu.host(int))
    if release == "free":
        gpu.free(old)
    del old
    large = gpu.buffer(2 * A_MIB, "u4")
    gpu.compute(mix(a=small, b=large, k=0), threads=4)
    first = gpu.copy_out(large[:1])
    gpu.free(large)
    later = gpu.buffer(A_MIB, "u4")
    gpu.fill(later, 3)
    assert [first.result().tolist(), gpu.copy_out(later[:1]).result().tolist()] == [[2], [3]]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_that_fits_waits_for_the_staging_of_a_transfer_function(seed):
    simulation = Checked(seed, 4 * MiB + RESERVE)
    gpu = simulation.scope
    small, rest = gpu.upload(np.ones(A_MIB // 4, "u4")), gpu.upload(np.ones(3 * A_MIB // 4, "u4"))
    gpu.wait_sync()
    total = gpu.copy_out(small, np.sum)
    gpu.fill(gpu.buffer(3 * A_MIB, "u4"), 1)
    gpu.wait_sync()
    assert (total.result(), gpu.copy_out(rest, np.sum).result()) == (A_MIB // 4, 3 * A_MIB // 4)
    assert simulation.stats().spilled_bytes == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_a_loan_can_end_behind_an_earlier_node_that_waits_for_its_memory(seed):
    simulation = Checked(seed, 2 * MiB)
    gpu = simulation.scope
    lent, gate = gpu.upload(np.ones(A_MIB, "u4")), gpu.event()
    filled = gpu.fill(late := gpu.buffer(A_MIB, "u4"), 7, after=gate)
    with gpu.lend(lent):
        gate.set()
        while simulation.step():
            pass
        assert not filled.done()
    assert [gpu.copy_out(each).result()[-1] for each in (late, lent)] == [7, 1]
