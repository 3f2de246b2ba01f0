import pytest

import taskgraph as tg


@pytest.fixture(scope="package")
def shared():
    with tg.Scheduler(memory_limit="4MiB") as scheduler:
        yield scheduler
    assert scheduler.stats().peak_device_bytes <= scheduler.memory_limit


@pytest.fixture
def scope(shared):
    """It must end with no unseen failure, and leave no buffer behind."""
    with shared.scope() as scope:
        yield scope
    assert not shared.memory()
