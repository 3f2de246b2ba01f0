"""`python -m taskgraph check`, as a user runs it. Faults come in through `sitecustomize`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import taskgraph as tg
from taskgraph.check.conformance.topics import all_cases
from tests.api.support import python_path

ROOT = Path(__file__).parents[2]
WITHOUT_EXTRAS = """
import sys
sys.modules |= dict.fromkeys(["pytest", "tests", "dask", "distributed", "matplotlib", "psutil", "scipy"])
"""
FAULTS = """
import os, sys
import taskgraph as tg

make_kernel = tg.Kernel.__init__

def make_faulty_kernel(self, text):
    if "return a * b;" in text:
        print(f"panicked at {os.path.expanduser('~')}/secret/lib.rs, for Jane", file=sys.stderr, flush=True)
        os.abort()
    make_kernel(self, text.replace("return a + b;", "return a + b + u32(a == 7 && b == 1);"))

tg.Kernel.__init__ = make_faulty_kernel
"""


@pytest.fixture
def check(tmp_path):
    """Returns the exit status and the report. Every process runs `startup` first."""

    def run(*arguments, startup=WITHOUT_EXTRAS, **variables):
        (tmp_path / "sitecustomize.py").write_text(startup)
        environment = os.environ | {"PYTHONPATH": python_path(tmp_path, ROOT)} | variables
        command = [sys.executable, "-m", "taskgraph", "check", "--seconds", "500", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, done.stdout or done.stderr

    return run


def row(report, name):
    return re.search(rf"^{name}  +(.*)", report, re.MULTILINE)[1]


@pytest.mark.parametrize("device", [None, pytest.param("opengl", marks=pytest.mark.mesa)])
def test_every_case_is_right(check, device):
    status, report = check(*(["--device", device] if device else []))
    assert status == 0 and "PASSED" in report, report
    with tg.Scheduler(device) as gpu:
        assert row(report, "adapter") == str(gpu.devices[0])
        assert row(report, "executor") == gpu.stats().executor
    assert row(report, "transfers by commands") == "6 right"
    assert row(report, "transfers in waves") == ("6 lacking a feature" if device else "6 right")
    assert (row(report, "loops"), row(report, "spills")) == ("3 right", "2 right")
    counts = re.findall(r"\d+", row(report, "WGSL").replace(",", ""))
    assert sum(map(int, counts)) == len(list(all_cases()))


def test_an_abort_and_a_wrong_value_are_named_and_the_rest_run(check, tmp_path):
    home, only = str(tmp_path / "Jane Doe"), " b [u32, u32]"
    status, report = check("--only", only, startup=FAULTS, HOME=home, LOGNAME="Jane")
    assert status == 1 and "FAILED" in report
    chosen = [case for case in all_cases() if only in case.name]
    assert row(report, "WGSL") == f"{len(chosen) - 2} right, 1 wrong, 1 aborted"
    assert "aborted: WGSL: integers: a * b [u32, u32]\n    SIGABRT panicked at lib.rs, for <user>" in report
    assert re.search(r"wrong: WGSL: integers: a \+ b .*\n.*for \(7, 1\) got 9, expected 8\n", report)
    assert "Jane" not in report and "secret" not in report


@pytest.mark.skipif(sys.platform != "linux", reason="hides the drivers from Linux's loaders")
def test_without_an_adapter_it_says_what_to_install(check):
    hidden = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"], "none")
    status, report = check("--only", "loops", **hidden)
    assert status == 1 and "no GPU adapter was found. Install" in report and "PASSED" not in report


def test_with_no_time_it_does_not_pass(check):
    status, report = check("--only", "loops", "--seconds", "0.001")
    assert status == 3 and "the time ran out" in report and "INCOMPLETE" in report
