"""Puts many cases into each shader, runs it in a child process, and judges each case."""

import multiprocessing
import os
import re
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from itertools import count
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

import taskgraph as tg
from tests.wgsl.conformance.cases import DTYPES, ROWS, WORKGROUP
from tests.wgsl.conformance.intervals import Interval

VERDICTS = ("right", "wrong", "refused", "aborted", "lacking a feature")
# Each shader takes Mesa a fixed time, but branches take it more than linear time. Bindings may be few.
MOST_CASES, MOST_BRANCHES, MOST_BUFFERS = 80, 30, 6
TIMEOUT = 60
UNWRITTEN = 90


class Outcome(NamedTuple):
    name: str
    verdict: str
    values: int = 0
    detail: str = ""


def run(cases, adapter=None):
    """Yields the Outcome of each case. `adapter` is as for `tg.Scheduler`, or an index in `tg.devices()`."""
    with tempfile.TemporaryDirectory() as folder, closing(Child(adapter, Path(folder, "log"))) as child:
        features = child.start()
        groups = defaultdict(list)
        for case in cases:
            if missing := case.features - features:
                yield Outcome(case.name, "lacking a feature", detail=", ".join(sorted(missing)))
            else:
                groups[case.features, case.may_refuse and case.name].append(case)
        for group in groups.values():
            for batch in _batches(group):
                yield from _run_batch(batch, child)


def is_bad(outcome):
    return outcome.verdict in ("wrong", "aborted")


def describe(outcome):
    return f"{outcome.verdict}: {outcome.name}: {outcome.detail}"


def summarise(outcomes):
    counts = Counter(outcome.verdict for outcome in outcomes)
    values = sum(outcome.values for outcome in outcomes)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS) + f"; {values:,} values checked"


def _batches(cases):
    batch = []
    for case in cases:
        buffers = {name.replace("$", c.name) for c in (*batch, case) for name in c.buffers}
        branches = sum(c.body.count("{") for c in batch)
        if len(batch) == MOST_CASES or branches > MOST_BRANCHES or len(buffers) > MOST_BUFFERS:
            yield batch
            batch = []
        batch.append(case)
    yield batch


def _run_batch(batch, child):
    """A shader that gives no results is taken apart, to find the cases at fault."""
    shader = Shader(batch)
    status, reply = child.call(shader.text, shader.buffers)
    if status == "ran":
        for case, (name, columns) in zip(batch, shader.results, strict=True):
            outcome = _judge(case, reply[name][columns].T.reshape(ROWS, *case.result.shape))
            # Another case can be the cause: on Mesa, one endless loop ends all later ones early.
            if is_bad(outcome) and len(batch) > 1 and not is_bad(next(_run_batch([case], child))):
                outcome = outcome._replace(detail=f"only in a shader with other cases: {outcome.detail}")
            yield outcome
    elif len(batch) > 1:
        alone = [outcome for case in batch for outcome in _run_batch([case], child)]
        yield from alone
        if all(outcome.values for outcome in alone):
            name = f"{batch[0].name} and the {len(batch) - 1} cases after it, together"
            yield Outcome(name, "aborted" if status == "aborted" else "wrong", detail=_short(reply))
    else:
        allowed = batch[0].may_refuse
        # The message quotes the shader's line, which has the function's name whatever the reason is.
        named = allowed and re.search(rf"\b{allowed}\b(?!\(a)", reply)
        verdict = "wrong" if status == "refused" and not named else status
        yield Outcome(batch[0].name, verdict, detail=_short(reply))


def _short(message):
    return " ".join(message.split())[:400]


def _judge(case, got):
    arrays = [array for _, array in case.inputs]
    with np.errstate(all="ignore"):
        expected = case.expect(*arrays)
    low, high = (expected.low, expected.high) if isinstance(expected, Interval) else (expected, expected)
    low, high = np.broadcast_to(low, got.shape), np.broadcast_to(high, got.shape)
    checked = ~(np.isnan(low) | np.isnan(high))
    assert checked.any(), f"{case.name} checks nothing"
    wrong = np.argwhere(checked & ~((low <= got) & (got <= high)))
    if not len(wrong):
        return Outcome(case.name, "right", checked.sum())
    examples = {}
    for index in map(tuple, wrong[:50]):
        given = ", ".join(str(array[index[0]].squeeze().tolist()) for array in arrays)
        place = "".join(f"[{i}]" for i in index[1:]) if case.result.shape != (1,) else ""
        right = low[index].item() if low[index] == high[index] else f"{low[index]} to {high[index]}"
        examples[f"({given}){place} is {got[index].item()}, not {right}"] = None
    detail = f"{len(wrong)} of {checked.sum()} values: " + "; ".join(list(examples)[:3])
    return Outcome(case.name, "wrong", checked.sum(), detail)


class Shader:
    """Calls each case once for each row. Each scalar type has a buffer of inputs and one of results."""

    def __init__(self, cases):
        self.buffers = {}
        self.results = []  # for each case, the name of a buffer and the columns in it
        self._inputs, self._outputs = defaultdict(list), defaultdict(list)
        self._declarations, self._variables, self._main = {}, {}, []
        for number, case in enumerate(cases):
            self._call(case, f"case{number}_")
        for scalar, columns in self._inputs.items():
            self._bind(f"in_{scalar}", "read", scalar, columns)
        for scalar, parts in self._outputs.items():
            self._bind(f"out_{scalar}", "read_write", scalar, np.full((len(parts), ROWS), UNWRITTEN))
            self._store(scalar, parts)
        enable = "enable f16;" if "shader-f16" in cases[0].features else ""
        entry = f"@compute @workgroup_size({WORKGROUP}) fn main(@builtin(global_invocation_id) id: vec3u) {{"
        text, numbers = "\n".join([enable, *self._declarations, entry, *self._main, "}"]), count()
        self.text = re.sub("@binding", lambda _: f"@group(0) @binding({next(numbers)})", text)

    def _call(self, case, prefix):
        parameters = [f"{name}: {kind.text}" for name, (kind, _) in zip("abcde", case.inputs, strict=False)]
        function = f"fn $run({', '.join(parameters)}) -> {case.result.text} {{\n{case.body}\n}}"
        for text in (*case.declarations, function):
            self._declarations[text.replace("$", prefix)] = None
        self.buffers |= {name.replace("$", prefix): array for name, array in case.buffers.items()}
        arguments = ", ".join(self._load(*given) for given in case.inputs)
        self._main.append(f"let {prefix}result = {prefix}run({arguments});")
        kind, scalar = case.result, case.result.scalar.replace("bool", "u32")
        parts = self._outputs[scalar]
        self.results.append((f"out_{scalar}", slice(len(parts), len(parts) + prod(kind.shape))))
        for index in np.ndindex(kind.shape):
            part = f"{prefix}result" + ("" if kind.text == kind.scalar else "".join(f"[{i}]" for i in index))
            parts.append(f"select(0u, 1u, {part})" if kind.scalar == "bool" else part)

    def _load(self, kind, array):
        if id(array) not in self._variables:
            self._variables[id(array)] = variable = f"input{len(self._variables)}"
            scalar, test = ("u32", " != 0") if kind.scalar == "bool" else (kind.scalar, "")
            columns, start = self._inputs[scalar], len(self._inputs[scalar])
            columns.extend(array.reshape(ROWS, -1).T)
            parts = (f"in_{scalar}[{k * ROWS} + id.x]{test}" for k in range(start, len(columns)))
            self._main.append(f"let {variable} = {kind.text}({', '.join(parts)});")
        return self._variables[id(array)]

    def _store(self, scalar, parts):
        """One store in a loop compiles in half the time of one store for each part, on Mesa."""
        self._main.append(f"for (var k = 0u; k < {len(parts)}; k++) {{ var value = {scalar}();")
        self._main += [f"value = select(value, {part}, k == {k});" for k, part in enumerate(parts)]
        self._main.append(f"out_{scalar}[k * {ROWS} + id.x] = value; }}")

    def _bind(self, name, access, scalar, columns):
        self._declarations[f"@binding var<storage, {access}> {name}: array<{scalar}>;"] = None
        self.buffers[name] = np.array(columns, DTYPES[scalar])


class Child:
    """A process with a scheduler, since wgpu and drivers abort on some shaders. It restarts after one."""

    def __init__(self, adapter, log):
        self._adapter, self._log = adapter, log
        self._process = None

    def start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._adapter, theirs, self._log), daemon=True)
        self._process.start()
        theirs.close()
        return self._pipe.recv()

    def call(self, text, buffers):
        if not self._process:
            self.start()
        self._pipe.send((text, buffers))
        try:
            status, reply = self._pipe.recv() if self._pipe.poll(TIMEOUT) else ("aborted", "no answer")
        except (EOFError, ConnectionError):
            self._process.join()
            status, reply = "aborted", f"exit code {self._process.exitcode} {self._log.read_text()}"
        if status not in ("ran", "refused"):
            self.close()
        return status, reply

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(adapter, pipe, log):
    os.environ["RUST_BACKTRACE"] = "0"
    with tg.Scheduler(tg.devices()[adapter] if isinstance(adapter, int) else adapter) as gpu:
        pipe.send(gpu.devices[0].features)
        while True:
            text, arrays = pipe.recv()
            with log.open("w") as file:
                os.dup2(file.fileno(), 2)
            try:
                kernel = tg.Kernel(text)
                buffers = {name: gpu.upload(array) for name, array in arrays.items()}
                gpu.compute(kernel(**buffers), threads=ROWS).result()
                pipe.send(
                    ("ran", {n: gpu.copy_out(b).result() for n, b in buffers.items() if n[:4] == "out_"})
                )
            except tg.ShaderError as error:
                pipe.send(("refused", str(error)))
            except tg.TaskGraphError as error:
                pipe.send(("wrong", f"{type(error).__name__}: {error}"))
