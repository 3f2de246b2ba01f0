from contextlib import nullcontext

import pytest

import taskgraph as tg


@pytest.fixture(scope="module")
def image_gpu():
    """Shared, so that each type's kernels compile once. Without spilling, too large a tile fails."""
    with tg.Scheduler(memory_limit="1MiB", spill=False) as gpu:
        yield gpu


@pytest.fixture
def image_folder(tmp_path, monkeypatch, image_gpu):
    """An empty folder to run filter_image.py in. With a limit of 1 MiB, it gets the shared scheduler."""
    new = tg.Scheduler

    def scheduler(device=None, **options):
        is_small = device is None and options == {"memory_limit": "1MiB"}
        return nullcontext(image_gpu) if is_small else new(device, **options)

    monkeypatch.setattr(tg, "Scheduler", scheduler)
    monkeypatch.chdir(tmp_path)
