"""What Windows, macOS and free-threaded Python do differently, as far as Linux can imitate it."""

import math
import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from taskgraph.backends.webgpu import device, native, twin
from taskgraph.driver import driver, spill_files, workers
from taskgraph.host import machine
from tests.api.support import PATIENCE, KiB, MiB, python_path, ramp, read

ROOT = Path(__file__).parent.parent
TICK = 1 / 64
"""Of Windows's clock, in seconds."""

# Windows lacks all of these, and macOS some. Other packages go by `sys.platform`, so they are imported first.
WITHOUT_UNIX = """
import importlib, mmap, os, pathlib, pkgutil, signal, sys, warnings
import anyio, dask.array, distributed, networkx, numpy as np, wgpu.backends.wgpu_native

for name in ["sched_getaffinity", "register_at_fork", "fork", "posix_fallocate", "posix_fadvise", "chown",
             "fchmod", "getuid", "pread", "pwrite", "statvfs", "uname"]:
    delattr(os, name)
for name in dir(mmap):
    if name.startswith(("MADV_", "MAP_", "PROT_")):
        delattr(mmap, name)
del signal.SIGKILL, signal.SIGALRM, signal.pthread_sigmask, signal.pthread_kill
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
warnings.filterwarnings("error", category=EncodingWarning, module="taskgraph")

import taskgraph as tg
for module in pkgutil.walk_packages(tg.__path__, "taskgraph."):
    importlib.import_module(module.name)

with open("add.wgsl", "w", encoding="utf-8") as file:
    file.write('''// \\u00c1 is no letter in code page 1252, once it is UTF-8.
        @group(0) @binding(0) var<storage, read_write> data: array<f32>;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
            if id.x < arrayLength(&data) { data[id.x] += 1.0; }
        }''')
add_one = tg.Kernel(pathlib.Path("add.wgsl"))

def bumped(scope, x):
    scope.compute(add_one(data=x), threads=x.size)
    return x

with tg.Scheduler(memory_limit="1MiB", host_limit=0, spill_dir=".") as gpu:
    with gpu.trace() as trace:
        buffers = [bumped(gpu, gpu.upload(np.full(50_000, i, "f4"))) for i in range(8)]
        assert [set(gpu.copy_out(x).result()) for x in buffers] == [{i + 1} for i in range(8)]
    assert gpu.stats().disk_bytes
with tg.Scheduler() as gpu:
    source, target = (np.memmap(name, "f4", "w+", shape=(2048, 1536)) for name in "ab")
    gpu.map_tiles(bumped, source, out=target).result()
    assert (target == 1).all()
for _ in range(2):
    tg.Profile().save("profile.json")
    trace.save("trace.json")
assert tg.Profile.load("profile.json") == tg.Profile()
print(trace.summary())
"""


def test_it_works_without_the_names_of_unix_and_prints_in_a_windows_code_page(tmp_path):
    command = [sys.executable, "-X", "warn_default_encoding", "-c", WITHOUT_UNIX]
    environment = os.environ | {"PYTHONPATH": python_path(ROOT), "PYTHONIOENCODING": "cp1252"}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="cp1252")
    assert ended.returncode == 0, ended.stderr
    assert "The critical path" in ended.stdout


def test_on_windows_a_spill_file_is_not_written_before_it_is_used(tmp_path, monkeypatch):
    def map_as_windows_does(descriptor, length):
        assert os.fstat(descriptor).st_size == 0
        os.ftruncate(descriptor, length)
        return plain_map(descriptor, length)

    plain_map = spill_files.mmap.mmap
    monkeypatch.setattr(spill_files, "_MAPPING_RESERVES", True)
    monkeypatch.setattr(spill_files.mmap, "mmap", map_as_windows_does)
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    files = spill_files.SpillFiles(tmp_path)
    slot = files.take(MiB)
    assert slot.array(MiB).size == MiB and slot.file.file.tell() == 0
    files.close()


def test_the_twin_loses_no_tick_to_a_nap(monkeypatch):
    """The device is slow to answer, and each timeout counts as lasting until a tick."""
    asleep, polls, poll = [], [], native.poll

    class CoarseCondition(threading.Condition):
        def wait(self, timeout=None):
            if timeout is not None:
                asleep.append(math.ceil(timeout / TICK) * TICK)
            return super().wait(timeout)

    def slow_poll(*arguments):
        polls.append(None)
        if len(polls) % 10 == 0:
            poll(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(machine, "COARSE_TIMEOUTS", True)
        patch.setattr(device, "executor_for", lambda adapter: "python")
        patch.setattr(twin, "threading", SimpleNamespace(RLock=threading.RLock, Condition=CoarseCondition))
        patch.setattr(twin, "time", SimpleNamespace(perf_counter=time.perf_counter, sleep=asleep.append))
        patch.setattr(twin, "native", SimpleNamespace(**vars(native) | {"poll": slow_poll}))
        with tg.Scheduler() as gpu:
            assert_array_equal(read(gpu, gpu.upload(ramp(100))), ramp(100))
    assert asleep and max(asleep) <= 1e-3


def test_a_timeout_does_not_end_early_at_a_tick(monkeypatch):
    """Before Python 3.13, `time.monotonic` moves by ticks on Windows. Here each reading finds one more."""
    ticks = iter(np.arange(1000) * TICK)
    clocks = SimpleNamespace(perf_counter=time.perf_counter, monotonic=lambda: next(ticks))
    monkeypatch.setattr(driver, "time", clocks)
    with tg.Scheduler() as gpu:
        never, started = gpu.event(), time.perf_counter()
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(driver, "_LONGEST_BLOCK", TICK / 16)
            never.result(TICK)
        assert time.perf_counter() - started >= TICK
        never.set()


@pytest.fixture
def drop_late(monkeypatch):
    """Empties a list so that its views last until a worker next wakes, as on free-threaded Python."""
    dropped = []

    class Jobs(queue.SimpleQueue):
        def get(self, timeout=None):
            try:
                return super().get(timeout=timeout)
            finally:
                if threading.current_thread().name == "taskgraph step":
                    time.sleep(TICK * bool(dropped))
                    dropped.clear()

    def drop(views):
        dropped.extend(views)
        views.clear()

    monkeypatch.setattr(machine, "FREE_THREADED", True)
    monkeypatch.setattr(workers, "SimpleQueue", Jobs)
    return drop


def test_a_view_that_is_finalized_late_causes_no_shortage(drop_late):
    with tg.Scheduler(memory_limit=MiB) as gpu:
        views = []
        gpu.copy_out(gpu.upload(ramp(4)), views.append).result(PATIENCE)
        with pytest.raises(tg.MemoryLimitError, match="views kept by transfer functions"):
            gpu.fill(gpu.buffer(768 * KiB, "u1"), 1).result(PATIENCE)
        drop_late(views)
        assert gpu.fill(gpu.buffer(768 * KiB, "u1"), 1).result(PATIENCE) is None


def test_a_view_that_is_finalized_late_is_not_held_after_close(drop_late):
    with tg.Scheduler() as gpu:
        views = []
        gpu.copy_out(gpu.upload(ramp(4)), views.append).result(PATIENCE)
        gpu.wait_sync(PATIENCE)
        drop_late(views)
    assert gpu.stats().device_bytes == 0
