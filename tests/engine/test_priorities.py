"""Priorities change only when work runs: never a result, and never whether a program ends."""

import contextlib
import itertools
import random
from functools import partial

import numpy as np
import pytest

import taskgraph as tg
from taskgraph.units import RESERVE, MiB
from tests.engine.programs import (
    assert_matches,
    declare,
    mix,
    new_host,
    random_limit,
    random_program,
)
from tests.engine.service import BULK, KERNEL, SMALL, Service
from tests.engine.simulated import Checked
from tests.engine.test_invariants import SEEDS, check_failures

PRIORITIES = [-3, 0, 0, 1, 7]


class Dealer:
    """Gives each call of a program to one of several scopes, so that the edges run between priorities."""

    def __init__(self, owner, scopes, chance):
        self.buffer, self._scopes, self._chance, self._scope = owner.buffer, scopes, chance, scopes[0]

    def __getattr__(self, verb):
        if self._chance.random() < 0.4:
            self._scope = self._chance.choice(self._scopes)
        return getattr(self._scope, verb)


def check_one_program_in_many_scopes(gpu, seed, devices, between=lambda index: None):
    chance, host = random.Random(seed), new_host()
    program = random_program(seed, devices=devices, failures=seed % 3 == 0, gaps=seed % 3 == 1)
    with gpu.scope() as outer, contextlib.ExitStack() as stack:
        scopes = [stack.enter_context(outer.scope(priority=priority)) for priority in PRIORITIES]
        events, _ = declare(program, Dealer(outer, scopes, chance), host, between)
        assert_matches(program, events, host)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("seed", sorted({*SEEDS, 178}))  # there, a delayed copy kept voiding another's move
def test_one_program_in_scopes_of_many_priorities_gives_the_sequential_results(seed, devices):
    simulation = Checked(seed, random_limit(seed), devices)
    check_one_program_in_many_scopes(simulation.scope, seed, devices, simulation.now_and_then)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_the_same_on_real_wgpu(seed):
    devices, limit = 1 + seed % 3 // 2, random_limit(seed)
    with tg.Scheduler([None] * devices, memory_limit=limit, waves=bool(seed % 2)) as gpu:
        for each in seed, seed + 100:
            check_one_program_in_many_scopes(gpu, each, devices)
    assert all(limit is None or each.peak_device_bytes <= limit for each in gpu.stats().devices)


@pytest.mark.parametrize("seed", SEEDS)
def test_programs_of_many_priorities_share_a_limit_while_one_is_cancelled(seed):
    simulation = Checked(seed, random_limit(seed), 1 + seed % 3 // 2)
    with contextlib.ExitStack() as scopes:
        runs = []
        for index in range(6):
            program, host = random_program(seed * 6 + index, calls=20), new_host()
            scope = scopes.enter_context(
                simulation.scope.scope(priority=simulation.chance.choice(PRIORITIES))
            )
            runs.append((program, host, scope, *declare(program, scope, host, simulation.now_and_then)))
        program, _, scope, events, _ = runs.pop(simulation.chance.randrange(len(runs)))
        scope.cancel()
        check_failures(program, events, tg.Cancelled, range(len(events)))
    for program, host, _, events, _ in runs:
        assert_matches(program, events, host)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", sorted({*SEEDS, 218, 238, 338}))  # each of these reaches a rare order
def test_without_spilling_programs_that_each_fit_all_end(seed):
    programs = [random_program(seed * 5 + index, calls=15, steps=False) for index in range(5)]
    simulation = Checked(seed, max(MiB, *(each.peak_bytes() + RESERVE for each in programs)), spill=False)
    # A scope that starts at its first node has yet to say what it needs. This keeps any from doing so.
    simulation.engine.admission.plenty = lambda segment, ledger: -1
    runs = []
    for program in programs:
        scope = simulation.scope.scope(priority=simulation.chance.choice(PRIORITIES)).__enter__()
        runs.append((program, host := new_host(), declare(program, scope, host)[0]))
        scope._leave(cancel=False)
        simulation.now_and_then(0)
    for program, host, events in runs:
        assert_matches(program, events, host)
    simulation.assert_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_headroom_never_makes_a_program_spill_that_fits(seed):
    program, host = random_program(seed, steps=False), new_host()
    simulation = Checked(seed, max(program.peak_bytes() + RESERVE, MiB), spill=bool(seed % 2))
    with simulation.scope.scope(priority=-1) as scope:
        events, _ = declare(program, scope, host, simulation.now_and_then)
    assert_matches(program, events, host)
    assert simulation.stats().spilled_bytes == 0


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("limit", "spill"), [(None, True), (3 * MiB, True), (3 * MiB, False)])
def test_an_urgent_request_waits_for_two_bulk_kernels_at_most(limit, spill, devices):
    service = Service(limit, devices, spill)
    bulk = [service.job(0, BULK, 100) for _ in range(16 * devices)]
    for pause in np.linspace(0.05, 0.06, 20):
        service.run_for(pause)
        assert service.seconds_for(service.job(5, SMALL, 1)) < 2.3 * KERNEL
    assert not any(each.done() for each in bulk[-2:])


def test_long_urgent_work_overtakes_and_leaves_the_lower_priority_an_eighth():
    service = Service()
    for _ in range(4):
        service.job(0, BULK, 300)
    service.run_for(0.1)
    first, urgent = len(service.ran), service.job(5, BULK, 400, k=1)
    urgent.result()
    meanwhile = service.ran[first:]
    assert meanwhile.index(1) <= 2
    assert 0.08 < meanwhile.count(0) / len(meanwhile) < 0.18


def test_every_lower_priority_gets_some_of_the_device():
    service = Service()
    jobs = [service.job(priority, BULK, 400, k=k) for k, priority in enumerate([5, 2, -9])]
    jobs[0].result()
    assert min(service.ran[100:].count(1), service.ran[100:].count(2)) > 10


@pytest.mark.parametrize("tie", ["buffer", "after", "host step", "run"])
def test_work_that_an_urgent_scope_waits_for_inherits_its_priority(tie):
    service = Service()
    for _ in range(8):
        service.job(2, BULK, 200)
    with service.gpu.scope(priority=-1) as lowest, service.gpu.scope() as low:
        ones, first, second = (service.gpu.buffer(BULK, np.uint32) for _ in range(3))
        for _ in range(20):
            lowest.compute(mix(a=ones, b=first, k=1), threads=BULK)
        if tie == "run":
            graph = tg.Graph()
            graph.compute(mix(a=graph.input("a", BULK, "u4"), b=graph.buffer(BULK, "u4"), k=1), threads=BULK)
            last = low.run(graph, {"a": first})
        else:
            last = low.compute(mix(a=first, b=second, k=1), threads=BULK)
        service.run_for(0.01)
        with service.gpu.scope(priority=5) as urgent:
            if tie == "buffer":
                answer = urgent.copy_out(second)
            else:
                answer = urgent.host(int, after=low.host(int, after=last) if tie == "host step" else last)
            assert service.seconds_for(answer) < 40 * KERNEL  # with an eighth of the device, 170
        later = low.scope().__enter__()
        assert (later.priority, low._owner.rank, lowest._owner.rank) == (0, 0, -1)


def test_urgent_work_does_not_overtake_what_it_is_declared_after():
    service = Service()
    with service.gpu.scope() as low, service.gpu.scope(priority=5) as urgent:
        x, y, z = (service.gpu.buffer(SMALL, np.uint32) for _ in range(3))
        long = low.buffer(BULK, np.uint32)
        for _ in range(8):
            low.compute(mix(a=x, b=long, k=0), threads=BULK)
        earlier = low.compute(mix(a=x, b=y, k=1), threads=SMALL)
        service.run_for(0.005)
        urgent.compute(mix(a=x, b=z, k=2), threads=SMALL, after=earlier)
    assert service.ran.index(1) < service.ran.index(2)


def test_an_urgent_scope_spills_lower_ones_rather_than_wait_for_them():
    service = Service(2 * MiB)
    bulk = [service.job(0, BULK, 500) for _ in range(16)]
    service.run_for(0.1)
    assert service.seconds_for(service.job(5, 4 * BULK, 1)) < 20 * KERNEL
    assert service.stats().spilled_bytes and not any(each.done() for each in bulk)


def test_an_urgent_scan_of_an_index_that_spills_goes_before_bulk_scans_of_it():
    service = Service(4 * MiB)
    shards = [service.gpu.upload(np.ones(BULK, np.uint32)) for _ in range(24)]
    bulk = [service.job(0, BULK, 1, reading=shards) for _ in range(16)]
    service.run_for(0.03)
    for most in 40, 16, 16, 16:  # at first it also waits for shards that are still on their way to the host
        assert service.seconds_for(service.job(5, SMALL, 1, reading=shards)) < most * KERNEL
        service.run_for(0.02)
    assert not bulk[-1].done()


def test_bulk_work_spills_what_urgent_requests_use_last():
    service = Service(2 * MiB)
    weights, idle = (service.gpu.upload(np.ones(BULK, np.uint32)) for _ in range(2))
    service.job(5, SMALL, 1, reading=[weights]).result()
    service.job(0, SMALL, 1, reading=[idle]).result()  # so that it is not the longest unused
    others = [service.gpu.upload(np.ones(BULK, np.uint32)) for _ in range(6)]
    service.gpu.copy_out(others[-1]).result()
    held = service.engine.devices[0].resident
    assert weights._storage in held and idle._storage not in held


@pytest.mark.parametrize("spill", [True, False])
def test_a_low_scope_gets_memory_though_urgent_ones_always_want_it(spill):
    service = Service(2 * MiB, spill=spill)
    urgent = [service.job(5, 3 * BULK, 20, k=1) for _ in range(60)]
    service.run_for(0.01)
    service.job(0, 5 * BULK, 1).result()
    assert not urgent[30].done()
    assert len({int(each.result()[0]) for each in urgent}) == 1


def test_a_low_scope_goes_on_though_an_urgent_one_holds_the_memory_and_never_pauses():
    service = Service(2 * MiB)
    urgent = service.job(5, 5 * BULK, 2000, k=1)
    service.run_for(0.01)
    low = service.job(0, 4 * BULK, 5, k=2).result()
    assert not urgent.done()
    assert (low[0], urgent.result()[0]) == (3 * (3**5 - 1) // 2, 2 * (3**2000 - 1) // 2 % 2**32)
    assert service.ran.count(1) == 2000


@pytest.mark.parametrize("devices", [1, 2])
def test_a_ping_overtakes_all_that_is_not_submitted(devices):
    service = Service(devices=devices)
    for _ in range(4):
        service.job(5, BULK, 100)
    service.run_for(0.05)
    assert service.seconds_for(service.gpu.ping()) < 7 * KERNEL


@pytest.mark.parametrize("seed", SEEDS)
def test_a_low_job_ends_under_any_endless_load_of_higher_ones(seed):
    chance = random.Random(seed)
    service = Service(2 * MiB, chance.choice([1, 1, 2]), spill=chance.random() < 0.6)
    priorities = chance.choice([itertools.repeat(5), itertools.cycle([2, 5]), itertools.count(1)])
    size, kernels = chance.choice([SMALL, BULK // 4, BULK, 3 * BULK]), chance.choice([1, 3, 20])
    load = [service.job(next(priorities), size, kernels) for _ in range(chance.choice([2, 4, 16]))]
    low, ended = None, 0
    while low is None or not low.done():
        assert service.step() and ended < 1500
        for index, event in enumerate(load):
            if event.done():
                event.result()
                load[index], ended = service.job(next(priorities), size, kernels), ended + 1
        if low is None and ended >= 4:
            low = service.job(0, chance.choice([SMALL, BULK, 4 * BULK, 6 * BULK]), 1, k=2)
    assert low.result().tolist() == [3]


def test_a_low_scope_that_has_waited_long_does_not_fail_for_memory_that_a_function_pins():
    service = Service(2 * MiB)
    service.call = lambda *what: service.agenda.at(service.now() + 1, partial(service._call_now, *what))
    gpu = service.gpu
    index, a, b = gpu.buffer(5 * BULK, "u4"), gpu.buffer(SMALL, "u4"), gpu.buffer(256, "u4")
    with gpu.scope(priority=5) as urgent, gpu.scope() as low:
        urgent.fill(index, 1).result()
        urgent.copy_in(index, lambda view: view.fill(2))
        service.step()
        for _ in range(100):
            urgent.compute(mix(a=a, b=b, k=1), threads=BULK)
        low.fill(y := low.buffer(4 * BULK, "u4"), 3)
        assert low.copy_out(y[:1]).result().tolist() == [3]
