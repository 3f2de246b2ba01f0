"""Inputs that plain wgpu answers with wrong numbers or a dead process."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from tests.api.support import PATIENCE, MiB, bump, doubled, evaluate, kernel, next_line, out, ramp, read
from tests.kernels import add_one, double, scale

words = kernel("out[i] = a[i];", out(), "<storage> a: array<u32>", size=1)
length = kernel("out[0] = arrayLength(&a);", out(), "<storage> a: array<f32>", size=1)


def test_each_copy_into_one_buffer_reaches_its_own_kernel(gpu):
    x, results = gpu.buffer(1, "f4"), []
    for value in (1, 2, 3):
        gpu.copy_in(x, [value])
        results.append(doubled(gpu, x))
    assert [read(gpu, y)[0] for y in results] == [2, 4, 6]


@pytest.mark.parametrize("count", [25, 2500])
def test_each_dispatch_sees_its_own_uniform(scheduler, count):
    store = kernel("out[n] = n * n;", out(), "<uniform> n: u32", size=1)
    squares, gate = scheduler.buffer(count, "u4"), scheduler.event()
    for n in range(count):
        scheduler.compute(store(out=squares, n=n), threads=1, after=gate)
    gate.set()
    assert_array_equal(read(scheduler, squares), np.arange(count) ** 2)


def test_each_dispatch_sees_its_own_uniform_buffer(gpu):
    x, by = gpu.upload(ramp(4)), gpu.buffer((), "f4")
    for factor in (2, 3, 5):
        gpu.copy_in(by, factor)
        gpu.compute(scale(data=x, by=by), threads=4)
    assert_array_equal(read(gpu, x), ramp(4) * 30)


def test_an_input_is_freed_in_the_batch_that_uses_it(gpu):
    gate, x = gpu.event(), gpu.buffer(100, "f4")
    gpu.copy_in(x, ramp(100), after=gate)
    y = doubled(gpu, x)
    gpu.free(x)
    gpu.upload(np.full(100, -1, "f4"))
    result = gpu.copy_out(y)
    gate.set()
    assert_array_equal(result.result(), 2 * ramp(100))


def test_a_readback_after_one_that_timed_out(gpu):
    x, gate = gpu.upload(ramp(MiB)), gpu.event()
    first = gpu.copy_out(x, after=gate)
    with pytest.raises(TimeoutError):
        first.result(0)
    gate.set()
    assert_array_equal(read(gpu, x), ramp(MiB))
    assert_array_equal(first.result(), ramp(MiB))


@pytest.mark.parametrize("count", [1, 1000, MiB])
def test_a_borrowed_array_refilled_too_early(scheduler, count):
    host, gate = np.zeros(count, "f4"), scheduler.event()
    copied = scheduler.copy_in(scheduler.buffer(count, "f4"), host, after=gate)
    host[:] = 1
    gate.set()
    with pytest.raises(tg.NodeError, match="copy=True"):
        copied.result()


def test_a_refilled_array_is_right_with_copy_true(gpu):
    host, gate = np.zeros(1000, "f4"), gpu.event()
    buffers = [gpu.buffer(1000, "f4") for _ in range(5)]
    for value, x in enumerate(buffers):
        host[:] = value
        gpu.copy_in(x, host, copy=True, after=gate)
    host[:] = -1
    gate.set()
    assert [set(read(gpu, x)) for x in buffers] == [{value} for value in range(5)]


@pytest.mark.parametrize("copy", [False, True])
def test_chunks_go_round_in_place_with_no_wait(gpu, copy):
    data = ramp(200_000)
    for _ in range(4):
        for chunk in np.array_split(data, 5):
            x = gpu.upload(chunk, copy=copy)
            bump(gpu, x)
            gpu.copy_out(x, chunk)
    gpu.wait_sync()
    assert_array_equal(data, ramp(200_000) + 4)


def test_a_reader_does_not_wait_for_a_gated_reader(gpu):
    x, gate = gpu.upload(ramp(8)), gpu.event()
    first = gpu.copy_out(doubled(gpu, x, after=gate))
    assert_array_equal(read(gpu, doubled(gpu, x)), 2 * ramp(8))
    assert not first.done()
    gate.set()
    assert_array_equal(first.result(), 2 * ramp(8))


@pytest.mark.parametrize("dtype", ["float64", "int32", "uint32", "float16", "uint8", "bool"])
def test_data_of_another_type_than_its_binding(scheduler, dtype):
    x, y = scheduler.upload(np.array([1, 2, 3, 4], dtype)), scheduler.buffer(4, "f4")
    with pytest.raises(tg.UsageError, match=f"'a'.*f32.*{dtype}"):
        double(a=x, b=y)


@pytest.mark.parametrize("five", [5, 5.0, np.int64(5), np.float64(5), np.array(5)], ids=repr)
def test_a_number_converts_for_a_float_parameter(scheduler, five):
    echo = kernel("out[0] = p;", out("f32"), "<uniform> p: f32", size=1)
    assert evaluate(scheduler, echo, dtype="f4", p=five) == [5.0]


@pytest.mark.parametrize(
    ("type", "value"),
    [("u32", -1), ("u32", 2**32), ("u32", 1.5), ("i32", 2**31), ("f32", 1e40), ("f32", "5")],
)
def test_a_number_that_does_not_fit_its_parameter(type, value):
    with pytest.raises(tg.UsageError, match=f"'p'.*{type}"):
        kernel("let x = p;", f"<uniform> p: {type}")(p=value)


AWKWARD = {
    "uint8 5x5": np.arange(25, dtype="u1").reshape(5, 5),
    "uint16 of 3": np.array([1, 2, 65535], "u2"),
    "bool": np.array([True, False, True]),
    "0-d": np.array(2.5),
    "0-d byte": np.array(7, "i1"),
    "empty": np.zeros((3, 0, 2), "i2"),
    "transposed": ramp(12).reshape(3, 4).T,
    "every second": ramp(11)[::2],
    "reversed": ramp(7)[::-1],
    "broadcast": np.broadcast_to(ramp(3), (5, 3)),
    "big-endian": ramp(5).astype(">f4"),
    "complex": ramp(3) * 1j,
}


@pytest.mark.parametrize("array", AWKWARD.values(), ids=AWKWARD)
def test_awkward_arrays_come_back_the_same(gpu, array):
    assert_array_equal(read(gpu, gpu.upload(array)), array.astype(array.dtype.newbyteorder("=")), strict=True)


def test_memory_maps_in_and_out(gpu, tmp_path):
    np.save(tmp_path / "in.npy", ramp(100_000))
    target = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "f4", (100_000,))
    y = doubled(gpu, gpu.upload(np.load(tmp_path / "in.npy", mmap_mode="r")))
    assert gpu.copy_out(y, target).result() is target
    assert_array_equal(np.load(tmp_path / "out.npy"), 2 * ramp(100_000))


@pytest.mark.parametrize(
    ("array", "expected"),
    [(np.array([1, 2, 3, 4, 5], "u1"), [0x04030201, 5]), (np.array([1, 2, 3], "u2"), [0x00020001, 3])],
)
def test_narrow_data_is_packed_into_words_padded_with_zeros(gpu, array, expected):
    gpu.free(gpu.upload(np.full(8, 255, "u1"))).result()
    assert evaluate(gpu, words, 2, a=gpu.upload(array)) == expected


@pytest.mark.parametrize("verb", ["copy_in", "fill", "copy"])
def test_overwriting_a_buffer_zeroes_the_padding_that_a_kernel_wrote(scheduler, verb):
    x, ones = scheduler.buffer(5, "u1"), np.ones(5, "u1")
    scheduler.compute(kernel("out[i] = 0xffffffffu;", out(), size=1)(out=x), threads=2)
    if verb == "copy":
        scheduler.copy(scheduler.upload(ones), x)
    else:
        getattr(scheduler, verb)(x, ones if verb == "copy_in" else 1)
    assert evaluate(scheduler, words, 2, a=x) == [0x01010101, 1]


@pytest.mark.parametrize("shape", [(0,), (0, 3), (4, 0)])
def test_an_empty_array_goes_through_a_kernel(gpu, shape):
    empty = np.zeros(shape, "f4")
    assert_array_equal(read(gpu, doubled(gpu, gpu.upload(empty))), empty, strict=True)


def test_rows_of_three_bound_to_vec3f(scheduler):
    first = kernel("out[i] = a[i].x;", out("f32"), "<storage> a: array<vec3f>", size=1)
    rows = ramp(12).reshape(4, 3)
    with pytest.raises(tg.UsageError, match=r"stride of 16.*pad the data to shape \(n, 4\)"):
        evaluate(scheduler, first, 4, "f4", a=scheduler.upload(rows))
    padded = scheduler.upload(np.pad(rows, [(0, 0), (0, 1)]))
    assert evaluate(scheduler, first, 4, "f4", a=padded) == [0, 3, 6, 9]


def test_records_shorter_than_their_struct(scheduler):
    prelude = "struct Body { position: vec4f, mass: f32 }"
    masses = kernel("out[i] = a[i].mass;", out("f32"), "<storage> a: array<Body>", prelude=prelude, size=1)
    tight = np.zeros(20, [("position", "f4", 4), ("mass", "f4")])
    tight["mass"] = ramp(20)
    with pytest.raises(tg.UsageError, match=r"32.*20.*\.dtype"):
        evaluate(scheduler, masses, 20, "f4", a=scheduler.upload(tight))
    right = scheduler.upload(tight.astype(masses.bindings["a"].dtype))
    assert evaluate(scheduler, masses, 20, "f4", a=right) == list(range(20))


@pytest.mark.parametrize("value", [{"size": (640, 480), "n": 7}, (7, [640, 480])], ids=["dict", "tuple"])
def test_a_uniform_with_padding_between_its_members(scheduler, value):
    body = "out[0] = p.n; out[1] = p.size.x; out[2] = p.size.y;"
    members = kernel(body, out(), "<uniform> p: P", prelude="struct P { n: u32, size: vec2u }")
    assert evaluate(scheduler, members, 3, p=value) == [7, 640, 480]


@pytest.mark.parametrize("count", [10, 255, 256])
def test_recycled_memory_has_the_new_length_and_zeros(gpu, count):
    gpu.free(gpu.upload(ramp(256, 1))).result()
    x = gpu.buffer(count, "f4")
    assert evaluate(gpu, length, a=x) == [count]
    assert not read(gpu, x).any()


def test_one_buffer_as_input_and_output(scheduler):
    x = scheduler.buffer(256, "f4")
    for a, b in [(x, x), (x[:64], x[64:128])]:
        with pytest.raises(tg.UsageError, match=r"same buffer as 'a' and as 'b'"):
            double(a=a, b=b)


def test_an_unused_binding_may_be_given_or_left_out(scheduler):
    seven = kernel("out[i] = 7u;", out(), "<storage> spare: array<f32>")
    assert evaluate(scheduler, seven) == evaluate(scheduler, seven, spare=scheduler.buffer(1, "f4")) == [7]


def test_one_thread_more_than_an_axis_holds(scheduler):
    most = scheduler.devices[0].limits["max-compute-workgroups-per-dimension"]
    x = scheduler.buffer(4, "f4")
    bump(scheduler, x)
    scheduler.compute(add_one(data=x), threads=most * 64 + 1)
    assert read(scheduler, x).tolist() == [2] * 4


def test_more_workgroup_memory_than_the_device_has(scheduler):
    most = scheduler.devices[0].limits["max-compute-workgroup-storage-size"]
    prelude = f"var<workgroup> tile: array<u32, {most // 2}>;"
    with pytest.raises(tg.ShaderError, match=f"{2 * most} bytes of workgroup memory.*{most}"):
        evaluate(scheduler, kernel("out[i] = tile[i];", out(), prelude=prelude))


def test_elements_three_to_six_are_copied_and_bound(gpu):
    x = gpu.upload(ramp(10))
    assert read(gpu, x[3:6]).tolist() == [3, 4, 5]
    bump(gpu, x[3:6])
    assert read(gpu, x).tolist() == [0, 1, 2, 4, 5, 6, 6, 7, 8, 9]


def test_copies_that_are_never_read_take_bounded_memory(scheduler):
    data, x = ramp(MiB // 4), scheduler.buffer(MiB // 4, "f4")
    for _ in range(1000):
        scheduler.copy_in(x, data)
    scheduler.wait_sync(PATIENCE)
    assert scheduler.stats().peak_device_bytes < 160 * MiB
    assert_array_equal(read(scheduler, x), data)


def test_memory_names_what_a_notebook_has_pinned(scheduler):
    line = next_line()
    history = [scheduler.buffer(16 * MiB, "u1", name=f"cell {n}") for n in range(5)]
    for x in history:
        scheduler.fill(x, 0).result()
    live = [(each.name, each.nbytes, each.declared_at) for each in scheduler.memory()]
    assert live == [(f"cell {n}", 16 * MiB, line) for n in range(5)]
    for x in history:
        scheduler.free(x).result()
    assert not scheduler.memory()
