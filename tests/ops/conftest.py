import pytest

import taskgraph as tg
from taskgraph.ops import pieces
from tests.ops.support import DEVICE, seeded


@pytest.fixture(scope="session")
def shared_scheduler():
    """One for all tests, so that each kernel is compiled once. Its limit is soon reached."""
    with tg.Scheduler(DEVICE, memory_limit="3MiB") as scheduler:
        yield scheduler


@pytest.fixture
def gpu(shared_scheduler):
    yield shared_scheduler
    shared_scheduler.wait_sync()


@pytest.fixture
def rng(request):
    return seeded(request.node.name)


@pytest.fixture
def small_bindings(monkeypatch):
    """Ops cut their work as if a binding held 32 KiB, and no kernel may get more."""
    limit, bind = 32 << 10, tg.Kernel.__call__

    def checked(kernel, /, **bindings):
        assert all(each.nbytes <= limit for each in bindings.values() if isinstance(each, tg.Buffer))
        return bind(kernel, **bindings)

    monkeypatch.setattr(pieces, "BINDING_BYTES", limit)
    monkeypatch.setattr(tg.Kernel, "__call__", checked)


@pytest.fixture(params=["one binding", "several"])
def bindings(request):
    if request.param == "several":
        request.getfixturevalue("small_bindings")
