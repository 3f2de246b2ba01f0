"""What the verbs remember from earlier calls never leaks into a later one."""

import numpy as np
import pytest

import taskgraph as tg
from tests.api.support import kernel, out, read

count_threads = kernel("atomicAdd(&out[0], 1u);", out("atomic<u32>"), size=4)


def test_each_number_of_threads_gets_its_own_grid(scheduler):
    sizes = [*range(300), 5, 299, 0, 5]
    totals = [scheduler.buffer(1, "u4") for _ in sizes]
    for total, threads in zip(totals, sizes, strict=True):
        scheduler.compute(count_threads(out=total), threads=threads)
    assert [read(scheduler, total)[0] for total in totals] == [size + -size % 4 for size in sizes]


@pytest.mark.parametrize(
    "grid", [{"threads": 8.0}, {"threads": -8}, {"threads": 8, "workgroups": 2}], ids=str
)
def test_a_bad_grid_is_refused_after_a_good_one_like_it(scheduler, grid):
    call = count_threads(out=scheduler.buffer(1, "u4"))
    scheduler.compute(call, threads=8)
    for _ in range(2):
        with pytest.raises(tg.UsageError, match="threads="):
            scheduler.compute(call, **grid)


def test_cells_that_come_and_go_each_name_their_own_lines():
    """A new code object often lies where the one before it did."""
    graph = tg.Graph()
    for cell in range(5000):
        text = "\n" * (cell % 7) + "a = graph.buffer(1, 'u4')\nb = graph.upload([1.0])"
        exec(compile(text, f"cell{cell}", "exec"), names := {"graph": graph})
        for line, name in enumerate("ab", cell % 7 + 1):
            assert repr(names[name]).endswith(f"declared at cell{cell}:{line}>")


def test_equal_dtypes_keep_their_own_metadata():
    graph, tagged = tg.Graph(), np.dtype("i4", metadata={"enum": 1})
    found = [graph.buffer(3, dtype).dtype.metadata for dtype in (tagged, np.dtype("i4"), tagged)]
    assert found == [{"enum": 1}, None, {"enum": 1}]
