"""What a trace records, on a real device."""

import itertools
import time

import numpy as np
import pytest
import wgpu

import taskgraph as tg
from tests.kernels import add_one
from tests.trace.programs import chunk_graph, chunk_loop, named, of_kind


@pytest.mark.parametrize("per_kernel", [False, True])
def test_each_node_has_one_span_with_ordered_times(gpu, per_kernel):
    before = time.perf_counter()
    with gpu.trace(per_kernel=per_kernel) as trace:
        data = chunk_loop(gpu)
    wall = time.perf_counter() - before
    assert (data == 1).all()  # leaving has waited
    for i in range(3):
        up, add, down, free = (named(trace, f"{verb} {i}") for verb in ("in", "add", "out", "free"))
        assert [span.kind for span in (up, add, down, free)] == ["copy_in", "compute", "copy_out", "free"]
        assert (up.after, add.after, down.after) == ((), (up.id,), (add.id,))
        assert up.started <= add.started <= down.started
        assert (up.nbytes, add.workgroups, add.kernel) == (4096, 16, "add_one")
        assert "programs.py:" in add.declared_at
    for span in trace.spans:
        assert 0 <= span.queued <= span.submitted <= span.started <= span.ended <= wall
    assert len({span.id for span in trace.spans}) == len(trace.spans)


@pytest.mark.anyio
async def test_only_the_nodes_declared_inside_are_recorded(gpu):
    x = gpu.upload(np.zeros(64, "f4"))
    gpu.compute(add_one(data=x), threads=64, name="before")
    async with gpu.trace() as trace:
        inside = gpu.compute(add_one(data=x), threads=64, name="inside")
    assert inside.done()
    await gpu.compute(add_one(data=x), threads=64, name="after")
    assert [span.name for span in of_kind(trace, "compute")] == ["inside"]


def test_per_kernel_times_each_by_itself_even_in_a_plan(gpu):
    graph = tg.Graph()
    x = graph.buffer(64, "f4")
    for i in range(5):
        graph.compute(add_one(data=x), threads=64, name=f"add {i}")
    graph.copy_out(x, graph.output("x"))
    with gpu.trace() as together:
        gpu.run(graph)
    with gpu.trace(per_kernel=True) as apart:
        run = gpu.run(graph)
    assert (run.result()["x"] == 5).all()
    assert [named(together, f"add {i}").timing for i in range(5)] == ["submission"] * 5
    assert [kernel.basis for kernel in together.summary().kernels] == ["share"]
    spans = [named(apart, f"add {i}") for i in range(5)]
    assert [span.timing for span in spans] == ["device"] * 5
    assert all(later.after == (earlier.id,) for earlier, later in itertools.pairwise(spans))
    (kernel,) = apart.summary().kernels
    assert (kernel.basis, kernel.dispatches) == ("measured", 5)
    assert kernel.seconds == pytest.approx(sum(span.duration for span in spans))


def test_a_device_without_timestamps_is_watched_from_the_host():
    device = wgpu.gpu.request_adapter_sync(power_preference="high-performance").request_device_sync()
    with tg.Scheduler(device) as gpu, gpu.trace(per_kernel=True) as trace:
        data = chunk_loop(gpu)
    assert (data == 1).all()
    assert {span.timing for span in of_kind(trace, "compute") + of_kind(trace, "submission")} == {"watched"}
    assert trace.summary().basis == "watched"
    assert "measured" not in str(trace.summary())


def test_more_kernels_than_a_query_set_holds():
    with tg.Scheduler() as gpu, gpu.trace(per_kernel=True) as trace:
        x = gpu.buffer(64, "f4")
        for _ in range(2100):
            gpu.compute(add_one(data=x), threads=64)
        stored = gpu.copy_out(x)
    assert (stored.result() == 2100).all()
    assert [span.timing for span in of_kind(trace, "compute")] == ["device"] * 2100


def test_compiles_host_copies_and_host_steps_have_spans(gpu):
    with gpu.trace() as trace:
        chunk_loop(gpu, chunks=2, size=1 << 16)
        gpu.host(time.sleep, 0.002, name="nap")
    assert [span.name for span in of_kind(trace, "compile")] == ["compile add_one"]
    for direction in ("upload", "download"):
        assert sum(span.nbytes for span in trace.spans if span.direction == direction) == 2 << 18
    assert (named(trace, "nap").timing, named(trace, "nap").device) == ("host", None)
    assert sorted(span.name for span in of_kind(trace, "release")) == ["release chunk 0", "release chunk 1"]


def test_spills_waits_and_the_peak_agree_with_stats():
    size = 1 << 17
    with tg.Scheduler(memory_limit="2MiB") as gpu, gpu.trace() as trace:
        buffers = [gpu.buffer(size, "f4", name=f"part {i}") for i in range(6)]
        for x in buffers * 2:
            gpu.compute(add_one(data=x), threads=size)
        results = [gpu.copy_out(x) for x in buffers]
    assert all((each.result() == 2).all() for each in results)
    summary, stats = trace.summary(), gpu.stats()
    assert summary.spilled_bytes == stats.spilled_bytes > 0
    assert summary.peak_bytes <= stats.peak_device_bytes <= 2 << 20
    assert sum(buffer.nbytes for buffer in trace.peak_buffers) == max(each.buffers for each in trace.memory)
    assert of_kind(trace, "restore")
    assert of_kind(trace, "memory_wait")
    assert summary.download.nbytes == 6 * 4 * size + stats.spilled_bytes


def test_a_dispatch_reports_its_private_and_workgroup_memory(gpu):
    kernel = tg.Kernel("""
        @group(0) @binding(0) var<storage, read_write> out: array<u32>;
        var<private> own: array<u32, 10>;
        var<workgroup> pooled: array<u32, 32>;
        @compute @workgroup_size(32) fn main(@builtin(local_invocation_index) i: u32) {
            own[i % 10] = i; pooled[i] = own[i % 10]; out[i] = pooled[i];
        }""")
    with gpu.trace() as trace:
        gpu.compute(kernel(out=gpu.buffer(32, "u4")), workgroups=3)
    (time_of,) = trace.summary().kernels
    assert (time_of.private_bytes, time_of.workgroup_bytes) == (40 * 32 * 3, 128 * 3)


def test_failures_are_recorded_and_left_out_of_kernel_times(gpu):
    with gpu.trace() as trace:
        broken = gpu.host(lambda: 1 / 0, name="broken")
        skipped = gpu.compute(add_one(data=gpu.buffer(64, "f4")), threads=64, after=broken, name="skipped")
    with pytest.raises(tg.NodeError):
        skipped.result()
    assert "broken" in named(trace, "skipped").error
    assert (trace.summary().failed, trace.summary().kernels) == (2, ())


def test_an_error_ends_a_trace(gpu):
    with pytest.raises(tg.UsageError, match="running already"), (block := gpu.trace()), block:
        pass
    with gpu.trace() as trace:
        gpu.run(chunk_graph(1), {"x0": np.zeros(1024, "f4")})
    assert trace.summary().nodes == 3


def test_stats_count_exactly_what_was_traced(gpu):
    with gpu.trace() as trace:
        chunk_loop(gpu, chunks=5, size=1001)
    stats, submissions = gpu.stats(), of_kind(trace, "submission")
    assert (stats.kernels_executed, stats.cache_misses, stats.cache_hits) == (5, 1, 4)
    assert stats.total_data_transferred == 2 * 5 * 4004
    assert stats.memory_allocations + stats.buffer_reuse_count == 5
    assert stats.submissions == len(submissions)
    assert stats.total_execution_time == pytest.approx(sum(span.duration for span in submissions))


def test_spans_follow_each_other_for_their_host_arrays(gpu):
    array, x, y = np.zeros(4, "f4"), gpu.buffer(4, "f4"), gpu.buffer(4, "f4")
    with gpu.trace() as trace:
        gpu.copy_out(x, array, name="out", after=(gate := gpu.event()))
        gpu.copy_in(y, array, name="in")
        gpu.host(len, array, name="step")
        gate.set()
    down, up, step = (named(trace, name) for name in ("out", "in", "step"))
    assert (down.after, up.after, step.after) == ((), (down.id,), (down.id, up.id))


def test_spans_without_work_of_their_own_name_their_buffers_device():
    with tg.Scheduler([tg.devices()[0]] * 2) as gpu, gpu.trace() as trace:
        x = gpu.buffer(64, "u4", device=1)
        gpu.copy_in(x, lambda view: view.fill(1))
        gpu.free(x)
    assert [span.device for kind in ("host_copy", "free") for span in of_kind(trace, kind)] == [1, 1]
