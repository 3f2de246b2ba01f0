"""After a cancellation at any step, `recover` gives each buffer as the nodes that did run left it."""

import contextlib
import dataclasses

import numpy as np
import pytest

import taskgraph as tg
from taskgraph.units import MiB
from tests.engine.programs import (
    MIX,
    Call,
    Program,
    declare,
    mix,
    new_host,
    random_limit,
    random_program,
    run_in_order,
)
from tests.engine.simulated import Checked
from tests.engine.test_invariants import SEEDS

CHECKED = tg.Kernel(MIX, name="mix", checked=True)


def has_run(event):
    try:
        event.result()
    except (tg.Cancelled, tg.NodeError):
        return False
    return True


def contents_after(program, ran):
    calls = [
        dataclasses.replace(call, after=[]) for call, kept in zip(program.calls, ran, strict=True) if kept
    ]
    reads = [Call("fetch", [(index, 0, rows)]) for index, rows in enumerate(program.rows)]
    results = run_in_order(Program(program.rows, program.homes, calls + reads)).results
    return [results[len(calls) + index] for index in range(len(reads))]


@pytest.mark.parametrize("seed", sorted({*SEEDS, 45, 136, 158}))  # each of these reaches a rare order
@pytest.mark.parametrize("checked", [False, True])
def test_a_buffer_is_as_the_nodes_that_ran_left_it_or_is_said_to_be_gone(seed, checked, monkeypatch):
    monkeypatch.setattr("tests.engine.programs.mix", CHECKED if checked else mix)
    devices, limit = 1 + seed % 3 // 2, random_limit(seed)
    program = random_program(seed, calls=40, devices=devices, steps=False)
    # A dropped download may write a part of the host array, which later uploads would read.
    program.calls = [c for c in program.calls if c.verb not in ("free", "copy_out")]
    for call in program.calls:
        call.after = []
    recovered = 0
    for steps in 0, 5, 20, 45, 90:
        simulation = Checked(seed + steps, limit, devices)
        with simulation.scope.scope() as scope:
            events, buffers = declare(program, scope, new_host())
            simulation.steps(steps)
            scope.cancel()
            ran = list(map(has_run, events))
            for index, (buffer, expected) in enumerate(
                zip(buffers, contents_after(program, ran), strict=True)
            ):
                dropped = [c for c, kept in zip(program.calls, ran, strict=True) if not kept]
                dropped = [c for c in dropped if c.verb != "fetch" and c.buffers[-1][0] == index]
                try:
                    scope.recover(buffer).result()
                except tg.NodeError as error:
                    assert "given up" in str(error) and (limit or devices > 1)
                    assert any(c.verb == "copy" or c.buffers[-1] == (index, 0, len(buffer)) for c in dropped)
                    continue
                found, recovered = scope.copy_out(buffer).result(), recovered + 1
                np.testing.assert_array_equal(found, expected)
        simulation.assert_at_rest()
    assert recovered


def test_a_long_upload_that_a_scope_left_half_done_cannot_be_recovered():
    outcomes = set()
    for steps in range(0, 60, 3):
        simulation = Checked(0, 4 * MiB)
        with simulation.scope.scope() as scope:
            scope.fill(x := scope.buffer(3 * MiB, "u1"), 1).result()
            with contextlib.suppress(InterruptedError), scope.scope() as inner:
                upload = inner.copy_in(x, np.full(x.size, 5, "u1"))
                simulation.steps(steps)
                raise InterruptedError
            outcomes.add(is_known := has_run(scope.recover(x)))
            if is_known:
                assert (scope.copy_out(x).result() == (5 if has_run(upload) else 1)).all()
    assert outcomes == {True, False}


def fail(view):
    view[...] = 9
    raise OSError


@pytest.mark.parametrize("seed", range(4))
def test_a_failed_upload_leaves_zeros_and_never_the_last_user_s_data(seed):
    simulation = Checked(seed)
    with simulation.scope.scope() as scope:
        for _ in range(8):
            with scope.scope() as other:
                other.fill(other.buffer(1000, "u4"), 7)
        x = scope.buffer(1000, "u4")
        assert not has_run(scope.copy_in(x, fail))
        scope.fill(x[:10], 1)
        scope.recover(x)
        assert scope.copy_out(x).result().tolist() == [1] * 10 + [0] * 990


@pytest.mark.parametrize("seed", range(4))
def test_a_failed_upload_leaves_a_spilled_buffer_as_it_was(seed):
    simulation, values = Checked(seed, MiB), np.arange(150_000, dtype="u4")
    with simulation.scope.scope() as scope:
        x = scope.upload(values)
        scope.fill(other := scope.buffer(values.shape, "u4"), 7).result()
        scope.free(other)
        assert simulation.stats().spilled_bytes and not has_run(scope.copy_in(x, fail))
        scope.recover(x)
        np.testing.assert_array_equal(scope.copy_out(x).result(), values)


@pytest.mark.parametrize("seed", range(4))
def test_content_that_was_given_up_is_never_passed_off_as_zeros(seed):
    simulation = Checked(seed, MiB)
    with simulation.scope.scope() as scope:
        scope.fill(x := scope.buffer(150_000, "u4"), 3).result()
        scope.fill(x, 4, after=scope.event())
        scope.fill(scope.buffer(150_000, "u4"), 7).result()
        scope.cancel()
        with pytest.raises(tg.NodeError, match="given up to make room"):
            scope.recover(x).result()
        assert not has_run(scope.copy_out(x))
        scope.fill(x, 5)
        scope.recover(x)
        assert set(scope.copy_out(x).result()) == {5}
