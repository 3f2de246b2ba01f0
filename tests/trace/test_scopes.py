"""A trace of one scope, while other scopes work beside it."""

import gc
import json
import weakref
from contextlib import ExitStack

import anyio
import pytest

import taskgraph as tg
from tests.api.support import PATIENCE, KiB, bump, doubled, eventually, explode, ramp, read
from tests.trace.programs import chunk_graph, named, of_kind


def request(scope, name, size=64, after=None):
    """Three nodes, which move `4 * size` bytes each way."""
    x = scope.buffer(size, "f4", name=name)
    scope.copy_in(x, ramp(size), name=f"{name} in", after=after)
    bump(scope, x, name=f"{name} add")
    return scope.copy_out(x, name=f"{name} out")


def nodes(trace):
    return sorted(span.name for span in trace.spans if span.kind in ("copy_in", "compute", "copy_out"))


def of(*names):
    return sorted(f"{name} {verb}" for name in names for verb in ("in", "add", "out"))


def assert_whole(trace):
    ids = {span.id for span in trace.spans}
    assert len(ids) == len(trace.spans)
    for span in trace.spans:
        assert {*span.after, *span.serves} <= ids
        assert 0 <= span.queued <= span.submitted <= span.started <= span.ended


def test_it_has_its_own_and_inner_nodes_bytes_and_buffers_and_no_others(gpu):
    resident = gpu.upload(ramp(8 * KiB), name="resident")
    read(gpu, resident)
    with gpu.scope() as mine, mine.scope() as inner, gpu.scope() as other, mine.trace() as trace:
        gate = gpu.event()
        for scope, name, size in (other, "other", KiB), (mine, "mine", 64), (inner, "inner", 128):
            request(scope, name, size, after=gate)
        request(gpu, "outer", KiB, after=gate)
        gate.set()
    summary = trace.summary()
    assert nodes(trace) == of("mine", "inner")
    assert (summary.nodes, summary.upload.nbytes, summary.download.nbytes) == (6, 768, 768)
    assert [kernel.dispatches for kernel in summary.kernels] == [2]
    assert {buffer.name for buffer in summary.peak_buffers} <= {"mine", "inner"}
    assert 512 <= max(sample.buffers for sample in trace.memory) <= 768
    assert not [span for span in trace.spans if any(w in span.name for w in ("other", "outer", "resident"))]
    assert_whole(trace)


def test_leaving_does_not_wait_for_other_scopes(gpu):
    with gpu.scope() as mine, gpu.scope() as other:
        with mine.trace() as trace:
            stuck = request(other, "other", after=(gate := other.event()))
            own = request(mine, "mine")
        assert own.done() and not stuck.done()
        gate.set()
    assert nodes(trace) == of("mine")


@pytest.mark.anyio
async def test_many_at_once_inside_the_schedulers_own(gpu):
    traces = {}

    async def serve(number):
        async with gpu.scope(priority=number % 3) as scope, scope.trace() as traces[number]:
            for part in "ab":
                assert (await request(scope, f"{number}{part}", 64 * number) == ramp(64 * number, 1)).all()

    async with gpu.trace() as everything, anyio.create_task_group() as tasks:
        for number in range(1, 21):
            tasks.start_soon(serve, number)
    for number, trace in traces.items():
        assert nodes(trace) == of(f"{number}a", f"{number}b")
        assert trace.summary().upload.nbytes == trace.summary().download.nbytes == 512 * number
        assert_whole(trace)
    assert nodes(everything) == sorted(name for trace in traces.values() for name in nodes(trace))
    assert everything.summary().upload.nbytes == 512 * sum(traces)


def test_traces_of_one_scope_may_overlap_in_any_way(gpu):
    with gpu.scope() as scope, ExitStack() as first_block, ExitStack() as second_block:
        first = first_block.enter_context(scope.trace())
        request(scope, "a")
        second = second_block.enter_context(scope.trace())
        request(scope, "b")
        first_block.close()
        request(scope, "c")
    assert (nodes(first), nodes(second)) == (of("a", "b"), of("b", "c"))


def test_it_has_the_scopes_streams_tiles_and_runs(gpu):
    with gpu.scope() as scope, scope.trace() as trace:
        list(scope.map(request, "ab"))
        scope.map_tiles(lambda tile, x: doubled(tile, x, name="tile"), ramp(64 * 30), chunks=64).result(
            PATIENCE
        )
        scope.run(chunk_graph(1), {"x0": ramp(KiB)})
        list(gpu.map(request, "xy"))
    kernels = sorted(span.name for span in of_kind(trace, "compute"))
    assert kernels == ["a add", "add 0", "b add", *["tile"] * 30]
    assert_whole(trace)


def test_it_has_all_the_tiles_of_a_call_that_it_waits_for(gpu):
    with gpu.scope() as scope, scope.trace() as trace:
        tiles = scope.map_tiles(doubled, ramp(64 * 200), chunks=64)
    assert tiles.done()
    assert len(of_kind(trace, "compute")) == 200


def test_per_kernel_leaves_the_kernels_of_other_scopes_together(gpu):
    x, y = gpu.upload(ramp(64)), gpu.upload(ramp(64))
    bump(gpu, x).result(PATIENCE)
    graph = tg.Graph()
    for _ in range(10):
        bump(graph, graph.input("x", 64, "f4"))
    with (
        gpu.scope() as mine,
        gpu.scope() as other,
        other.trace() as together,
        mine.trace(per_kernel=True) as apart,
    ):
        other.run(graph, {"x": y})
        mine.run(graph, {"x": x})
        other.run(graph, {"x": y})
    assert [span.timing for span in of_kind(apart, "compute")] == ["device"] * 10
    assert len(of_kind(together, "submission")) < 10
    assert (read(gpu, x) == ramp(64, 11)).all() and (read(gpu, y) == ramp(64, 20)).all()


def test_a_spill_belongs_to_the_scope_that_needed_the_room():
    with tg.Scheduler(memory_limit="1MiB") as gpu, gpu.scope() as idle, gpu.scope() as busy:
        idle.fill(_kept := idle.buffer(500 * KiB, "u1"), 1).result(PATIENCE)
        with idle.trace() as of_idle, busy.trace() as of_busy:
            busy.fill(busy.buffer(500 * KiB, "u1"), 2)
    assert (of_idle.summary().spilled_bytes, of_busy.summary().spilled_bytes) == (0, 500 * KiB)
    assert_whole(of_busy)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("per_kernel", [False, True])
def test_every_verb_of_serving_can_be_summed_up_saved_and_drawn(tmp_path, per_kernel, devices):
    with tg.Scheduler([None] * devices) as gpu, gpu.scope() as scope, scope.trace(per_kernel) as trace:
        x = scope.upload(ramp(64))
        scope.wait_sync(PATIENCE)
        bump(scope, x, after=scope.event(), name="dropped")
        scope.cancel()
        scope.recover(x)
        scope.host(len, scope.gather([request(scope, "a"), scope.copy_out(x), scope.ping()]), name="last")
    assert "dropped" in named(trace, "dropped").error
    assert len(of_kind(trace, "recover")) == 1
    assert trace.summary().failed == 1 and "add_one" in str(trace.summary())
    assert_whole(trace)
    trace.save(tmp_path / "trace.json")
    assert "last" in {
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    if per_kernel and devices == 2:
        trace.save_picture(tmp_path / "trace.svg")
        assert "<svg" in (tmp_path / "trace.svg").read_text()


def test_the_critical_path_goes_through_a_gather(gpu):
    with gpu.scope() as scope, scope.trace() as trace:
        scope.host(len, scope.gather([request(scope, "a")]), name="last")
    assert [span.name for span in trace.summary().critical_path][-1] == "last"
    assert "a out" in [span.name for span in trace.summary().critical_path]


@pytest.mark.parametrize(
    "verb", [lambda s: None, lambda s: s.ping(), lambda s: s.gather([])], ids=["idle", "ping", "gather"]
)
def test_a_trace_with_next_to_nothing_in_it(gpu, tmp_path, verb):
    with gpu.scope() as scope, scope.trace() as trace:
        verb(scope)
        request(gpu, "other").result(PATIENCE)
    assert nodes(trace) == [] and trace.summary().upload.nbytes == 0 and str(trace.summary())
    trace.save(tmp_path / "trace.json")


def test_one_that_ends_with_an_error_leaves_the_others_whole(gpu):
    with gpu.scope() as good, good.trace() as kept:
        request(good, "a")
        with pytest.raises(tg.NodeError), gpu.scope() as bad, bad.trace() as cut:
            request(bad, "stuck", after=bad.event())
            bad.host(explode, name="culprit").result(PATIENCE)
        request(good, "b")
    assert "boom" in named(cut, "culprit").error
    assert nodes(kept) == of("a", "b") and not kept.summary().failed


class Name(str):
    """A node keeps its name, so this shows whether the node is alive."""


def test_nothing_of_it_is_kept_while_another_goes_on(gpu):
    references = []
    with gpu.scope() as lasting, lasting.trace():
        for _ in range(10):
            with gpu.scope() as scope, scope.trace() as trace:
                bump(scope, scope.upload(ramp(4)), name=(name := Name("add")))
            references += [weakref.ref(trace), weakref.ref(name)]
        del scope, trace, name
        read(gpu, gpu.upload(ramp(4)))
        assert eventually(lambda: [gc.collect(), *(each() for each in references)][1:] == [None] * 20)
