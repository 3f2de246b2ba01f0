"""Kernels as their users see them: parameters, grids, features and indirect dispatch."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from tests.api.support import evaluate, explode, kernel, out, ramp, read
from tests.kernels import add_one, double, scale
from tests.wgsl.random_types import fill_record, random_case

count_threads = kernel("atomicAdd(&out[0], 1u);", out("atomic<u32>"), size="4, 2, 1")


def threads_run(gpu, **grid):
    total = gpu.buffer(1, "u4")
    gpu.compute(count_threads(out=total), **grid)
    return read(gpu, total)[0]


def test_a_kernel_describes_itself_and_pickles(scheduler, tmp_path):
    path = tmp_path / "two.wgsl"
    path.write_text("""
        override width: u32 = 8; override value: u32;
        @binding(3) @group(2) var<storage, read_write> out: array<u32>;
        @group(0) @binding(0) var<storage> spare: array<u32>;
        @compute @workgroup_size(width, 2) fn first() { out[0] = value; }
        @compute @workgroup_size(1) fn second() { out[0] = spare[0]; }""")
    pickled = pickle.dumps(tg.Kernel(path, entry_point="first", constants={"width": 4, "value": 9}))
    path.unlink()
    first = pickle.loads(pickled)
    assert first.workgroup_size == (4, 2, 1)
    described = {name: (b.group, b.binding, b.writes, b.used) for name, b in first.bindings.items()}
    assert described == {"out": (2, 3, True, True), "spare": (0, 0, False, False)}
    assert evaluate(scheduler, first) == [9]


def test_kernels_that_differ_only_in_constants_are_not_confused(scheduler):
    kernels = [kernel("out[i] = n;", out(), prelude="override n: u32;", constants={"n": n}) for n in (1, 2)]
    assert [evaluate(scheduler, each) for each in kernels] == [[1], [2]]


def test_bad_shaders_do_not_disturb_work_under_way(scheduler):
    x = scheduler.buffer(4, "f4")
    for n in range(100):
        for _ in range(10):
            scheduler.compute(add_one(data=x), threads=4)
            scheduler.copy_out(x)
        with pytest.raises(tg.ShaderError, match="is not valid"):
            evaluate(scheduler, kernel(f"out[0] = {n}.5f;", out()))
    assert read(scheduler, x).tolist() == [1000] * 4


def test_a_kernel_with_no_bindings(scheduler):
    scheduler.compute(kernel("")(), threads=1).result()
    assert scheduler.stats().kernels_executed == 1


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        ({"threads": 1}, 8),
        ({"threads": np.int64(5)}, 16),
        ({"threads": (5, 3, 2)}, 64),
        ({"threads": np.array([4, 2])}, 8),
        ({"threads": (7, 0)}, 0),
        ({"workgroups": 3}, 24),
        ({"workgroups": [2, 3, 4]}, 192),
    ],
    ids=str,
)
def test_threads_round_up_to_whole_workgroups(scheduler, grid, expected):
    assert threads_run(scheduler, **grid) == expected


def test_a_call_is_reusable_and_captures_its_parameters_by_value(scheduler):
    x, by = scheduler.upload(ramp(4)), np.array(2, "f4")
    call = scale(data=x, by=by)
    by[...] = 100
    for threads in (4, 64, 1):
        scheduler.compute(call, threads=threads)
    assert_array_equal(read(scheduler, x), 8 * ramp(4))


def test_a_matrix_is_given_by_columns(scheduler):
    product = kernel("out[i] = (m * vec2f(1, 10))[i];", out("f32"), "<uniform> m: mat2x3f", size=1)
    assert evaluate(scheduler, product, 3, "f4", m=[[1, 2, 3], [4, 5, 6]]) == [41, 52, 63]


def test_uniforms_of_the_largest_size_change_with_each_dispatch(scheduler):
    last = kernel("out[0] += table[4095].w;", out(), "<uniform> table: array<vec4u, 4096>", size=1)
    total = scheduler.buffer(1, "u4")
    for value in range(1, 6):
        scheduler.compute(last(out=total, table=np.full((4096, 4), value)), threads=1)
    assert read(scheduler, total) == 15


def test_values_buffers_and_immediates_over_several_groups(scheduler):
    mixed = tg.Kernel("""
        @group(3) @binding(7) var<uniform> a: u32;
        @group(3) @binding(2) var<uniform> b: u32;
        @group(1) @binding(0) var<uniform> c: u32;
        @group(3) @binding(4) var<storage, read_write> out: array<u32>;
        var<immediate> at: u32;
        @compute @workgroup_size(1) fn main() { out[at] = 100 * a + 10 * b + c; }""")
    results, two = scheduler.buffer(4, "u4"), scheduler.upload(np.uint32(2))
    for at in range(4):
        scheduler.compute(mixed(out=results, a=at, b=two, c=9 - at, at=at), threads=1)
    assert read(scheduler, results).tolist() == [29, 128, 227, 326]


@pytest.mark.parametrize("space", ["storage", "uniform", "immediate"])
@pytest.mark.parametrize("seed", range(100, 110))
def test_random_structs_reach_the_shader(scheduler, space, seed):
    case = random_case(seed, space, f16=seed % 2 == 1 and space != "immediate")
    reader = tg.Kernel(case.source)
    record = np.zeros((), reader.bindings["value"].dtype)
    fill_record(record, case.value)
    values = [] if space == "storage" else [case.value, record]
    values += [] if space == "immediate" else [scheduler.upload(record)]
    for value in values:
        words = scheduler.buffer(len(case.expected), "u4")
        scheduler.compute(reader(out=words, value=value), threads=1)
        assert_array_equal(read(scheduler, words), case.expected)


@pytest.mark.parametrize(
    ("type", "dtype", "values", "step"),
    [
        ("f16", "f2", [0.5, 1.5, -3], 0.25),
        ("f64", "f8", [1, 2, 3], 2.0**-40),
        ("i64", "i8", [-(2**62), 0, 2**53], 2**40 + 1),
        ("u64", "u8", [0, 1, 2**62], 2**63),
    ],
)
def test_types_that_need_a_feature(scheduler, type, dtype, values, step):
    variables = out(type), f"<storage> a: array<{type}>", f"<uniform> by: {type}"
    add = kernel("out[i] = a[i] + by;", *variables, prelude="enable f16;" * (type == "f16"), size=1)
    a = scheduler.upload(np.array(values, dtype))
    assert evaluate(scheduler, add, 3, dtype, a=a, by=step) == [value + step for value in values]


def test_subgroups(scheduler):
    sizes = evaluate(scheduler, kernel("out[i] = subgroupAdd(1u);", out(), size=128), 128)
    assert len(set(sizes)) == 1 and 128 % sizes[0] == 0


def test_a_struct_that_ends_in_a_runtime_array(scheduler):
    prelude = "struct List { offset: f32, items: array<vec2f> }"
    body = "out[i] = list.offset + list.items[arrayLength(&list.items) - 1].y;"
    last = kernel(body, out("f32"), "<storage> list: List", prelude=prelude)
    record = np.zeros((), last.bindings["list"].dtype_for(3))
    record["offset"], record["items"] = 100, ramp(6).reshape(3, 2)
    assert evaluate(scheduler, last, 1, "f4", list=scheduler.upload(record)) == [105]


def test_a_write_out_of_bounds_stays_inside_its_view(scheduler):
    x = scheduler.buffer(256, "u4")
    scheduler.compute(kernel("out[i] = 1u;", out())(out=x[64:128]), threads=1024)
    assert read(scheduler, x).tolist() == [0] * 64 + [1] * 64 + [0] * 128


def test_workgroups_from_a_buffer_that_a_kernel_wrote(gpu):
    counts, totals = gpu.upload(np.array([0, 0, 0], "u4")), []
    grow = kernel("out[i] += 1u;", out(), size=3)
    for _ in range(4):
        totals.append(gpu.buffer(1, "u4"))
        gpu.compute(count_threads(out=totals[-1]), workgroups=counts)
        gpu.compute(grow(out=counts), workgroups=1)
    assert [read(gpu, total)[0] for total in totals] == [0, 8, 64, 216]
    assert gpu.stats().total_data_transferred == 12 + 4 * 4


def test_workgroups_from_a_row_of_a_table(scheduler):
    table = scheduler.upload(np.array([[1, 1, 1], [2, 3, 1]], "u4"))
    assert threads_run(scheduler, workgroups=table[1]) == threads_run(scheduler, workgroups=table[1:]) == 48


def test_a_kernel_may_write_the_buffer_that_holds_its_workgroups(scheduler):
    counts = scheduler.upload(np.array([1, 1, 1], "u4"))
    for _ in range(2):
        scheduler.compute(count_threads(out=counts), workgroups=counts)
    assert read(scheduler, counts).tolist() == [81, 1, 1]


def test_too_many_workgroups_in_a_buffer_fail_only_that_node(scheduler):
    counts = scheduler.upload(np.array([2**20, 2**20, 1], "u4"))
    failed = scheduler.compute(add_one(data=scheduler.buffer(4, "f4")), workgroups=counts)
    assert threads_run(scheduler, workgroups=1) == 8
    with pytest.raises(tg.NodeError, match="limit is 4,294,836,225 workgroups"):
        failed.result()


def test_workgroups_from_a_spoiled_buffer(scheduler):
    counts = scheduler.buffer(3, "u4")
    scheduler.copy_in(counts, explode)
    with pytest.raises(tg.NodeError, match="boom"):
        threads_run(scheduler, workgroups=counts)


def test_a_refused_indirect_dispatch_declares_nothing(scheduler):
    counts = scheduler.buffer(3, "u4")
    with pytest.raises(tg.NodeError):
        scheduler.copy_in(counts, explode).result()
    with pytest.raises(tg.UsageError, match="is empty"):
        scheduler.compute(double(a=scheduler.buffer(0, "f4"), b=scheduler.buffer(4, "f4")), workgroups=counts)
    scheduler.wait_sync()
