"""Which adapters are listed and taken, on made-up machines."""

import functools
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import wgpu

import taskgraph as tg
from taskgraph.backends.webgpu import adapters, visible_cards

NAME, BACKEND, VISIBLE = "WGPUPY_WGPU_ADAPTER_NAME", "WGPU_BACKEND_TYPE", "CUDA_VISIBLE_DEVICES"

OTHERS = ["llvmpipe CPU Vulkan cpu", "Iris IntegratedGPU Vulkan iris"]
ONE_CARD = [*OTHERS, "H100 DiscreteGPU Vulkan a", "H100/PCIe Unknown OpenGL gl"]
THREE_CARDS = [*OTHERS, *(f"H100 DiscreteGPU Vulkan {uuid}" for uuid in "abc"), "H100 DiscreteGPU D3D12 dx"]

FAKE_CUDA = """
#include <stdlib.h>
int cuInit(unsigned flags) { return atoi(getenv("STATUS")); }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int number) { *device = 7 + number; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { for (int i = 0; i < 16; i++) uuid[i] = device; return 0; }
"""


@pytest.fixture
def machine(monkeypatch):
    """A form is a name, type, backend and UUID. `cuda` is what CUDA sees. Returns the listed UUIDs."""

    def make(forms, cuda=None, **variables):
        natives = []
        for name, kind, backend, uuid in map(str.split, forms):
            vendor = 0x10DE if "H100" in name else 1
            info = {"device": name, "adapter_type": kind, "backend_type": backend, "vendor_id": vendor}
            natives.append(SimpleNamespace(info=info, features=(), limits={"uuid": uuid}))
        vulkan = [form.split()[::3] for form in forms if "Vulkan" in form]

        def ask_drivers():
            assert cuda is not None, "there was no need to ask"
            return {"vulkan": vulkan, "cuda": list(cuda)}

        for name in (NAME, BACKEND, VISIBLE):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: natives)
        monkeypatch.setattr(adapters, "_enumerate", functools.cache(adapters._enumerate.__wrapped__))
        monkeypatch.setattr(visible_cards, "_ask_drivers", cuda if callable(cuda) else ask_drivers)
        return " ".join(adapter.limits["uuid"] for adapter in tg.devices())

    return make


@pytest.mark.parametrize(
    ("variables", "device", "taken"),
    [
        ({}, None, "a"),
        ({NAME: "", BACKEND: "Undefined"}, None, "a"),
        ({NAME: "Iris"}, None, "iris"),
        ({NAME: "(CPU) via Vulkan"}, None, "cpu"),
        ({NAME: "(Unknown) via OpenGL"}, None, "gl"),
        ({BACKEND: " OpenGL "}, None, "gl"),
        ({BACKEND: "Vulkan"}, None, "a"),
        ({NAME: "Iris", BACKEND: "OpenGL"}, None, "iris"),
        ({NAME: "absent"}, "software", "cpu"),
        ({BACKEND: "OpenGL"}, "h100", "a"),
    ],
)
def test_wgpus_variables_choose_the_default(machine, caplog, variables, device, taken):
    machine(ONE_CARD, **variables)
    assert adapters.pick(device).limits["uuid"] == taken and not caplog.text


@pytest.mark.parametrize(("variable", "value"), [(NAME, "iris"), (BACKEND, "Metal")])
def test_a_variable_that_fits_no_adapter_is_an_error(machine, variable, value):
    assert machine(ONE_CARD, **{variable: value}) == "a iris cpu"
    with pytest.raises(tg.DeviceError, match=f"no adapter fits {variable}='{value}'. There is: H100"):
        tg.Scheduler()


def test_an_unknown_backend_is_ignored_with_a_warning(machine, caplog):
    machine(ONE_CARD, **{BACKEND: "opengl"})
    assert adapters.pick(None).name == "H100" and "'opengl' is ignored" in caplog.text


@pytest.mark.mesa
@pytest.mark.parametrize(("variable", "value"), [(NAME, "(CPU) via OpenGL"), (BACKEND, "Vulkan")])
def test_the_choice_is_wgpus_own(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with tg.Scheduler() as gpu:
        assert gpu.wgpu_device().adapter.summary == wgpu.gpu.request_adapter_sync().summary


@pytest.mark.parametrize(
    ("forms", "setting", "cuda", "listed"),
    [
        (ONE_CARD, "0", None, "a iris cpu"),
        (ONE_CARD, "GPU-a", "a", "a iris cpu"),
        (THREE_CARDS, "0", "c", "c iris cpu"),
        (THREE_CARDS, "2,1", "ba", "b a iris cpu"),
        (THREE_CARDS, "0,1,2", "cab", "c a b dx iris cpu"),
        (THREE_CARDS, "0,3", "zb", "b iris cpu"),
        ([*ONE_CARD, "H100 DiscreteGPU Vulkan a"], "0", "a", "a iris cpu"),
        (OTHERS, "", None, "iris cpu"),
    ],
)
def test_only_the_cards_that_cuda_sees_are_listed(machine, caplog, forms, setting, cuda, listed):
    assert machine(forms, cuda, **{VISIBLE: setting}) == listed and not caplog.text


@pytest.mark.parametrize(("setting", "cuda"), [("", None), ("-1,0", None), ("NoDevFiles", None), ("1", "")])
def test_hiding_every_card_is_said(machine, caplog, setting, cuda):
    assert machine(ONE_CARD, cuda, **{VISIBLE: setting}) == "iris cpu"
    assert "hides every NVIDIA card" in caplog.text
    with pytest.raises(tg.DeviceError, match=VISIBLE):
        tg.Scheduler("h100")


def test_cards_that_cannot_be_told_apart_stay_with_a_warning(machine, caplog, monkeypatch, tmp_path):
    (tmp_path / "script.py").write_text("raise OSError('there is no libcuda')")
    monkeypatch.setattr(visible_cards, "_SCRIPT", tmp_path / "script.py")
    for forms, ask, reason, listed in [
        (THREE_CARDS, visible_cards._ask_drivers, "there is no libcuda", "a b c dx iris cpu"),
        (THREE_CARDS, lambda: {"vulkan": [["H100", "a"]], "cuda": []}, "different", "a b c dx iris cpu"),
        (["H100 DiscreteGPU D3D12 a", "H100 DiscreteGPU D3D12 b"], None, "only Vulkan", "a b"),
    ]:
        assert machine(forms, ask, **{VISIBLE: "1"}) == listed
        assert "is not followed" in caplog.messages[-1] and reason in caplog.messages[-1]


@pytest.mark.mesa
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a stand-in for libcuda")
def test_the_script_reads_vulkan_and_cuda(monkeypatch, tmp_path):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=FAKE_CUDA, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("STATUS", "0")
    answer = visible_cards._ask_drivers()
    assert answer["cuda"] == ["07" * 16, "08" * 16]
    infos = [native.info for native in wgpu.gpu.enumerate_adapters_sync()]
    assert [name for name, _ in answer["vulkan"]] == [
        i["device"] for i in infos if i["backend_type"] == "Vulkan"
    ]
    assert any(bytes.fromhex(uuid).startswith(b"mesa") for _, uuid in answer["vulkan"])
    monkeypatch.setenv("STATUS", "100")
    assert visible_cards._ask_drivers()["cuda"] == []
    monkeypatch.setenv("STATUS", "999")
    with pytest.raises(visible_cards._Unknown, match="error 999"):
        visible_cards._ask_drivers()


@pytest.mark.parametrize(
    ("kind", "is_mappable", "waves", "used"),
    [
        ("discrete", True, None, True),
        ("discrete", True, False, False),
        ("discrete", False, None, False),
        ("discrete", False, True, False),
        ("integrated", True, None, False),
        ("integrated", True, True, True),
        ("software", True, None, False),
    ],
)
def test_waves_need_the_feature_and_are_the_default_on_discrete_cards(kind, is_mappable, waves, used):
    features = frozenset(["mappable-primary-buffers"] if is_mappable else [])
    assert adapters.uses_waves(tg.Adapter("made up", kind, "Vulkan", features, {}), waves) is used


@pytest.mark.parametrize("waves", [None, False, True])
def test_a_device_gets_mappable_buffers_only_for_waves(waves):
    with tg.Scheduler(waves=waves) as gpu:
        [adapter] = gpu.devices
    used = adapter.kind == "discrete" if waves is None else waves
    assert ("mappable-primary-buffers" in adapter.features) is used
