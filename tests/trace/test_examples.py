"""The examples that measure. Each checks its own results, and exits with an error if they are wrong."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import taskgraph as tg

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(example, *arguments):
    return subprocess.run([sys.executable, EXAMPLES / example, *arguments], capture_output=True, text=True)


def test_timestamps():
    done = run("timestamps.py")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"GPU time: ([\d.]+) µs", done.stdout)[1]) > 0


def test_scratch_memory_traces_every_adapter_and_overwrites_nothing(tmp_path):
    done = run("scratch_memory.py", "--traces", tmp_path)
    assert done.returncode == 0, done.stderr
    saved = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    devices = [json.loads(content)["otherData"]["devices"] for content in saved.values()]
    assert devices == [[str(adapter)] for adapter in tg.devices()]
    assert "earlier run" in run("scratch_memory.py", "--traces", tmp_path).stderr
    assert saved == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize("example", ["timestamps.py", "scratch_memory.py"])
def test_an_unknown_device_gets_a_message(example):
    done = run(example, "--device", "no such card")
    assert done.returncode == 1
    assert "no such card" in done.stderr
    assert "Traceback" not in done.stderr
