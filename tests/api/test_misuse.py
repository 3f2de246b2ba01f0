"""A mistake that shows at the call raises there, names its cause, and leaves the scheduler usable."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import taskgraph as tg
from tests.api.support import bump, evaluate, kernel, next_line, out, plain_device, ramp, read
from tests.kernels import add_one, double, scale

# Each gets the scheduler, and a buffer of four f32.
MISUSES = {
    "negative shape": (lambda g, x: g.buffer((2, -1), "f4"), "negative length"),
    "float shape": (lambda g, x: g.buffer(2.0, "f4"), "shape is an int"),
    "too many axes": (lambda g, x: g.buffer((1,) * 65, "f4"), "shape|dimensions"),
    "empty but absurd": (lambda g, x: g.buffer((0, 2**70), "f4"), "shape"),
    "unknown dtype": (lambda g, x: g.buffer(4, "f32"), "'f32' is not a dtype"),
    "no dtype": (lambda g, x: g.buffer(4, None), "needs a dtype"),
    "object dtype": (lambda g, x: g.buffer(4, object), "references to objects"),
    "huge buffer": (lambda g, x: g.buffer(2**61, "u2"), "max-buffer-size.*split"),
    "absent device": (lambda g, x: g.buffer(4, "f4", device=1), "devices are 0 to 0"),
    "device by name": (lambda g, x: g.buffer(4, "f4", device="gpu"), "index"),
    "negative device": (lambda g, x: g.upload([1], device=-1), "index"),
    "object array": (lambda g, x: g.upload(np.array([{}, {}])), "references to objects"),
    "ragged list": (lambda g, x: g.upload([[1], [2, 3]]), "ragged"),
    "text": (lambda g, x: g.upload("data.npy"), "not array data"),
    "masked array": (lambda g, x: g.upload(np.ma.masked_less(ramp(4), 2)), "filled"),
    "upload of a buffer": (lambda g, x: g.upload(x), "lies on the device"),
    "source's shape": (lambda g, x: g.copy_in(x, ramp(5)), r"\(5,\).*\(4,\)"),
    "source to reshape": (lambda g, x: g.copy_in(x, ramp(4).reshape(2, 2)), "reshape"),
    "source's dtype": (lambda g, x: g.copy_in(x, np.zeros(4)), "float64.*float32.*astype"),
    "too few bytes": (lambda g, x: g.copy_in(x, b"abc"), "3 bytes.*16"),
    "no source": (lambda g, x: g.copy_in(x, None), "None is not array data"),
    "swapped copy_in": (lambda g, x: g.copy_in(ramp(4), x), "expected a Buffer.*ndarray"),
    "graph input": (lambda g, x: g.copy_in(x, tg.Graph().input("a")), "only in that graph"),
    "graph output": (lambda g, x: g.copy_out(x, tg.Graph().output("a")), "only in that graph"),
    "target's shape": (lambda g, x: g.copy_out(x, ramp(3)), r"target has shape \(3,\)"),
    "target's dtype": (lambda g, x: g.copy_out(x, np.zeros(4)), "target has dtype float64"),
    "read-only target": (lambda g, x: g.copy_out(x, bytes(16)), "read-only"),
    "broadcast target": (lambda g, x: g.copy_out(x, np.broadcast_to(ramp(1), 4)), "overlap each other"),
    "list as target": (lambda g, x: g.copy_out(x, [0] * 4), "cannot be written in place"),
    "buffer as target": (lambda g, x: g.copy_out(x, x), "copy it there with copy"),
    "copy of another shape": (lambda g, x: g.copy(x, x[:2]), r"\(4,\).*\(2,\)"),
    "copy of another dtype": (lambda g, x: g.copy(x, g.buffer(4, "i4")), "float32.*int32"),
    "copy of an array": (lambda g, x: g.copy(ramp(4), x), "expected a Buffer"),
    "fill with text": (lambda g, x: g.fill(x, "1"), "cannot be converted to float32"),
    "fill out of range": (lambda g, x: g.fill(g.buffer(4, "u1"), 256), "256 does not fit uint8"),
    "fill with a fraction": (lambda g, x: g.fill(g.buffer(4, "i4"), 0.5), "0.5 does not fit int32"),
    "fill of another shape": (lambda g, x: g.fill(x, [1, 2]), "trailing dimensions"),
    "free of a view": (lambda g, x: g.free(x[:2]), "view cannot be freed"),
    "free of an array": (lambda g, x: g.free(ramp(4)), "expected a Buffer"),
    "reversed view": (lambda g, x: x[::-1], "positive steps"),
    "view by a list": (lambda g, x: x[[0, 1]], "positive steps"),
    "view by a bool": (lambda g, x: x[True], "positive steps"),
    "view of columns": (lambda g, x: x[:, 0], "too many indices for a 1-d"),
    "column out of range": (lambda g, x: x.reshape(2, 2)[:, 2], "outside axis 1, of length 2"),
    "two ellipses": (lambda g, x: x[..., ...], "one ellipsis"),
    "reshape to another size": (lambda g, x: x.reshape(3, -1), r"\(4,\) cannot take the shape \(3, -1\)"),
    "view as a larger dtype": (lambda g, x: x[:3].view("f8"), "12 bytes"),
    "view in another byte order": (lambda g, x: x.view(">f4"), "native byte order"),
    "view with gaps in a kernel": (lambda g, x: add_one(data=x[::2]), "'data'.*gaps"),
    "row out of range": (lambda g, x: x[4], "outside a buffer of 4 rows"),
    "view of 0-d": (lambda g, x: x[0][:], "0-d"),
    "buffer as array": (lambda g, x: np.asarray(x), "copy_out"),
    "pickled buffer": (lambda g, x: pickle.dumps(x), "cannot be pickled"),
    "duplicated buffer": (lambda g, x: copy.copy(x), "duplicated"),
    "unbound kernel": (lambda g, x: g.compute(add_one, threads=4), "bind it first"),
    "no grid": (lambda g, x: g.compute(add_one(data=x)), "exactly one of"),
    "two grids": (lambda g, x: g.compute(add_one(data=x), threads=4, workgroups=1), "exactly one of"),
    "negative threads": (lambda g, x: g.compute(add_one(data=x), threads=-1), "none negative"),
    "fractional threads": (lambda g, x: g.compute(add_one(data=x), threads=4 / 2), "whole number"),
    "four axes": (lambda g, x: g.compute(add_one(data=x), workgroups=(1, 1, 1, 1)), "up to three"),
    "threads from a buffer": (lambda g, x: g.compute(add_one(data=x), threads=x), "whole number"),
    "deep grid": (lambda g, x: g.compute(add_one(data=x), workgroups=(1, 1, 2**32)), "along each axis"),
    "counts of f32": (lambda g, x: g.compute(add_one(data=x), workgroups=x[:3]), "three uint32"),
    "misspelt binding": (lambda g, x: add_one(dta=x), "did you mean 'data'"),
    "missing binding": (lambda g, x: scale(data=x), r"missing a value for 'by' \(f32\)"),
    "array as storage": (lambda g, x: add_one(data=ramp(4)), "'data'.*upload"),
    "vector for a scalar": (lambda g, x: scale(data=x, by=[1, 2]), "'by'"),
    "empty input": (lambda g, x: g.compute(double(a=g.buffer(0, "f4"), b=x), threads=4), "'a'.*is empty"),
    "after a buffer": (lambda g, x: bump(g, x, after=x), "ordered without it"),
    "after a number": (lambda g, x: bump(g, x, after=[1]), "event or several, not int"),
    "host of a value": (lambda g, x: g.host(3), "takes a function"),
    "event failed with text": (lambda g, x: g.event().fail("why"), "takes an exception"),
    "timeout as text": (lambda g, x: g.event().result("1"), "timeout"),
    "negative room": (lambda g, x: g.room(-1), "number of nodes"),
    "scope not entered": (lambda g, x: g.scope().buffer(4, "f4"), "with gpu.scope()"),
    "map of a value": (lambda g, x: g.map(3, []), "takes a function"),
    "map over a number": (lambda g, x: g.map(print, 3), "iterable"),
    "none ahead": (lambda g, x: g.map(print, [], ahead=0), "at least 1"),
    "map with no event": (lambda g, x: list(g.map(lambda s, i: x, [1])), "must return an event"),
    "loan of a view": (lambda g, x: g.lend(x[:2]), "whole buffer"),
    "adoption of an array": (lambda g, x: g.adopt(ramp(4), 4, "f4"), "wgpu.GPUBuffer"),
    "absent wgpu device": (lambda g, x: g.wgpu_device(1), "0 to 0"),
}


@pytest.fixture(scope="module")
def shared():
    with tg.Scheduler() as scheduler:
        yield scheduler


@pytest.mark.parametrize(("misuse", "message"), MISUSES.values(), ids=MISUSES)
def test_a_misuse_raises_at_the_call(shared, misuse, message):
    x = shared.upload(ramp(4))
    with pytest.raises(tg.UsageError, match=message):
        misuse(shared, x)
    bump(shared, x)
    assert read(shared, x).tolist() == [1, 2, 3, 4]


USES = {
    "copy_in": lambda g, x: g.copy_in(x, ramp(4)),
    "copy_out": lambda g, x: g.copy_out(x),
    "view": lambda g, x: g.copy_out(x[1:]),
    "copy from": lambda g, x: g.copy(x, g.buffer(4, "f4")),
    "copy into": lambda g, x: g.copy(g.buffer(4, "f4"), x),
    "fill": lambda g, x: g.fill(x, 0),
    "compute": bump,
    "lend": lambda g, x: g.lend(x),
}
every_use = pytest.mark.parametrize("use", USES.values(), ids=USES)


@every_use
def test_a_use_after_free_names_both_lines(shared, use):
    declared = next_line()
    x = shared.buffer(4, "f4", name="weights")
    freed = next_line()
    shared.free(x)
    with pytest.raises(tg.UsageError, match=f"'weights'.*{declared}.*was freed at {freed}"):
        use(shared, x)


@every_use
def test_a_use_after_its_scope(shared, use):
    with shared.scope() as scope:
        x = scope.buffer(4, "f4")
    with pytest.raises(tg.UsageError, match="freed when its scope was left"):
        use(shared, x)


@every_use
def test_a_graphs_buffer(shared, use):
    with pytest.raises(tg.UsageError, match="belongs to another scheduler or graph"):
        use(shared, tg.Graph().buffer(4, "f4"))


def test_another_schedulers_buffer_and_event(shared, scheduler):
    x, event = scheduler.buffer(4, "f4"), scheduler.host(int)
    for misuse in (
        lambda: shared.free(x),
        lambda: bump(shared, x),
        lambda: shared.host(print, event),
        lambda: shared.host(print, after=event),
        lambda: list(shared.map(lambda scope, item: event, [1])),
    ):
        with pytest.raises(tg.UsageError, match="belongs to another scheduler"):
            misuse()


def test_a_call_made_before_its_buffer_was_freed(shared):
    x = shared.buffer(4, "f4")
    call = add_one(data=x)
    shared.free(x)
    with pytest.raises(tg.UsageError, match="was freed"):
        shared.compute(call, threads=4)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"memory_limit": "lots"}, tg.UsageError, "'256MiB'"),
        ({"memory_limit": 1.5}, tg.UsageError, "whole bytes"),
        ({"memory_limit": "1023KiB"}, tg.UsageError, "smallest limit, 1 MiB"),
        ({"memory_limit": 0}, tg.UsageError, "smallest limit"),
        ({"device": []}, tg.UsageError, "empty"),
        ({"device": 1.5}, tg.UsageError, "part of a name"),
        ({"device": "abacus"}, tg.DeviceError, "'abacus'. There is: .+"),
    ],
)
def test_a_scheduler_with_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        tg.Scheduler(**options)


@pytest.mark.parametrize(
    ("source", "message"),
    [(3, "WGSL text or a Path"), ("blur.wgsl", r"Path\('blur.wgsl'\)"), (Path("absent.wgsl"), "cannot read")],
)
def test_a_kernel_with_a_bad_source(source, message):
    with pytest.raises(tg.UsageError, match=message):
        tg.Kernel(source)


@pytest.mark.parametrize("statement", ["out[0] = ;", "out[0] = 1.5f;", "out[0] = nonesuch(1);"])
def test_a_bad_shader_names_file_and_line_with_a_caret(shared, tmp_path, statement):
    path = tmp_path / "broken.wgsl"
    path.write_text(
        f"@group(0) @binding(0) var{out()};\n@compute @workgroup_size(1) fn main() {{\n{statement}\n}}"
    )
    with pytest.raises(tg.ShaderError, match=r"(?s)broken\.wgsl:3:.*\^"):
        shared.compute(tg.Kernel(path)(out=shared.buffer(1, "u4")), threads=1)


def test_a_texture_is_refused():
    with pytest.raises(tg.ShaderError, match="buffers only"):
        kernel("out[0] = textureDimensions(image).x;", out(), " image: texture_2d<f32>")


def test_a_buffer_for_an_immediate(shared):
    echo = kernel("out[i] = n;", out(), prelude="var<immediate> n: u32;")
    with pytest.raises(tg.UsageError, match="'n' is an immediate"):
        evaluate(shared, echo, n=shared.buffer((), "u4"))


def test_too_wide_a_workgroup(shared):
    most = shared.devices[0].limits["max-compute-workgroup-size-x"]
    with pytest.raises(tg.ShaderError, match=f"{most + 1} wide.*max-compute-workgroup-size-x.*{most}"):
        evaluate(shared, kernel("out[i] = 1u;", out(), size=most + 1))


def test_the_limits_of_a_modest_device():
    limits = {"max-storage-buffer-binding-size": 1 << 27, "max-storage-buffers-per-shader-stage": 8}
    names = "abcdefgh"
    body = "out[i] = " + " + ".join(f"{name}[i]" for name in names) + ";"
    total = kernel(body, out(), *(f"<storage> {name}: array<u32>" for name in names))
    with tg.Scheduler(plain_device(required_limits=limits)) as gpu:
        with pytest.raises(tg.UsageError, match=r"'data'.*134217732 bytes.*134217728 bytes.*views"):
            gpu.compute(add_one(data=gpu.buffer((1 << 25) + 1, "f4")), threads=1)
        with pytest.raises(tg.ShaderError, match=r"9 storage buffers.* is 8"):
            evaluate(gpu, total, **dict.fromkeys(names, gpu.buffer(1, "u4")))


def test_an_event_is_completed_once(shared):
    event = shared.event()
    event.set(1)
    with pytest.raises(tg.UsageError, match="completed already"):
        event.set(2)
    assert event.result() == 1


def test_too_many_pending_nodes_names_the_way_to_wait(scheduler, monkeypatch):
    monkeypatch.setattr("taskgraph.api.declaring.MOST_PENDING", 100)
    x, gate = scheduler.buffer(1, "f4"), scheduler.event()
    with pytest.raises(tg.UsageError, match=r"100 nodes are pending.*room\(\)"):
        for _ in range(200):
            bump(scheduler, x, after=gate)
    gate.set()
    scheduler.room(0).result()
    assert 90 < read(scheduler, x)[0] <= 110


def test_every_error_is_a_taskgraph_error():
    errors = [
        each for each in vars(tg).values() if isinstance(each, type) and issubclass(each, BaseException)
    ]
    assert {tg.Cancelled, tg.MemoryLimitError, tg.NodeError, tg.DeviceLostError} <= set(errors)
    assert all(issubclass(error, tg.TaskGraphError) for error in errors)
