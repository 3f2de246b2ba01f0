"""The examples' kernels that a mend changes, beside the same text given to wgpu as it is."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import taskgraph as tg
from benchmarks.harness import SOFTWARE, at_most_on_gpu, race
from examples.tiled_matmul import SIDE, matmul, ragged_matmul
from taskgraph.wgsl import Interface
from taskgraph.wgsl.mends import Code

EXAMPLES = Path(__file__).parents[1] / "examples"
SCALE, DISPATCHES = (1, 2) if SOFTWARE else (16, 200)
"""On a card, each dispatch is long enough that the device sets the pace, and not Python."""
WIDTH, HEADS = 768, 12  # of GPT-2


class Work(NamedTuple):
    kernel: tg.Kernel
    bindings: dict[str, Any]
    """Arrays are uploaded, and the rest are values."""
    grid: dict[str, Any]
    result: str


def run() -> None:
    with tg.Scheduler() as mended, tg.Scheduler() as plain:
        for work in _works():
            _compare(work, mended, plain)


def _compare(work: Work, mended: tg.Scheduler, plain: tg.Scheduler) -> None:
    name = work.kernel.name
    with mended.scope() as ours, plain.scope() as theirs:
        first, result = _prepare(ours, work, nullcontext())
        second, expected = _prepare(
            theirs, work, mock.patch("taskgraph.backends.webgpu.pipelines.mend", _as_is)
        )
        np.testing.assert_allclose(result, expected, rtol=1e-4)
        times = race({f"{name}, mended": first, f"{name}, as it is": second}, repeats=15, per=DISPATCHES)
    at_most_on_gpu(
        f"{name}: mended over unmended", times[f"{name}, mended"] / times[f"{name}, as it is"], 1.03
    )


def _as_is(interface: Interface, *target: object, **options: object) -> Code:
    return Code(interface.source, interface.entry_point, interface.constants)


def _prepare(
    scope: tg.Scope, work: Work, compiling: AbstractContextManager[object]
) -> tuple[Callable[[], object], Any]:
    """What to time, and the result of one dispatch."""
    given = {
        n: scope.upload(each) if isinstance(each, np.ndarray) else each for n, each in work.bindings.items()
    }
    call = work.kernel(**given)
    with compiling:
        scope.compute(call, **work.grid).result()

    def dispatch() -> None:
        for _ in range(DISPATCHES):
            scope.compute(call, **work.grid)
        scope.wait_sync()

    return dispatch, scope.copy_out(given[work.result]).result()


def _works() -> Iterator[Work]:
    def noise(*shape: int) -> Any:
        return np.random.default_rng(0).random(shape, np.float32)

    side = SIDE * SCALE
    matrices = {"a": noise(side, side), "b": noise(side, side), "c": noise(side, side), "sizes": (side,) * 3}
    for kernel in (matmul, ragged_matmul):
        yield Work(kernel, matrices, {"workgroups": (SCALE, SCALE)}, "c")

    def gpt2(name: str, rows: int, grid: dict[str, Any], **bindings: Any) -> Work:
        arrays = {"rows": noise(rows, WIDTH), "result": noise(rows, WIDTH)}
        return Work(tg.Kernel(EXAMPLES / "gpt2.wgsl", entry_point=name), arrays | bindings, grid, "result")

    rows, bias = 16 * SCALE, noise(WIDTH)
    yield gpt2("linear", rows, {"threads": (32, WIDTH, rows)}, matrix=noise(WIDTH, WIDTH), bias=bias)
    yield gpt2("layer_norm", 64 * rows, {"workgroups": 64 * rows}, gain=noise(WIDTH), bias=bias)
    yield gpt2("attend", rows, {"workgroups": (HEADS, rows)}, cache=noise(rows, 2, WIDTH), position=0)

    radius, height, width = 8, 128 * SCALE, 3 * 128 * SCALE
    outer = width + 6 * radius
    tile = {"size": (outer, height + 2 * radius), "corner": (3 * radius, radius), "inner": (width, height)}
    bindings = {
        "tile": tile | {"depth": 3, "colours": 3, "amount": 1},
        "weights": np.full(2 * radius + 1, 1 / (2 * radius + 1), np.float32),
        "pixels": (256 * noise(height + 2 * radius, outer)).astype(np.uint8),
        "blurred": 256 * noise(height, outer),
        "sharp": np.zeros((height, width), np.uint8),
        "overflowed": np.zeros(1, np.uint32),
    }
    constants = {"BITS": 8, "SIGNED": False, "FLOAT": False}
    for name, threads, result in (
        ("blur_columns", (outer // 4, height), "blurred"),
        ("sharpen_rows", width * height, "sharp"),
    ):
        kernel = tg.Kernel(EXAMPLES / "filter_image.wgsl", entry_point=name, constants=constants)
        yield Work(kernel, bindings, {"threads": threads}, result)
