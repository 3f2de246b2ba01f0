"""Each mistake raises at the call, says what to do, and declares nothing."""

import numpy as np
import pytest

import taskgraph as tg
from tests.kernels import add_one, double, scale
from tests.plan.support import RAMP, MiB, N, axpy_graph, chunks_graph, run

VALID = {"x": RAMP, "y": RAMP, "a": 1}
A, SUM = tg.Graph().input("a"), tg.Graph().output("sum")

# Each gets axpy_graph() and one of its buffers.
DECLARING = {
    "empty-name": (lambda g, x: g.input(""), "named by a str"),
    "numbered-output": (lambda g, x: g.output(0), "named by a str"),
    "shape-alone": (lambda g, x: g.input("z", N), "both a shape and a dtype"),
    "shape-dropped": (lambda g, x: g.input("y"), "both with a shape and without"),
    "shape-changed": (lambda g, x: g.input("y", 2, "f4"), "must be equal"),
    "upload-input": (lambda g, x: g.upload(g.input("x")), "cannot know an input's shape"),
    "shapeless-buffer": (lambda g, x: g.fill(g.input("x"), 0), "give the input a shape"),
    "output-twice": (lambda g, x: g.copy_out(x, g.output("sum")), "written twice"),
    "output-to-host": (lambda g, x: g.host(print, g.output("sum")), "a target for copy_out"),
    "buffer-to-host": (lambda g, x: g.host(print, x), "cannot use a graph's buffer"),
    "input-in-a-list": (lambda g, x: g.host(print, [g.input("x")]), "by itself"),
    "output-as-source": (lambda g, x: g.copy_in(x, g.output("sum")), "Output"),
    "input-as-target": (lambda g, x: g.copy_out(x, g.input("x")), "Input"),
    "free-input": (lambda g, x: g.free(g.input("y", N, "f4")), "cannot free it"),
    "foreign-input": (lambda g, x: g.copy_in(x, tg.Graph().input("x")), "another graph"),
    "foreign-output": (lambda g, x: g.copy_out(x, tg.Graph().output("z")), "another graph"),
    "foreign-buffer": (lambda g, x: g.fill(tg.Graph().buffer(N, "f4"), 0), "not this graph's"),
    "foreign-step": (lambda g, x: g.fill(x, 0, after=tg.Graph().host(print)), "another scheduler or graph"),
    "foreign-parameter": (
        lambda g, x: g.compute(scale(data=x, by=tg.Graph().input("a")), threads=N),
        "another graph",
    ),
    "waiting-for-a-step": (lambda g, x: tg.Graph().host(print).result(), "only records"),
    "part-is-no-graph": (lambda g, x: g.run(add_one), "Graph or a Plan"),
    "part-given-an-array": (lambda g, x: g.run(chunks_graph(1), RAMP), "maps names to values"),
    "part-lacks-input": (lambda g, x: g.run(chunks_graph(1)), "needs a value for the input 'x0'"),
    "part-repeats-output": (lambda g, x: g.run(axpy_graph(), VALID), "written twice"),
    "one-bare-profile": (lambda g, x: g.compile(devices=tg.Profile()), "a list with a Profile"),
    "no-profiles": (lambda g, x: g.compile(devices=[]), "a list with a Profile"),
    "unreadable-limit": (lambda g, x: g.compile(memory_limit="plenty"), "plenty"),
}

# Each gets the scheduler and axpy_graph().
RUNNING = {
    "no-graph": (lambda gpu, g: gpu.run(add_one), "Graph or a Plan"),
    "inputs-are-a-list": (lambda gpu, g: gpu.run(g, [RAMP]), "maps names to values"),
    "inputs-are-an-array": (lambda gpu, g: gpu.run(g, RAMP), "maps names to values"),
    "missing": (lambda gpu, g: gpu.run(g, {"x": RAMP, "y": RAMP}), "needs a value for the input 'a'"),
    "unknown-input": (lambda gpu, g: gpu.run(g, VALID | {"z": 1}), "no input 'z'"),
    "unknown-output": (lambda gpu, g: gpu.run(g, VALID, outputs={"z": RAMP}), "no output 'z'"),
    "shape": (lambda gpu, g: gpu.run(g, VALID | {"x": RAMP[:3]}), "input 'x'"),
    "dtype": (lambda gpu, g: gpu.run(g, VALID | {"y": np.zeros(N)}), "input 'y'.*float64"),
    "none": (lambda gpu, g: gpu.run(g, VALID | {"x": None}), "input 'x'"),
    "buffer-shape": (lambda gpu, g: gpu.run(g, VALID | {"y": gpu.buffer(3, "f4")}), "input 'y'.*equal"),
    "parameter": (lambda gpu, g: gpu.run(g, VALID | {"a": "two"}), "input 'a'"),
    "buffer-parameter": (lambda gpu, g: gpu.run(g, VALID | {"a": gpu.buffer(1, "f4")}), "stands for a value"),
    "read-only-output": (lambda gpu, g: gpu.run(g, VALID, outputs={"sum": RAMP}), "output 'sum'.*read-only"),
    "graphs-buffer": (lambda gpu, g: gpu.run(g, VALID | {"y": g.buffer(N, "f4")}), "another scheduler"),
    "placeholder": (lambda gpu, g: gpu.run(g, VALID | {"x": A}), "only in that graph"),
    "placeholder-parameter": (lambda gpu, g: gpu.run(g, VALID | {"a": A}), "only in that graph"),
    "placeholder-output": (lambda gpu, g: gpu.run(g, VALID, outputs={"sum": SUM}), "only in that graph"),
    "eager-input": (lambda gpu, g: gpu.compute(add_one(data=g.input("x")), threads=N), "another scheduler"),
}


@pytest.fixture(scope="module")
def gpu():
    with tg.Scheduler() as scheduler:
        yield scheduler


@pytest.mark.parametrize("case", DECLARING)
def test_a_mistake_in_a_graph(case):
    (mistake, message), g = DECLARING[case], axpy_graph()
    with pytest.raises(tg.UsageError, match=message):
        mistake(g, g.buffer(N, "f4"))
    assert repr(g) == repr(axpy_graph())


@pytest.mark.parametrize("case", RUNNING)
@pytest.mark.parametrize("valid_runs", [0, 1])
def test_a_mistake_in_a_run(gpu, case, valid_runs):
    """A plan remembers what it was checked with, which must not let a later mistake through."""
    (mistake, message), g = RUNNING[case], axpy_graph()
    for _ in range(valid_runs):
        run(gpu, g, VALID)
    before = gpu.stats().kernels_executed
    with pytest.raises(tg.UsageError, match=message):
        mistake(gpu, g)
    assert (run(gpu, g, VALID)["sum"] == 2 * RAMP).all()
    assert gpu.stats().kernels_executed == before + 1


def test_shapeless_inputs_must_suit_their_bindings(gpu):
    g = tg.Graph()
    g.compute(double(a=g.input("a"), b=g.input("b")), threads=N)
    with pytest.raises(tg.UsageError, match="input 'a'"):
        gpu.run(g, {"a": np.zeros(N, "i4"), "b": RAMP})
    with pytest.raises(tg.UsageError, match="the same buffer"):
        gpu.run(g, dict.fromkeys("ab", gpu.buffer(N, "f4")))


def test_a_step_is_no_input_for_a_part():
    part, g = tg.Graph(), tg.Graph()
    part.host(print, part.input("x"))
    with pytest.raises(tg.UsageError, match="after="):
        g.run(part, {"x": g.host(print)})


def test_a_use_after_a_free():
    g = tg.Graph()
    g.free(x := g.buffer(N, "f4"))
    with pytest.raises(tg.UsageError, match=r"was freed at .*test_misuse\.py"):
        g.fill(x, 0)


def test_a_node_larger_than_the_limit():
    with pytest.raises(tg.MemoryLimitError, match=r"chunk 0.*raise memory_limit"):
        chunks_graph(1, 4 * MiB).compile(memory_limit="8MiB")


ROOMY = 150_000  # elements, of which a limit of 1 MiB holds one buffer and not two
read_both = tg.Kernel("""
    @group(0) @binding(0) var<storage, read> a: array<f32>;
    @group(0) @binding(1) var<storage, read> b: array<f32>;
    @group(0) @binding(2) var<storage, read_write> sum: f32;
    @compute @workgroup_size(1) fn main() { sum = a[0] + b[0]; }""")


@pytest.mark.parametrize("later", ["a buffer to copy in", "a buffer to copy out to", "two buffers for one"])
def test_a_run_that_cannot_fit_is_refused_after_one_that_did(later):
    graph, ones = tg.Graph(), np.ones(ROOMY, "f4")
    graph.copy_in(x := graph.buffer(ROOMY, "f4"), graph.input("x"))
    graph.copy_out(x, graph.output("y"))
    a, b = (graph.input(name, ROOMY, "f4") for name in "ab")
    graph.compute(read_both(a=a, b=b, sum=graph.buffer((), "f4")), threads=1)
    plan = graph.compile()
    with tg.Scheduler(memory_limit=MiB) as gpu:
        one, other = gpu.upload(ones), gpu.upload(2 * ones)
        valid = {"x": ones, "a": one, "b": one}
        assert (gpu.run(plan, valid).result()["y"] == 1).all()
        inputs, outputs = {
            "a buffer to copy in": (valid | {"x": other}, {}),
            "a buffer to copy out to": (valid, {"y": other}),
            "two buffers for one": (valid | {"b": other}, {}),
        }[later]
        with pytest.raises(tg.MemoryLimitError):
            gpu.run(plan, inputs, outputs=outputs)
        assert (gpu.copy_out(other).result() == 2).all()
