import pickle
import re

import numpy as np
import pytest

import taskgraph as tg
from taskgraph import ops
from tests.ops.support import any_bits, assert_holds, dtypes, placed, skip_without_arithmetic, summable

axpy = ops.elementwise("y = a * x + y")
COUNTING = np.arange(6, dtype="f4")


@dtypes("i1", "u8", "f2", "f4")
def test_statements_run_on_any_shape_and_view(gpu, rng, bindings, dtype):
    skip_without_arithmetic(gpu, dtype)
    f = ops.elementwise("y = (a & x) != y") if dtype == "?" else axpy
    for shape in [(), (0,), (2, 0), (1,), (7,), (1025,), (3, 5, 7), (191, 193)]:
        a, b = summable(rng, shape, dtype), summable(rng, shape, dtype)
        x, y = placed(gpu, rng, a), placed(gpu, rng, b)
        around = gpu.copy_out(y.base or y)
        f(gpu, y=y, x=x, a=True if dtype == "?" else 2)
        with np.errstate(over="ignore"):
            assert_holds(gpu, y, a != b if dtype == "?" else 2 * a + b)
        assert_holds(gpu, x, a)
        gpu.copy_in(y, b)
        assert_holds(gpu, y.base or y, around.result())


def test_several_statements_give_several_outputs(gpu, rng):
    f = ops.elementwise("""
        let double = 2 * level;  // x = 0 is no assignment here
        var total = 0;
        for (var i = 0; i < 3; i++) { total += double; }
        is_large = x >= limit;
        if is_large { level = total >> shift; } else if x == 0 { return; }
        count++""")
    x, level = rng.integers(-2, 3, 1003).astype("f4"), any_bits(rng, 1003, "i2")
    given = {"x": x, "level": level, "is_large": np.ones(1003, bool), "count": np.full(1003, 7, "u1")}
    buffers = {name: gpu.upload(array) for name, array in given.items()}
    f(gpu, **buffers, limit=1, shift=3)
    assert_holds(gpu, buffers["is_large"], x >= 1)
    assert_holds(gpu, buffers["level"], np.where(x >= 1, (6 * level.astype("i4") >> 3).astype("i2"), level))
    assert_holds(gpu, buffers["count"], given["count"] + (x != 0))


def test_only_assigned_names_are_written():
    graph = tg.Graph()
    buffers = {name: graph.input(name, 4, "f4") for name in "abcde"}
    ops.elementwise("if a == b && a <= c { d -= 1; } let p = &e; *p = vec2(a, b).x")(graph, **buffers)
    assert set(graph.compile().written_inputs) == {"d", "e"}


def test_variables_may_have_reserved_names_and_those_of_functions(gpu):
    f = ops.elementwise("let filter = vec2(x, min); target = min(filter.x, filter.y) + scope + self * main")
    target, x = gpu.buffer(6, "f4"), gpu.upload(COUNTING)
    f(gpu, target=target, x=x, min=3, scope=0.5, self=x, main=2)
    assert_holds(gpu, target, np.minimum(COUNTING, 3) + 0.5 + 2 * COUNTING)


def test_a_new_number_or_shape_compiles_nothing(gpu):
    axpy(gpu, y=gpu.buffer(5, "f4"), x=gpu.buffer(5, "f4"), a=1.5).result()
    before = gpu.stats().cache_misses
    for length, a in enumerate(
        [2, -0.5, np.float32(3), np.float64(4), np.int64(5), np.array(6.0), np.inf], 1
    ):
        y = gpu.buffer(length, "f4")
        ops.elementwise("y = a * x + y")(gpu, a=a, x=gpu.upload(np.ones(length, "f4")), y=y)
        assert_holds(gpu, y, np.full(length, a, "f4"))
    assert gpu.stats().cache_misses == before


def test_a_plain_number_takes_the_type_of_the_buffers_beside_it(gpu):
    y, n = gpu.buffer(6, "f4"), gpu.upload(np.arange(6, dtype="i4") + 2**30)
    f = ops.elementwise("y = a * f32(n - big) + f32(mask & 6u) + select(0.0, b, is_on)")
    f(gpu, y=y, n=n, a=2, big=2**30 + 1, mask=np.uint32(2**32 - 1), b=1, is_on=True)
    assert_holds(gpu, y, 2 * (COUNTING - 1) + 7)


@pytest.mark.parametrize(
    ("text", "dtype", "x", "a", "y"),
    [
        ("y = f16(f32(x) * f32(a))", "f2", 60000, 1e-8, 6e-4),
        ("y = i64(f64(x) * f64(a))", "i8", 2**40, 0.1, 2**40 // 10),
        ("y = i64(f64(x) * a)", "i8", 2**40, 0.1, 2**40 // 10),
        ("y = i32(f32(x) / a * 4)", "i4", 3, np.longlong(2), 6),
    ],
)
def test_a_plain_number_takes_the_type_of_a_conversion_to_float(gpu, text, dtype, x, a, y):
    for needed in (dtype, "f8") if "f64" in text else (dtype,):
        skip_without_arithmetic(gpu, needed)
    result = gpu.buffer(1, dtype)
    ops.elementwise(text)(gpu, y=result, x=gpu.upload(np.array([x], dtype)), a=a)
    np.testing.assert_allclose(gpu.copy_out(result).result(), [y], rtol=1e-3 if dtype == "f2" else 0)


@pytest.mark.parametrize(
    "text",
    [
        "y = x // x is kept",
        "y = x; // 2",
        "y = x\n// 2",
        "y = x // 2 would halve",
        "y = x //",
        "y = x // ...",
    ],
)
def test_a_comment_is_not_taken_for_a_division(text):
    ops.elementwise(text)


def test_a_buffer_of_one_element_is_broadcast(gpu, rng, bindings):
    values = summable(rng, (100, 101), "f4")
    for a in (gpu.upload(np.float32(3)), gpu.upload(COUNTING)[3:4].reshape(1, 1, 1)):
        y = gpu.buffer(values.shape, "f4")
        axpy(gpu, y=y, x=gpu.upload(values), a=a)
        assert_holds(gpu, y, 3 * values)


@pytest.mark.parametrize(
    ("y", "x", "a"),
    [
        np.s_[..., ..., 2],
        np.s_[0, 1, 2],
        np.s_[1:, :-1, 2],
        np.s_[:-1, 1:, 2],
        (np.s_[:, 1:], np.s_[:, :-1], 2),
        (..., ..., (1, 5)),
    ],
)
def test_aliased_arguments_give_numpys_answer(gpu, rng, bindings, y, x, a):
    values = rng.integers(1, 9, (3, 5000)).astype("f4")
    buffer = gpu.upload(values, copy=True)
    views = {"y": buffer if y is ... else buffer[y], "x": buffer if x is ... else buffer[x]}
    axpy(gpu, **views, a=a if a == 2 else buffer[a])
    values[y] = (a if a == 2 else values[a]) * values[x] + values[y]
    assert_holds(gpu, buffer, values)


def test_two_outputs_may_share_a_buffer(gpu):
    rows = gpu.upload(COUNTING.reshape(2, 3))
    ops.elementwise("let kept = a; a = b; b = kept")(gpu, a=rows[0], b=rows[1])
    assert_holds(gpu, rows, COUNTING.reshape(2, 3)[::-1])


def test_it_pickles_also_after_use(gpu):
    y = gpu.upload(COUNTING)
    axpy(gpu, y=y, x=y, a=1)
    pickle.loads(pickle.dumps(axpy))(gpu, y=y, x=y, a=1)
    assert_holds(gpu, y, 4 * COUNTING)


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        ("y = x + z", {}, "'z' has no value"),
        ("y = x", {"z": 1}, "'z' is not one of its variables"),
        ("y == x", {}, "assigns to nothing"),
        ("let z = y + x; var w = z; w = 1", {}, "assigns to none of its arguments"),
        ("y = x", {"y": 1}, "'y' is assigned to, so it must be a Buffer"),
        ("y = x", {"x": COUNTING}, "upload()"),
        ("y = x", {"x": 1j}, "a Buffer or a real number"),
        ("y = x", {"x": 1e39}, "out of range for f32"),
        ("y = x", {"y": (3, "u4"), "x": -1}, "out of range for u32"),
        ("y = f32(x + i32(k))", {"x": (3, "i4"), "k": 2**24 + 1}, "might be rounded in f32"),
        ("y = x", {"x": (4, "f4")}, "'y' is (3,), 'x' is (4,)"),
        ("y = x", {"y": (1, "f4")}, "one element if they are only read"),
        ("y = x", {"x": (3, "c8")}, "'x' holds complex64"),
        ("var y = x; y += 1", {}, "'y' is an argument, so no let, var or const may hide it"),
        ("let x = 2.0; y = x", {}, "'x' is an argument"),
        ("y = x // 2", {}, "starts a comment"),
        ("y = (x + 1)//abs(x) - 1e3; y += z", {}, "starts a comment"),
        ("y = (x", {}, "lacks a ')'"),
        ("y = x; }", {}, "closes nothing"),
        ("y = x +* / 2", {}, "    y = x +* / 2\n             ^"),
        ("y = sine(x)", {}, "sine"),
        ("y = x", {"x": (3, "i4")}, "where y is f32, x is i32"),
    ],
)
def test_a_mistake_quotes_the_statements_and_declares_nothing(gpu, text, changes, message):
    given = {"y": (3, "f4"), "x": (3, "f4")} | changes
    for name, value in given.items():
        if isinstance(value, tuple):
            given[name] = gpu.buffer(2 * value[0], value[1])[
                ::2
            ]  # with gaps, so that copies would come first
    with gpu.trace() as trace, pytest.raises(tg.UsageError, match=re.escape(message)) as caught:
        ops.elementwise(text)(gpu, **given)
    assert text in str(caught.value) and "tg_" not in str(caught.value)
    assert not trace.spans
