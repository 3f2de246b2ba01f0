"""Finding adapters, and opening a device on one."""

import functools
import logging
import os
import re
import threading
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any, Literal

import wgpu

from taskgraph.backends.adapter import Adapter
from taskgraph.errors import DeviceError, UsageError
from taskgraph.wgsl.mends import Target, Trait

MAPPABLE = "mappable-primary-buffers"

_KINDS: dict[str, Literal["discrete", "software"]] = {"DiscreteGPU": "discrete", "CPU": "software"}
_RANKS = {"discrete": 0, "integrated": 1, "software": 2}
_NO_ADAPTER = (
    "no GPU adapter was found. Install your card's Vulkan, Metal or DirectX 12 driver. Without a card, "
    "install Mesa's software driver: `apt-get install mesa-vulkan-drivers` on Debian or Ubuntu, or "
    "conda-forge's mesa-lavapipe and libvulkan-loader"
)
_opening = threading.Lock()

OPENGL = threading.RLock()
"""wgpu aborts if a thread waits long for an OpenGL context, so threads wait for this first."""


def devices() -> list[Adapter]:
    """The adapters on this machine, the best first."""
    return [adapter for adapter, _ in _adapters()]


def open_device(choice: object, waves: bool | None) -> tuple[Any, Adapter, bool]:
    """Returns a `wgpu.GPUDevice`, its description, and whether it is the caller's own."""
    found = _adapters()
    if isinstance(choice, wgpu.GPUDevice):
        return choice, _describe(choice.adapter.info, choice), True
    native = choice if isinstance(choice, wgpu.GPUAdapter) else found[pick(choice).index][1]
    # A device's features are fixed when it is made, so it gets all that any shader might need.
    features = {f for f in native.features if f.startswith(("shader-", "subgroup", "memory-decoration"))}
    features |= {"immediates", "timestamp-query"} & native.features
    if waves or (waves is None and native.info["adapter_type"] == "DiscreteGPU"):
        features |= {MAPPABLE} & native.features
    logger = logging.getLogger("wgpu")
    with _opening, OPENGL if _is_opengl(native) else nullcontext():
        logger.addFilter(_is_not_about_mappable)
        try:
            device = native.request_device_sync(label="taskgraph", required_features=sorted(features))
        except RuntimeError as error:
            raise DeviceError(f"cannot open {native.summary}: {error}") from error
        finally:
            logger.removeFilter(_is_not_about_mappable)
    index = next((adapter.index for adapter, other in found if other is native), 0)
    return device, _describe(native.info, device, index), False


def shader_target(device: Any) -> Target:
    info = device.adapter.info
    mesa = re.search(r"Mesa (\d+)", info["description"])
    traits: dict[Trait, bool] = {
        "OpenGL": _is_opengl(device.adapter),
        "not Vulkan": info["backend_type"] != "Vulkan",
        "old Mesa": "llvmpipe" in info["device"] and mesa is not None and int(mesa[1]) < 26,
    }
    return frozenset(trait for trait, holds in traits.items() if holds)


def _adapters() -> list[tuple[Adapter, Any]]:
    with _opening:
        process, found = _enumerate()
    if process != os.getpid():
        raise UsageError(
            "GPU drivers do not survive a fork: start processes with multiprocessing's 'spawn' method"
        )
    return found


@functools.cache
def _enumerate() -> tuple[int, list[tuple[Adapter, Any]]]:
    natives = sorted(
        wgpu.gpu.enumerate_adapters_sync(),
        key=lambda a: (_RANKS[_kind(a.info)], _is_opengl(a)),
    )
    if natives and _kind(natives[0].info) != "software" and not _is_opengl(natives[0]):
        # A card's OpenGL adapter is the same card again, and may not even open.
        natives = [a for a in natives if _kind(a.info) == "software" or not _is_opengl(a)]
    return os.getpid(), [
        (_describe(native.info, native, index), native) for index, native in enumerate(natives)
    ]


def pick(choice: object) -> Adapter:
    adapters = devices()
    if not adapters:
        raise DeviceError(_NO_ADAPTER)
    if choice is None:
        return adapters[0]
    if isinstance(choice, Adapter) and choice.index < len(adapters):
        return adapters[choice.index]
    if not isinstance(choice, str):
        kind = type(choice).__name__
        raise UsageError(
            f"a device is part of a name, an entry of devices(), or a wgpu.GPUDevice, not {kind}"
        )
    for adapter in adapters:
        if choice.casefold() in str(adapter).casefold():
            return adapter
    raise DeviceError(f"no adapter's name holds {choice!r}. There is: {'; '.join(map(str, adapters))}")


def _is_opengl(native: Any) -> bool:
    return bool(native.info["backend_type"].startswith("OpenGL"))


def _kind(info: Any) -> Literal["discrete", "integrated", "software"]:
    return _KINDS.get(info["adapter_type"], "integrated")


def _describe(info: Any, holder: Any, index: int = 0) -> Adapter:
    limits = MappingProxyType(dict(holder.limits))
    return Adapter(
        info["device"], _kind(info), info["backend_type"], frozenset(holder.features), limits, index
    )


def _is_not_about_mappable(record: logging.LogRecord) -> bool:
    """wgpu warns that kernels would be slow on mapped buffers. Only the copy kernel touches them."""
    return "MAPPABLE_PRIMARY_BUFFERS" not in record.getMessage()
