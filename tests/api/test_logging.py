"""What goes to the `taskgraph` logger at DEBUG, and living beside a program's own logging."""

import logging
import subprocess
import sys
from contextlib import suppress

import pytest

import taskgraph as tg
from tests.api.support import PATIENCE, KiB, bump, eventually, plain_device, ramp, read


@pytest.fixture
def logged(caplog):
    """Gives the messages so far that start with a word."""
    caplog.set_level(logging.DEBUG, "taskgraph")
    yield lambda word: [message for message in caplog.messages if message.startswith(word)]
    records = [record for record in caplog.get_records("call") if record.name == "taskgraph"]
    assert {record.levelname for record in records} == {"DEBUG"}


def test_opening_names_the_adapter_the_limit_and_the_executor(logged):
    with tg.Scheduler([None, None], memory_limit="8MiB") as gpu:
        first, second = logged("opened")
    for message, adapter in zip((first, second), gpu.devices, strict=True):
        assert str(adapter) in message and "8 MiB" in message and gpu.stats().executor in message


def test_a_kernel_is_logged_once_and_ordinary_work_not_at_all(logged, caplog):
    with tg.Scheduler() as gpu:
        bump(gpu, x := gpu.upload(ramp(4))).result(PATIENCE)
        (message,) = logged("compiled")
        so_far = len(caplog.records)
        for _ in range(5):
            bump(gpu, x)
            read(gpu, x)
        assert "'add_one'" in message and len(caplog.records) == so_far


def test_spilling_and_restoring_name_the_buffer(logged):
    with tg.Scheduler(memory_limit="1MiB") as gpu:
        first, second = (gpu.buffer(500 * KiB, "u1", name=name) for name in ("100% first", "second"))
        gpu.fill(first, 1).result(PATIENCE)
        gpu.fill(second, 2).result(PATIENCE)
        read(gpu, first)
    assert "100% first" in logged("spilling")[0]
    assert ["100% first" in message for message in logged("restoring")] == [True]


def test_a_loss_is_logged_once(logged):
    with tg.Scheduler(device := plain_device()) as gpu:
        device.destroy()
        for _ in range(3):
            with suppress(tg.DeviceLostError):
                read(gpu, gpu.upload(ramp(4)))
        with suppress(tg.DeviceLostError):
            gpu.wait_sync(PATIENCE)
    assert [str(gpu.devices[0]) in message for message in logged("lost")] == [True]


def test_a_handler_may_ask_for_stats(logged):
    seen = []

    class Metrics(logging.Handler):
        def emit(self, record):
            seen.append(gpu.stats().spilled_bytes)

    with tg.Scheduler(memory_limit="1MiB") as gpu:
        logging.getLogger("taskgraph").addHandler(handler := Metrics())
        try:
            for buffer in [gpu.buffer(500 * KiB, "u1") for _ in range(2)]:
                gpu.fill(buffer, 1).result(PATIENCE)
            assert eventually(lambda: seen == [500 * KiB])
        finally:
            logging.getLogger("taskgraph").removeHandler(handler)


PROGRAM = """
import logging, logging.config
import taskgraph as tg
{setup}
logger = logging.getLogger("wgpu")
logger.addHandler(handler := logging.NullHandler())
{first_use}
with tg.Scheduler() as gpu:
    print(gpu.copy_out(gpu.upload([1.5, 2.5])).result().sum())
import wgpu
assert logging.getLogger("wgpu") is logger
assert wgpu.logger.level == logger.level == logging.ERROR and handler in wgpu.logger.handlers
"""


@pytest.mark.parametrize(
    ("setup", "first_use"),
    [
        ("logging.getLogger('wgpu').setLevel('ERROR')", ""),
        (
            "logging.config.dictConfig(dict(version=1, loggers=dict(wgpu=dict(level='ERROR'))))",
            "tg.devices()",
        ),
    ],
    ids=["getLogger", "dictConfig"],
)
def test_the_program_may_set_up_wgpus_logger_first(setup, first_use):
    command = [sys.executable, "-c", PROGRAM.format(setup=setup, first_use=first_use)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (process.returncode, process.stdout) == (0, "4.0\n"), process.stderr
