"""Random programs, and what NumPy gets by running their calls one at a time."""

import random
from dataclasses import dataclass, field

import numpy as np

import taskgraph as tg
from taskgraph.units import KiB

MIX = """
    @group(0) @binding(0) var<storage, read> a: array<u32>;
    @group(0) @binding(1) var<storage, read_write> b: array<u32>;
    @group(0) @binding(2) var<uniform> k: u32;
    @compute @workgroup_size(256)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        if id.x < arrayLength(&b) { b[id.x] = b[id.x] * 3u + a[id.x % arrayLength(&a)] + k; }
    }"""
mix = tg.Kernel(MIX, name="mix")


def mix_on_host(a, b, k):
    b[:] = b * np.uint32(3) + np.resize(a, len(b)) + np.frombuffer(k, np.uint32)


STAND_INS = {"mix": mix_on_host}
ROW = 64  # elements, so that views of rows can be bound on any device
HOST_ROWS = 2048


class Boom(Exception):
    pass


@dataclass
class Call:
    verb: str
    buffers: list  # (index, first row, last row); the last is the one that is written, if any is
    host: tuple = (0, 0)  # rows of the host array
    value: int = 0
    after: list = field(default_factory=list)
    fails: bool = False
    columns: tuple = (slice(None), slice(None))  # of its first buffer and the host's rows, and of its second

    def views(self, buffers):
        rows = [buffers[index][first:last] for index, first, last in self.buffers]
        return [view[:, columns] for view, columns in zip(rows, self.columns, strict=False)]

    def host_rows(self, host):
        return host[slice(*self.host), self.columns[0]]


@dataclass
class Program:
    rows: list
    homes: list
    calls: list

    def peak_bytes(self):
        live, peak = set(), 0
        for call in self.calls:
            if call.verb == "free":
                live.discard(call.buffers[0][0])
            else:
                live.update(index for index, _, _ in call.buffers)
            peak = max(peak, sum(self.rows[index] for index in live))
        return peak * ROW * 4


def random_program(seed, calls=60, devices=1, steps=True, failures=False, gaps=False):
    chance = random.Random(seed)
    program, live = Program([], [], []), []

    def buffer(other_than=None):
        choices = [index for index in live if index != other_than]
        if choices and chance.random() < 0.75:
            return chance.choice(choices)
        program.rows.append(chance.choice([1, 4, 256, 256, 700, 1024, 1024, 1400]))
        program.homes.append(chance.choice([None, None, chance.randrange(devices)]))
        live.append(len(program.rows) - 1)
        return live[-1]

    def part(index, count=None):
        rows = program.rows[index]
        count = count or (rows if chance.random() < 0.7 else chance.randint(1, rows))
        first = chance.randint(0, rows - count)
        return index, first, first + count

    verbs = [
        "copy_in",
        "copy_in",
        "compute",
        "compute",
        "compute",
        "copy_out",
        "fetch",
        "copy",
        "fill",
        "free",
    ]
    verbs += ["host", "read_into", "write_from"] if steps else []
    while len(program.calls) < calls:
        call = Call(chance.choice(verbs), [], value=chance.randrange(1, 1000))
        if call.verb == "compute":
            call.buffers = [part(first := buffer()), part(buffer(other_than=first))]
        elif call.verb == "copy":
            one, other = buffer(), buffer()
            most = min(program.rows[one], program.rows[other])
            count = chance.choice([most, chance.randint(1, most)])
            call.buffers = [part(one, count), part(other, count)]
        elif call.verb == "free":
            live.remove(index := buffer())
            call.buffers = [part(index, program.rows[index])]
        elif call.verb != "host":
            call.buffers = [part(buffer())]
        count = call.buffers[0][2] - call.buffers[0][1] if call.buffers else chance.randint(1, 300)
        call.host = (first := chance.randint(0, HOST_ROWS - count)), first + count
        if program.calls and chance.random() < 0.15:
            call.after = [chance.randrange(len(program.calls))]
        call.fails = failures and call.verb in ("host", "read_into", "write_from") and chance.random() < 0.25
        if gaps and call.verb != "compute" and chance.random() < 0.6:
            width = chance.choice([1, 20, 20, ROW - 3])
            steps = [chance.randint(1, (ROW - 3) // width) for _ in range(2)]
            call.columns = tuple(slice(at := chance.randrange(3), at + width * step, step) for step in steps)
        program.calls.append(call)
        while call.verb == "compute" and chance.random() < 0.4:
            program.calls.append(Call("compute", call.buffers, value=chance.randrange(1, 1000)))
    return program


def new_host():
    return np.arange(HOST_ROWS * ROW, dtype=np.uint32).reshape(-1, ROW)


def declare(program, scope, host, between=lambda index: None):
    """Returns the events, and the buffers, which must be kept to keep them from being freed."""
    buffers = [
        scope.buffer((rows, ROW), np.uint32, device=home)
        for rows, home in zip(program.rows, program.homes, strict=True)
    ]
    events = []
    for number, call in enumerate(program.calls):
        between(number)
        views = call.views(buffers)
        rows, options = call.host_rows(host), {"after": [events[earlier] for earlier in call.after]}
        if call.verb == "compute":
            event = scope.compute(mix(a=views[0], b=views[1], k=call.value), threads=views[1].size, **options)
        elif call.verb == "host":
            event = scope.host(_step, call, rows, **options)
        elif call.verb == "free":
            event = scope.free(buffers[call.buffers[0][0]], **options)
        elif call.verb == "fetch":
            out = scope.output(str(number)) if isinstance(scope, tg.Graph) else None
            event = scope.copy_out(views[0], out, **options)
        elif call.verb in ("read_into", "write_from"):
            verb = scope.copy_in if call.verb == "read_into" else scope.copy_out
            event = verb(views[0], _TransferFunction(call), **options)
        else:
            second = {"copy_in": rows, "copy_out": rows, "fill": call.value, "copy": views[-1]}[call.verb]
            event = getattr(scope, call.verb)(views[0], second, **options)
        events.append(event)
    return events, buffers


def _step(call, rows):
    if call.fails:
        raise Boom
    rows += call.value


@dataclass
class _TransferFunction:
    call: Call

    def __call__(self, view):
        if self.call.fails:
            raise Boom
        if self.call.verb == "write_from":
            return view.copy()
        view[::2] = self.call.value
        return None


@dataclass
class Outcome:
    host: np.ndarray
    spoiled_host: np.ndarray
    results: dict
    failed: set


def run_in_order(program):
    """Tracks failure row by row: it reaches `after=` dependents, and readers of what was to be written."""
    buffers = [np.zeros((rows, ROW), np.uint32) for rows in program.rows]
    spoiled = [np.zeros(rows, bool) for rows in program.rows]
    unwritten = []  # host rows; each range stays spoiled until one later write covers all of it
    outcome = Outcome(new_host(), np.zeros(HOST_ROWS, bool), {}, set())
    for number, call in enumerate(program.calls):
        views = call.views(buffers)
        marks = [spoiled[index][first:last] for index, first, last in call.buffers]
        rows, host_marks = call.host_rows(outcome.host), outcome.spoiled_host[slice(*call.host)]
        reads, writes = {
            "compute": (marks, marks[1:]),
            "copy": (marks[:1], marks[1:]),
            "copy_in": ([host_marks], marks),
            "copy_out": (marks, [host_marks]),
            "host": ([host_marks], [host_marks]),
            "fetch": (marks, []),
            "write_from": (marks, []),
            "free": ([], []),
        }.get(call.verb, ([], marks))
        fails = call.fails or any(each.any() for each in reads) or not outcome.failed.isdisjoint(call.after)
        first, last = call.host
        if call.verb in ("copy_in", "host"):
            fails = fails or any(start < last and first < stop for start, stop in unwritten)
        if call.verb in ("copy_out", "host"):
            unwritten = [(start, stop) for start, stop in unwritten if start < first or last < stop]
            unwritten += [call.host] * fails
        for each in writes:
            each[:] = fails
        if fails and call.verb != "free":
            outcome.failed.add(number)
        elif call.verb == "compute":
            mix_on_host(views[0].reshape(-1), views[1].reshape(-1), np.uint32(call.value).tobytes())
        elif call.verb == "host":
            _step(call, rows)
        elif call.verb in ("fetch", "write_from"):
            outcome.results[number] = views[0].copy()
        elif call.verb == "read_into":
            views[0][:] = 0
            _TransferFunction(call)(views[0])
        elif call.verb == "copy_out":
            rows[:] = views[0]
        elif call.verb != "free":
            views[-1][:] = {"copy_in": rows, "fill": call.value, "copy": views[0].copy()}[call.verb]
    return outcome


def assert_matches(program, events, host):
    expected = run_in_order(program)
    failed = set()
    for number, event in enumerate(events):
        try:
            result = event.result(60)
        except tg.NodeError as error:
            assert isinstance(error.__cause__, Boom)
            failed.add(number)
        else:
            if number in expected.results:
                np.testing.assert_array_equal(result, expected.results[number])
    assert failed == expected.failed
    np.testing.assert_array_equal(host[~expected.spoiled_host], expected.host[~expected.spoiled_host])


def random_limit(seed):
    return random.Random(seed).choice([1024 * KiB, 1100 * KiB, 1536 * KiB, 3072 * KiB, None])
