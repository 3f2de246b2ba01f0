"""Each of `tg.ops` on elements that are already on the device, beside CuPy."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import taskgraph as tg
from benchmarks.harness import SOFTWARE, at_most_on_gpu, has, race, show
from taskgraph import ops
from taskgraph.units import format_seconds

SIDE = 512 if SOFTWARE else 8192
BINS, REPEATS = 256, 3


class Case(NamedTuple):
    name: str
    target: float
    ours: Callable[[], tg.Buffer]
    peer: Callable[[], Any]
    """Returns an array of CuPy's, or without that of NumPy's."""
    calls: int = 150
    """In a run: enough to last some 50 ms, so that its start and its wait count for little."""
    tolerance: float = 0


def run() -> None:
    xp = np
    if has("cupy"):
        import cupy as xp
    show("elements", f"{SIDE**2:,}")
    with tg.Scheduler() as gpu:
        for case in _cases(gpu, xp):
            found, wanted = xp.asarray(gpu.copy_out(case.ours()).result()), case.peer()
            assert found.shape == wanted.shape, case.name
            agree = xp.allclose(found, wanted, case.tolerance) if case.tolerance else (found == wanted).all()
            assert agree, case.name
            _compare(gpu, xp, case)


def _compare(gpu: tg.Scheduler, xp: Any, case: Case) -> None:
    sides = {case.name: (case.ours, gpu.wait_sync)}
    if xp is not np:
        sides["  CuPy"] = case.peer, xp.cuda.Device().synchronize
    calls = 1 if SOFTWARE else case.calls
    before = gpu.stats().total_execution_time
    times = race({name: _runner(*side, calls) for name, side in sides.items()}, repeats=REPEATS, per=calls)
    on_the_device = (gpu.stats().total_execution_time - before) / (calls * (REPEATS + 1))
    show("  taskgraph's time on the device", format_seconds(on_the_device))
    if xp is not np:
        at_most_on_gpu(
            f"  over CuPy, in runs of {calls} calls", times[case.name] / times["  CuPy"], case.target
        )
        labels = "  one call and its wait", "  CuPy, the same"
        race(
            {label: _runner(*side, 1) for label, side in zip(labels, sides.values(), strict=True)}, repeats=5
        )


def _runner(call: Callable[[], object], wait: Callable[[], object], calls: int) -> Callable[[], None]:
    def runner() -> None:
        for _ in range(calls):
            call()
        wait()

    return runner


def _cases(gpu: tg.Scheduler, xp: Any) -> Iterator[Case]:
    def on_both(array: Any) -> tuple[tg.Buffer, Any]:
        return gpu.upload(array.copy() if xp is np else array.get()), array

    rng = xp.random.default_rng(0)
    x, their_x = on_both(rng.random(SIDE**2, "f4"))
    y, their_y = on_both(rng.random(SIDE**2, "f4"))
    levels, their_levels = on_both(their_x * 300 - 20)
    words, their_words = on_both(rng.integers(0, 2**32, SIDE**2, "u4"))
    shorts, their_shorts = on_both(their_words.astype("u2"))
    crowded, their_crowded = on_both(xp.where(their_y < 0.95, 0, their_x))
    square, their_square = x.reshape(SIDE, SIDE), their_x.reshape(SIDE, SIDE)
    their_axpy, their_rounding = _fused_kernels(xp)
    statement = ops.elementwise("y = a * x + y")

    def axpy() -> tg.Buffer:
        statement(gpu, y=y, x=x, a=2)
        return y

    def counted(values: tg.Buffer) -> tg.Buffer:
        counts = gpu.buffer(BINS, "u4")
        ops.histogram(gpu, values, counts, (0, 1))
        return counts

    def their_counts(values: Any) -> Any:
        return xp.histogram(values, BINS, (0, 1))[0]

    yield Case("y = a * x + y", 1.2, axpy, lambda: their_axpy(np.float32(2), their_x, their_y))
    yield Case("cast u2 to f4", 1.2, lambda: ops.cast(gpu, shorts, "f4"), lambda: their_shorts.astype("f4"))
    yield Case(
        "cast f4 to u1", 1.2, lambda: ops.cast(gpu, levels, "u1"), lambda: their_rounding(their_levels)
    )
    yield Case("cast f4 to f2", 1.2, lambda: ops.cast(gpu, levels, "f2"), lambda: their_levels.astype("f2"))
    yield Case("sum", 1.2, lambda: ops.sum(gpu, x), their_x.sum, 400, 1e-5)
    yield Case("sum on axis 0", 1.2, lambda: ops.sum(gpu, square, 0), lambda: their_square.sum(0), 400, 1e-5)
    yield Case("sum on axis 1", 1.2, lambda: ops.sum(gpu, square, 1), lambda: their_square.sum(1), 400, 1e-5)
    yield Case(f"histogram of {BINS} bins", 2, lambda: counted(x), lambda: their_counts(their_x), 70)
    yield Case(
        "histogram, 95% in one bin", 2, lambda: counted(crowded), lambda: their_counts(their_crowded), 70
    )
    yield Case("cumsum", 2, lambda: ops.cumsum(gpu, x), their_x.cumsum, 70, 1e-4)
    yield Case("sort f4", 4, lambda: ops.sort(gpu, x), lambda: xp.sort(their_x), 6)
    yield Case("sort u4", 4, lambda: ops.sort(gpu, words), lambda: xp.sort(their_words), 6)
    yield Case("argsort f4", 4, lambda: ops.argsort(gpu, x), lambda: xp.argsort(their_x, kind="stable"), 6)


def _fused_kernels(xp: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if xp is np:
        return lambda a, x, y: a * x + y, lambda x: np.clip(np.rint(x), 0, 255).astype("u1")
    rounding = "y = fminf(fmaxf(rintf(x), 0.0f), 255.0f)"  # fmaxf turns NaN into 0
    return (
        xp.ElementwiseKernel("float32 a, float32 x", "float32 y", "y = a * x + y", "axpy"),
        xp.ElementwiseKernel("float32 x", "uint8 y", rounding, "rounding"),
    )
