"""Host memory for spills is used again, but never while anything can still reach it."""

from taskgraph.driver.host_memory import HostMemory
from taskgraph.units import MiB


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
