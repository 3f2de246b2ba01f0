"""Blur, threshold and measure a uint16 volume that is larger than the memory limit, in one pass."""

import itertools
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.ndimage
import zarr

import taskgraph as tg
from benchmarks.harness import SOFTWARE, MiB, at_most, has, race, ratio, resident_mib, show
from examples.volume import Statistics, analyse, spots
from taskgraph.host.machine import cores
from taskgraph.tiles.local_zarr import OnThisThread
from taskgraph.tiles.reuse import ReusedArrays

SIDE, CHUNK, LIMIT = (128, 32, "8MiB") if SOFTWARE else (1024, 128, "256MiB")
SIGMA, THRESHOLD, RADIUS = 1.5, 20_000.0, 6
OURS, STORES = "taskgraph", "only reading and writing, on threads"
STORES_APART = "the same, each thread running Zarr for itself"
PEER_CHUNKS = [(CHUNK, 2 * CHUNK, 2 * CHUNK), (2 * CHUNK,) * 3]


def run() -> None:
    print(f" {SIDE}³ uint16, {2 * SIDE**3 // MiB} MiB, in chunks of {CHUNK}³, within {LIMIT}")
    pattern = spots((SIDE // 4 + 1,) * 3)  # so that no two chunks are equal
    volume = np.pad(pattern, (0, SIDE - len(pattern)), "wrap")
    with tempfile.TemporaryDirectory() as folder, tg.Scheduler(memory_limit=LIMIT) as gpu:
        print(" From and to NumPy arrays")
        _compare(gpu, volume, volume, partial(np.empty, volume.shape, bool))
        print(" From and to Zarr, with its default codec")
        stored = zarr.create_array(Path(folder, "volume"), data=volume, chunks=(CHUNK,) * 3)
        _compare(gpu, volume, stored, partial(_new_zarr, Path(folder, "mask"), volume.shape))
        show("peak device memory", f"{gpu.stats().peak_device_bytes / MiB:.0f} MiB")
        _grow(stored, Path(folder))


def _new_zarr(path: Path, shape: tuple[int, ...]) -> Any:
    shutil.rmtree(path, ignore_errors=True)
    return zarr.create_array(path, shape=shape, dtype=bool, chunks=(CHUNK,) * 3)


def _compare(gpu: tg.Scheduler, volume: np.ndarray, source: Any, new_mask: Callable[[], Any]) -> None:
    known = np.empty(volume.shape, bool)
    first = analyse(gpu, volume, known, SIGMA, THRESHOLD)
    _check_corners(volume, known)
    jobs: dict[str, Callable[[Any], Statistics | None]] = {
        OURS: lambda mask: analyse(gpu, source, mask, SIGMA, THRESHOLD),
        STORES: partial(_read_and_write, lambda box: np.ascontiguousarray(source[box]), known),
    }
    if source is not volume:
        jobs[STORES_APART] = partial(_read_and_write_apart, source, known)
    if has("cupy") and has("dask"):
        import dask.array

        from benchmarks import peer_dask_volume as peer

        for chunks in PEER_CHUNKS:
            blocks = dask.array.from_array(source, chunks, name=False)  # not timed, as it copies an array
            peer.compile_kernels(blocks, SIGMA, THRESHOLD)
            job = partial(peer.analyse, blocks, sigma=SIGMA, threshold=THRESHOLD)
            jobs[f"Dask with CuPy, in blocks of {chunks}"] = job
    latest = {"mask": new_mask()}

    def timed(job: Callable[[Any], Statistics | None]) -> None:
        latest["found"] = job(latest["mask"])

    def check(name: str) -> None:
        """Rounding may move a few voxels."""
        layers = np.s_[CHUNK - 2 : CHUNK + 2]
        assert np.count_nonzero(latest["mask"][layers] != known[layers]) <= 1e-5 * known[layers].size, name
        if (found := latest["found"]) is not None:
            assert found.histogram.sum() == volume.size, name
            assert abs(found.histogram - first.histogram).sum() <= 1e-4 * volume.size, name
            figures = ([each.mean, each.lowest, each.highest, each.above] for each in (found, first))
            np.testing.assert_allclose(*figures, rtol=1e-4, err_msg=name)
        latest["mask"] = new_mask()

    times = race({name: partial(timed, job) for name, job in jobs.items()}, check, repeats=3)
    ours, stores = times.pop(OURS), times.pop(STORES)
    ratio("over only reading and writing", ours / stores)
    if STORES_APART in times:
        stores = min(stores, times.pop(STORES_APART))
        ratio("over the quicker way of that", ours / stores)
    if times:
        ratio("times as fast as the quicker Dask", speedup := min(times.values()) / ours)
        verdict = "met" if speedup >= 2 or ours / stores <= 1.25 else "MISSED"
        show("either of the two", f"[target ≥ 2 times Dask's speed, or ≤ 1.25 over the stores: {verdict}]")


def _check_corners(volume: np.ndarray, mask: np.ndarray) -> None:
    side = min(2 * CHUNK, 160)
    for taken, kept in [(np.s_[:side], np.s_[:-RADIUS]), (np.s_[-side:], np.s_[RADIUS:])]:
        expected = scipy.ndimage.gaussian_filter(volume[(taken,) * 3].astype(float), SIGMA)[(kept,) * 3]
        agrees = mask[(taken,) * 3][(kept,) * 3] == (expected > THRESHOLD)
        assert (agrees | (abs(expected - THRESHOLD) < 0.05)).all()


def _read_and_write_apart(source: Any, known: np.ndarray, mask: Any) -> None:
    reader, arrays = OnThisThread(source), ReusedArrays(CHUNK * CHUNK * SIDE, source.dtype)
    _read_and_write(
        lambda box: reader.read_into(box, arrays.empty((CHUNK, CHUNK, SIDE))), known, OnThisThread(mask)
    )


def _read_and_write(read: Callable[[Any], object], known: np.ndarray, mask: Any) -> None:
    def part(corner: tuple[int, int]) -> None:
        box = tuple(slice(start, start + CHUNK) for start in corner)
        read(box)
        mask[box] = known[box]

    with ThreadPoolExecutor(cores()) as threads:
        list(threads.map(part, itertools.product(range(0, SIDE, CHUNK), repeat=2)))


def _grow(stored: Any, folder: Path) -> None:
    """The volumes are links to the chunks of the first, so that they cost no time to make."""
    print(" From and to Zarr, ten times the volume")
    layers, figures = SIDE // CHUNK, []
    for count in layers // 2, 5 * layers:
        volume = zarr.create_array(
            folder / str(count), shape=(count * CHUNK, SIDE, SIDE), dtype="u2", chunks=stored.chunks
        )
        (folder / str(count) / "c").mkdir()
        for layer in range(count):
            (folder / str(count) / "c" / str(layer)).symlink_to(folder / "volume" / "c" / str(layer % layers))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures.append(process.submit(_measure, volume, folder / "mask").result())
        show(
            f"{volume.nbytes // MiB} MiB",
            "{:.2f} s; peaks of {:.0f} MiB on the host, {:.0f} on the device".format(*figures[-1]),
        )
    seconds, host, device = np.divide(figures[1], figures[0])
    at_most("time, over that of the smaller", seconds, 11)
    at_most("host memory", host, 1.1)
    at_most("device memory", device, 1.1)


def _measure(volume: Any, path: Path) -> tuple[float, float, float]:
    """In a process of its own, whose memory holds nothing else."""
    with tg.Scheduler(memory_limit=LIMIT) as gpu:
        analyse(gpu, np.zeros((CHUNK,) * 3, "u2"), None, SIGMA, THRESHOLD)  # compiles
        mask, began, peak = _new_zarr(path, volume.shape), time.perf_counter(), 0.0
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(analyse, gpu, volume, mask, SIGMA, THRESHOLD)
            while wait([job], 0.01).not_done:
                peak = max(peak, resident_mib())
        assert job.result().histogram.sum() == volume.size
        return time.perf_counter() - began, peak, gpu.stats().peak_device_bytes / MiB
