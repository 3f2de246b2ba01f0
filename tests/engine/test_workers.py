"""What becomes of the threads of steps and callbacks when their scheduler closes."""

import queue
import threading
import time

import taskgraph as tg
from taskgraph.driver import workers
from tests.api.support import MOMENT, PATIENCE, eventually


class SlowToHearOfTheEnd(queue.SimpleQueue):
    def get(self, timeout=None):
        job = super().get(timeout=timeout)
        if job is None and threading.current_thread().name != "taskgraph compile":
            time.sleep(4 * MOMENT)
        return job


def test_idle_threads_have_ended_when_close_returns(monkeypatch):
    monkeypatch.setattr(workers, "SimpleQueue", SlowToHearOfTheEnd)
    before, called = set(threading.enumerate()), threading.Event()
    with tg.Scheduler() as gpu:
        gpu.host(int).add_done_callback(lambda _: called.set())
        assert called.wait(PATIENCE)
        driver = gpu._runner
        assert eventually(lambda: not (driver._callbacks._unfinished or driver._steps.workers._unfinished))
    assert set(threading.enumerate()) <= before


def test_a_thread_local_that_closes_the_scheduler_as_it_goes_causes_no_deadlock():
    gpu, local, finalized = tg.Scheduler(), threading.local(), threading.Event()

    class Closer:
        def __del__(self):
            gpu.close()
            finalized.set()

    gpu.host(lambda: setattr(local, "closer", Closer())).result(PATIENCE)
    assert eventually(lambda: not gpu._runner._steps.workers._unfinished)
    threading.Thread(target=gpu.close, daemon=True).start()
    assert finalized.wait(PATIENCE)
