"""Spilling past the host's limit, to disk."""

import errno
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import taskgraph as tg
from tests.api.support import KiB, MiB, bump, eventually, noise, ramp, read


def bytes_on_disk(folder):
    """Of this process's open files there, which have no names."""
    links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    files = [os.stat(link) for link in links if os.path.realpath(link).startswith(str(folder))]
    return sum({file.st_ino: file.st_blocks * 512 for file in files}.values()), len(files)


@pytest.mark.parametrize("host_limit", [0, "2MiB"])
def test_what_passes_the_host_limit_goes_to_disk_and_comes_back(tmp_path, host_limit):
    with tg.Scheduler(memory_limit="1MiB", host_limit=host_limit, spill_dir=tmp_path) as gpu:
        arrays = [ramp(20_000 + 997 * i, i) for i in range(40)]
        buffers = [gpu.upload(array) for array in arrays]
        for buffer in buffers * 2:
            bump(gpu, buffer)
        gpu.wait_sync()
        total, in_memory = sum(array.nbytes for array in arrays), 2 * MiB * bool(host_limit)
        assert total - MiB - in_memory <= bytes_on_disk(tmp_path)[0] <= total + MiB - in_memory
        assert not os.listdir(tmp_path)
        for buffer, array in zip(buffers, arrays, strict=True):
            assert_array_equal(read(gpu, buffer), array + 2)
        del buffer, buffers[1:]
        assert eventually(lambda: gpu.wait_sync() or bytes_on_disk(tmp_path)[0] < 100 * KiB)
    stats = gpu.stats()
    assert bytes_on_disk(tmp_path) == (0, 0)
    assert (
        0 < stats.disk_bytes < stats.spilled_bytes if host_limit else stats.disk_bytes == stats.spilled_bytes
    )


def test_nothing_goes_to_disk_within_the_host_limit(tmp_path):
    with tg.Scheduler(memory_limit="1MiB", spill_dir=tmp_path) as gpu:
        buffers = [gpu.upload(noise(i, 256 * KiB)) for i in range(8)]
        assert_array_equal(read(gpu, buffers[0]), noise(0, 256 * KiB))
        assert bytes_on_disk(tmp_path) == (0, 0) and gpu.stats().spilled_bytes > gpu.stats().disk_bytes == 0


def test_many_spills_need_few_files_and_little_memory(tmp_path):
    def mapped():
        return sum(each.rss for each in psutil.Process().memory_maps() if str(tmp_path) in each.path)

    with tg.Scheduler(memory_limit="1MiB", host_limit=0, spill_dir=tmp_path) as gpu:
        buffers = [gpu.upload(np.full(4 * KiB, i, "u4")) for i in range(600)]
        gpu.wait_sync()
        nbytes, files = bytes_on_disk(tmp_path)
        assert nbytes > 8 * MiB and files < 40 and mapped() < MiB
        assert [read(gpu, buffer)[-1] for buffer in buffers[::50]] == list(range(0, 600, 50))


def test_a_full_disk_fails_the_node_that_needed_the_room_and_loses_nothing(tmp_path, monkeypatch):
    reserve = os.posix_fallocate

    def reserve_on_a_small_disk(file, start, nbytes):
        if bytes_on_disk(tmp_path)[0] + nbytes > MiB:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        reserve(file, start, nbytes)

    monkeypatch.setattr(os, "posix_fallocate", reserve_on_a_small_disk)
    with tg.Scheduler(memory_limit="1MiB", host_limit=0, spill_dir=tmp_path) as gpu:
        buffers = [gpu.buffer(200 * KiB, "u1") for _ in range(20)]
        with pytest.raises(tg.MemoryLimitError, match=r"'number 8'.*No space left.*spill_dir") as raised:
            for stored, buffer in enumerate(buffers):
                gpu.copy_in(buffer, noise(stored, 200 * KiB), name=f"number {stored}").result()
        assert raised.value.__cause__.errno == errno.ENOSPC
        for i in reversed(range(stored)):
            assert_array_equal(read(gpu, buffers[i]), noise(i, 200 * KiB))
            gpu.free(buffers[i])


def test_a_killed_process_leaves_no_file(tmp_path):
    program = """if True:
        import os, sys, numpy as np, taskgraph as tg
        gpu = tg.Scheduler(memory_limit="1MiB", host_limit=0, spill_dir=sys.argv[1])
        buffers = [gpu.upload(np.ones(50_000, "f4")) for _ in range(8)]
        gpu.wait_sync()
        print(gpu.stats().disk_bytes, flush=True)
        os.kill(os.getpid(), 9)"""
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True)
    assert ended.returncode == -signal.SIGKILL and int(ended.stdout) > 0 and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "options", [{"host_limit": -1}, {"host_limit": "much"}, {"spill_dir": "no/folder"}], ids=str
)
def test_bad_options_are_refused(options):
    with pytest.raises(tg.UsageError, match=next(iter(options))):
        tg.Scheduler(**options)
