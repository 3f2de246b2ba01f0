"""Grids that pass the device's limit on an axis."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same

import taskgraph as tg
from tests.api.support import MiB, read
from tests.kernels import add_one, scale

# Each thread finds its own element from its ids, and notes there whether they agree with each other.
IDS = tg.Kernel("""
    struct Ids { @builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local: vec3u }
    var<storage, read_write> visits: array<atomic<u32>>;
    var<uniform> grid: vec3u;
    const SIZE = vec3u(2, 1, 2);
    @compute @workgroup_size(SIZE.x, SIZE.y, SIZE.z)
    fn main(ids: Ids, @builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
        let agree = all(id == ids.group * SIZE + ids.local) && all(groups == grid) && all(ids.group < grid);
        let threads = grid * SIZE;
        atomicAdd(&visits[(id.z * threads.y + id.y) * threads.x + id.x], select(1000u, 1u, agree));
    }""")


def visits(gpu, grid, **how):
    counts = gpu.buffer(4 * int(np.prod(grid)), "u4")
    gpu.compute(IDS(visits=counts, grid=grid), **how)
    return set(read(gpu, counts).tolist())


@pytest.mark.parametrize(
    "grid", [(65535, 1, 1), (65536, 1, 1), (131_071, 1, 1), (3, 65537, 1), (1, 2, 70_001), (70_001, 2, 3)]
)
def test_each_thread_runs_once_and_sees_the_whole_grid(scheduler, grid):
    assert visits(scheduler, grid, workgroups=grid) == {1}


def test_a_large_grid_from_a_buffer(scheduler):
    grid = (2, 70_001, 1)
    assert visits(scheduler, grid, workgroups=scheduler.upload(np.array(grid, "u4"))) == {1}


def test_a_thread_for_each_element_of_16_mib(gpu):
    data = np.arange(4 * MiB + 3, dtype="f4")
    x = gpu.upload(data)
    for threads in (x.size, 64, x.size):
        gpu.compute(add_one(data=x), threads=threads)
    same(read(gpu, x), data + 2 + (data < 64))


def test_workgroups_that_only_fill_a_row_pass_no_barrier(scheduler):
    kernel = tg.Kernel("""
        var<storage, read_write> total: atomic<u32>;
        var<workgroup> count: atomic<u32>;
        var<workgroup> counted: u32;
        @compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32) {
            atomicAdd(&count, 1);
            workgroupBarrier();
            if i == 0 { counted = atomicLoad(&count); }
            let all = workgroupUniformLoad(&counted);
            if i == 3 { atomicAdd(&total, all); }
        }""")
    total = scheduler.buffer((), "u4")
    scheduler.compute(kernel(total=total), workgroups=65537)
    assert read(scheduler, total) == 4 * 65537


def test_a_plan_runs_it_again_and_pickles(scheduler):
    g, data = tg.Graph(), np.ones(4 * MiB + 64, "f4")
    x = g.upload(data)
    for _ in range(3):
        g.compute(scale(data=x, by=g.input("by")), threads=x.size)
    g.copy_out(x, g.output("y"))
    plan = g.compile()
    for by, each in ((2, plan), (3, plan), (4, pickle.loads(pickle.dumps(plan)))):
        same(scheduler.run(each, {"by": by}).result()["y"], by**3 * data)
    assert plan.estimate(tg.Profile()).seconds > 0


def test_a_trace_counts_the_workgroups_that_were_asked_for(scheduler):
    with scheduler.trace() as trace:
        scheduler.compute(add_one(data=scheduler.buffer(4, "f4")), workgroups=65537)
    assert [span.workgroups for span in trace.spans if span.kind == "compute"] == [65537]


@pytest.mark.parametrize("grid", [{"threads": 2**32 + 1}, {"workgroups": (65536, 65536)}])
def test_a_grid_whose_ids_do_not_fit_is_refused(scheduler, grid):
    with pytest.raises(tg.UsageError, match="use several dispatches"):
        scheduler.compute(add_one(data=scheduler.buffer(4, "f4")), **grid)
