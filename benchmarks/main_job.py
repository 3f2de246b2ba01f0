"""Sharpen an 8-bit RGB image that is larger than the memory limit, from one .npy file into a new one."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import taskgraph as tg
from benchmarks.harness import SOFTWARE, MiB, has, race, ratio, show
from benchmarks.sample_image import Bands, write_noise
from examples.filter_image import Picture, reading, sharpen, write
from taskgraph.driver.workers import copy_threads

SIDE, LIMIT = (2048, "8MiB") if SOFTWARE else (16384, "256MiB")
SIGMA, AMOUNT = 2.0, 1.0
COPY_ROWS = 128
OURS, CUPY = "taskgraph", "CuPy in strips"
COPY, COPY_APART = "a bare threaded copy, mapped once", "a bare threaded copy, mapped for each part"

Job = Callable[[Picture, Picture], None]


def run() -> None:
    print(f" {SIDE} x {SIDE} x 3, {3 * SIDE**2 // MiB} MiB, within {LIMIT}")
    with (
        tempfile.TemporaryDirectory() as folder,
        tg.Scheduler(memory_limit=LIMIT) as gpu,
        ThreadPoolExecutor(copy_threads()) as copiers,
    ):
        jobs: dict[str, Job] = {
            OURS: lambda source, target: sharpen(gpu, source, target, SIGMA, AMOUNT),
            COPY: partial(_copy, copiers),
            COPY_APART: partial(_copy_apart, copiers),
        }
        if has("cupy"):
            from benchmarks.peer_cupy_image import sharpen_in_strips

            jobs[CUPY] = lambda source, target: sharpen_in_strips(_map(source), _map(target), SIGMA, AMOUNT)
        times = _race(jobs, Path(folder, "image.npy"), Path(folder, "sharp.npy"))
        show("peak device memory", f"{gpu.stats().peak_device_bytes / MiB:.0f} MiB")

    over_copy = times[OURS] / min(times[COPY], times[COPY_APART])
    ratio("over the quicker bare copy", over_copy)
    if CUPY in times:
        speedup = times[CUPY] / times[OURS]
        ratio("times as fast as CuPy in strips", speedup)
        verdict = "met" if speedup >= 1.5 or over_copy <= 1.25 else "MISSED"
        show("either of the two", f"[target ≥ 1.5 times CuPy's speed, or ≤ 1.25 over the copy: {verdict}]")


def _race(jobs: dict[str, Job], path: Path, output: Path) -> dict[str, float]:
    """Every job is timed from opening the input until a new output is in place, and both are unmapped."""
    write_noise(path, SIDE)
    bands = Bands(path, SIGMA, AMOUNT)

    def timed(job: Job) -> None:
        with reading(path) as stack:
            write(output, stack, job)

    def check(name: str) -> None:
        (bands.check_copied if name in (COPY, COPY_APART) else bands.check_sharpened)(output, name)
        output.unlink()  # or the next job would pay for freeing its pages

    return race({name: partial(timed, job) for name, job in jobs.items()}, check, repeats=3)


def _map(picture: Picture) -> np.ndarray:
    return np.asarray(picture.pixels())


def _copy(copiers: ThreadPoolExecutor, source: Picture, target: Picture) -> None:
    list(copiers.map(np.copyto, *(_map(each).reshape(SIDE // COPY_ROWS, -1) for each in (target, source))))


def _copy_apart(copiers: ThreadPoolExecutor, source: Picture, target: Picture) -> None:
    """The threads share the unmapping too. Which way is quicker depends on the operating system."""

    def part(start: int) -> None:
        np.copyto(_map(target)[start : start + COPY_ROWS], _map(source)[start : start + COPY_ROWS])

    list(copiers.map(part, range(0, SIDE, COPY_ROWS)))
