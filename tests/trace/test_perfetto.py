"""Saved traces, read by the rules of the Trace Event Format and of Perfetto's importer.

Perfetto's own trace processor is a download, which tests cannot make.
"""

import itertools
import json
import random
from collections import defaultdict

import pytest

import taskgraph as tg
from taskgraph.trace.records import Span
from tests.kernels import add_one
from tests.trace.programs import AWKWARD, chunk_loop, estimated_loop


class Imported:
    """Fails on anything that Perfetto would drop or misplace."""

    def __init__(self, trace, folder):
        trace.save(folder / "trace.json")
        document = json.loads((folder / "trace.json").read_bytes(), parse_constant=pytest.fail)
        self.about = document["otherData"]
        events = defaultdict(list)
        for event in document["traceEvents"]:
            assert isinstance(event["name"], str)
            assert event["ph"] == "M" or (event["ts"] * 1000).is_integer()
            events[event["ph"]].append(event)
        assert events.keys() <= set("MXsfC")
        self.processes = {e["pid"]: e["args"]["name"] for e in events["M"] if e["name"] == "process_name"}
        threads = [e for e in events["M"] if e["name"] == "thread_name"]
        self.threads = {(e["pid"], e["tid"]): e["args"]["name"] for e in threads}
        assert len({e["tid"] for e in threads} - set(self.processes)) == len(threads)
        self.slices, self.counters = events["X"], events["C"]
        self._on = defaultdict(list)
        for each in self.slices:
            assert each["pid"] in self.processes
            assert (each["pid"], each["tid"]) in self.threads
            self._on[each["tid"]].append(each)
        for thread in self._on.values():
            assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(thread))
        starts = {(e["cat"], e["name"], e["id"]): e for e in events["s"]}
        assert len(starts) == len(events["s"]) == len(events["f"])
        self.arrows = set()
        for end in events["f"]:
            start = starts.pop((end["cat"], end["name"], end["id"]))
            assert start["ts"] < end["ts"]
            assert end["bp"] == "e"
            self.arrows.add((self._enclosing(start), self._enclosing(end)))

    def _enclosing(self, point):
        (found,) = [s for s in self._on[point["tid"]] if s["ts"] < point["ts"] < s["ts"] + s["dur"]]
        return found["args"]["id"]

    def track_of(self, name):
        (found,) = [each for each in self.slices if each["name"] == name]
        return self.processes[found["pid"]], self.threads[found["pid"], found["tid"]].split(" (")[0]


@pytest.mark.parametrize("per_kernel", [False, True])
def test_spans_arrows_and_counters_arrive(gpu, per_kernel, tmp_path):
    with gpu.trace(per_kernel=per_kernel) as trace:
        chunk_loop(gpu, chunks=20)
        gpu.host(int, name="step")
    file = Imported(trace, tmp_path)
    assert (file.about["version"], file.about["per_kernel"]) == (1, per_kernel)
    slices = {each["args"]["id"]: each for each in file.slices}
    assert len(file.slices) == len(trace.spans)
    for span in trace.spans:
        each = slices[span.id]
        assert (each["name"], each["cat"], each["args"]["timing"]) == (span.name, span.kind, span.timing)
        assert (each["ts"], each["dur"]) == pytest.approx((span.started * 1e6, span.duration * 1e6), abs=0.5)
    assert file.arrows == {(earlier, span.id) for span in trace.spans for earlier in span.after}
    device = f"device 0: {gpu.devices[0]}"
    tracks = [file.track_of(name) for name in ("in 7", "add 7", "out 7", "step")]
    assert tracks == [(device, "uploads"), (device, "kernels"), (device, "downloads"), ("host", "host steps")]
    held = [each["args"]["bytes"] for each in file.counters if each["name"] == "memory held"]
    assert held == [sample.held for sample in trace.memory]


def test_each_device_is_a_process(tmp_path):
    with tg.Scheduler([tg.devices()[0]] * 2) as gpu, gpu.trace() as trace:
        for device in range(2):
            gpu.compute(add_one(data=gpu.buffer(64, "f4", device=device)), threads=64, name=f"on {device}")
    file = Imported(trace, tmp_path)
    assert [file.track_of(f"on {device}")[0][:9] for device in range(2)] == ["device 0:", "device 1:"]
    assert len({each["pid"] for each in file.counters}) == 2


def test_no_span_is_dropped_however_they_overlap(tmp_path):
    chance, spans = random.Random(0), []
    for number in range(1000):
        start = chance.randrange(200) * 1e-7
        end = start + chance.choice([0, 1e-9, 1e-7, 3e-6])
        after = (chance.randrange(number),) if number else ()
        spans.append(Span(number, "x", "compute", 0, 0, start, end, "submission", 0, after=after))
    file = Imported(tg.Trace(["card"], None, False, spans), tmp_path)
    assert len(file.slices) == 1000
    edges = {(span.after[0], span.id) for span in spans[1:]}
    assert {(a, b) for a, b in edges if spans[a].started <= spans[b].started} <= file.arrows <= edges


def test_names_survive_but_for_what_is_not_unicode(gpu, tmp_path):
    with gpu.trace() as trace:
        gpu.host(int, name=AWKWARD)
    assert [each["name"] for each in Imported(trace, tmp_path).slices] == [AWKWARD.replace("\udc80", "?")]


def test_an_estimate_says_so(tmp_path):
    file = Imported(estimated_loop(0.004).timeline, tmp_path)
    assert all(name.endswith("estimated") for name in file.processes.values())
