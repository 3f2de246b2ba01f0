"""Kernels with `checked=True`, whose node fails if an index is out of range."""

import contextlib
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same

import taskgraph as tg
from tests.api.support import MiB, bump, evaluate, kernel, out, ramp, read

GATHER = """var<storage> table: array<f32>;
var<storage> ids: array<i32>;
var<storage, read_write> rows: array<f32>;
@compute @workgroup_size(64) fn gather(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&ids) { rows[id.x] = table[ids[id.x]]; }
}"""
gather = tg.Kernel(GATHER, checked=True)


def gathered(nodes, table, ids, kernel=gather):
    rows = nodes.buffer(len(ids), "f4")
    ids = nodes.upload(np.array(ids, "i4"))
    return nodes.compute(kernel(table=table, ids=ids, rows=rows), threads=rows.size), rows


def test_indices_in_range_change_nothing(gpu):
    _, rows = gathered(gpu, gpu.upload(ramp(10)), [9, 0, 3])
    bump(gpu, rows)
    assert read(gpu, rows).tolist() == [10, 1, 4]
    assert gpu.stats().kernels_executed == 2


@pytest.mark.parametrize("index", [10, -1, 2**31 - 1])
def test_the_error_has_the_line_the_variable_the_index_and_the_length(gpu, index):
    event, _ = gathered(gpu, gpu.upload(ramp(10)), [0, index, 3])
    with pytest.raises(tg.NodeError) as caught:
        event.result()
    assert f"<wgsl>:5:54: index {index} is out of range for 'table', whose length is 10" in str(caught.value)
    assert isinstance(caught.value.__cause__, IndexError)


def test_only_what_depends_on_it_fails(gpu):
    table = gpu.upload(ramp(10))
    results = [gathered(gpu, table, [index])[1] for index in (1, 11, 2, 12, 3)]
    for rows in results:
        bump(gpu, rows)
    downloads = [gpu.copy_out(rows) for rows in results]
    assert [each.result().tolist() for each in downloads[::2]] == [[2], [3], [4]]
    for index, download in zip((11, 12), downloads[1::2], strict=True):
        with pytest.raises(tg.NodeError, match=f"could not run.*index {index} "):
            download.result()
    same(read(gpu, table), ramp(10))


PRELUDE = """struct Grid { cells: array<array<u32, 3>, 2> } var<private> grid: Grid;
    const PRIMES = array(2u, 3, 5);
    var<workgroup> bins: array<atomic<u32>, 4>; fn set_one(p: ptr<function, u32>) { *p = 1; }
    fn at(p: ptr<storage, array<u32>, read_write>, k: u32) -> u32 { return p[k]; }"""


@pytest.mark.parametrize(
    ("statement", "variable", "length"),
    [
        ("out[k] = 1;", "out", 5),
        ("out[0] = grid.cells[k][0];", "grid.cells", 2),
        ("grid.cells[1][k] %= 2;", "grid.cells[1]", 3),
        ("out[0] = PRIMES[k];", "PRIMES", 3),
        ("atomicAdd(&bins[k], 1);", "bins", 4),
        ("var v = vec2u(); v[k] = 1;", "v", 2),
        ("let m = mat3x2f(); out[0] = u32(m[k].x);", "m", 3),
        ("var a: array<u32, 6>; set_one(&a[k]);", "a", 6),
        ("out[0] = at(&out, k);", "p", 5),
        ("let p = &out; let arrayLength = 1; (*p)[k] = 1;", "(*p)", 5),
    ],
)
def test_each_kind_of_index(scheduler, statement, variable, length):
    checked = kernel(
        f"{statement} out[0] = 1;", out(), "<uniform> k: u32", prelude=PRELUDE, size=1, checked=True
    )
    assert len(evaluate(scheduler, checked, 5, k=length - 1)) == 5
    with pytest.raises(tg.NodeError) as caught:
        evaluate(scheduler, checked, 5, k=length)
    assert f"index {length} is out of range for '{variable}', whose length is {length}" in str(caught.value)


def test_a_constant_index_into_a_view(scheduler):
    third = kernel("out[2] = 7;", out(), size=1, checked=True)
    whole = scheduler.buffer(100, "u4")
    scheduler.compute(third(out=whole[:3]), threads=1).result()
    with pytest.raises(tg.NodeError, match="whose length is 2"):
        scheduler.compute(third(out=whole[:2]), threads=1).result()


def test_a_missing_guard_in_a_large_grid(scheduler):
    unguarded = kernel("out[i] = i;", out(), checked=True)
    assert evaluate(scheduler, unguarded, 4 * MiB + 64)[-1] == 4 * MiB + 63
    with pytest.raises(tg.NodeError, match=f"index {4 * MiB + 63} is out of range"):
        evaluate(scheduler, unguarded, 4 * MiB + 63)


def test_in_a_plan_that_is_pickled_traced_and_estimated(gpu):
    g = tg.Graph()
    rows = g.buffer(2, "f4")
    for _ in range(2):
        g.compute(gather(table=g.upload(ramp(4)), ids=g.input("ids"), rows=rows), threads=2)
    g.copy_out(rows, g.output("rows"))
    plan = pickle.loads(pickle.dumps(g.compile()))
    with pytest.raises(tg.NodeError, match="<wgsl>:5:54: index 4 "):
        gpu.run(plan, {"ids": np.array([1, 4], "i4")}).result()
    with gpu.trace() as trace:
        assert gpu.run(plan, {"ids": np.array([1, 3], "i4")}).result()["rows"].tolist() == [1, 3]
    assert [span.name for span in trace.spans if span.kind == "compute"] == ["gather"] * 2
    assert plan.estimate(tg.Profile(), {"gather": 0.25}).seconds == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("devices", [1, 2])
def test_many_scopes_under_a_limit(devices):
    def request(scope, index):
        _, rows = gathered(scope, scope.upload(ramp(50_000)), [index] * 20_000)
        bump(scope, rows)
        return scope.copy_out(rows)

    with tg.Scheduler([None] * devices, memory_limit="1MiB") as gpu:
        assert [rows[-1] for rows in gpu.map(request, range(30))] == list(range(1, 31))
        with pytest.raises(tg.NodeError, match="index 50000 "):
            list(gpu.map(request, [1, 50_000, 2]))
        assert all(stats.peak_device_bytes <= MiB for stats in gpu.stats().devices)


def test_a_cancelled_scope_leaves_no_report_for_the_next(scheduler):
    table = scheduler.upload(ramp(10))
    gathered(scheduler, table, [0])[0].result()
    for turn in range(30):
        with contextlib.suppress(InterruptedError), scheduler.scope() as scope:
            gathered(scope, table, [99])
            if turn % 2:
                read(scheduler, table)
            raise InterruptedError
        assert read(scheduler, gathered(scheduler, table, [turn % 10])[1]).tolist() == [turn % 10]


def test_an_unchecked_kernel_of_the_same_text_does_not_fail(scheduler):
    table = scheduler.upload(ramp(10))
    gathered(scheduler, table, [0])[0].result()
    _, rows = gathered(scheduler, table, [4, 99], tg.Kernel(GATHER))
    assert read(scheduler, rows)[0] == 4
