"""Host memory for spills is used again, but never while anything can still reach it."""

from types import SimpleNamespace

import numpy as np
import pytest

import taskgraph as tg
from taskgraph.driver.host_memory import HostMemory
from taskgraph.units import MiB
from tests.engine.programs import mix
from tests.engine.simulated import Checked


def test_memory_is_used_again_only_once_its_region_is_gone():
    memory = HostMemory()
    first, second = memory.take(MiB), memory.take(MiB)
    assert first.address != second.address
    first.view()[:] = 7
    address, first = first.address, None
    again = memory.take(MiB)
    assert again.address == address
    assert (again.view() == 7).all()


def test_an_array_that_a_function_was_given_is_never_used_again():
    memory = HostMemory()
    kept = memory.give_away(memory.take(MiB))
    assert memory.take(MiB).address != kept.ctypes.data


@pytest.mark.parametrize("seed", range(3))
def test_a_source_that_a_spilling_run_reads_again_is_not_overwritten_before_its_end(seed):
    sources, graph = np.arange(8 << 16, dtype=np.uint32).reshape(8, -1), tg.Graph()
    original, total = sources.copy(), graph.buffer(1 << 16, np.uint32)
    expected, tiles = np.zeros(1 << 16, np.uint32), list(map(graph.upload, sources))
    for index in [*range(8)] * 2:
        graph.compute(mix(a=tiles[index], b=total, k=0), threads=total.size)
        expected = expected * 3 + original[index]
    graph.copy_out(total, graph.output("total"))
    simulation = Checked(seed, 1536 << 10)
    with simulation.scope.scope() as scope:
        run = scope.run(graph)
        for source in sources:
            scope.host(np.copyto, source, 0)
    assert simulation.stats().spilled_bytes and not sources.any()
    np.testing.assert_array_equal(run.result()["total"], expected)


def test_a_source_that_the_run_overwrites_through_another_array_is_not_read_again():
    sources, graph = np.arange(8 << 16, dtype=np.uint32).reshape(8, -1), tg.Graph()
    alias = np.asarray(SimpleNamespace(__array_interface__=sources[0].__array_interface__))
    original, total = sources.copy(), graph.buffer(1 << 16, np.uint32)
    expected, tiles = np.zeros(1 << 16, np.uint32), list(map(graph.upload, sources))
    for _ in range(2):
        for tile, values in zip(tiles, original, strict=True):
            graph.compute(mix(a=tile, b=total, k=0), threads=total.size)
            expected = expected * 3 + values
        graph.copy_out(total, alias)
    simulation = Checked(0, 1536 << 10)
    with simulation.scope.scope() as scope:
        scope.run(graph)
    assert simulation.stats().spilled_bytes
    np.testing.assert_array_equal(sources[0], expected)
