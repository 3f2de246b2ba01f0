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
from taskgraph.backends.webgpu.visible_cards import without_hidden_cards
from taskgraph.choosing import fits, variable_in_force, wanted
from taskgraph.errors import DeviceError, UsageError
from taskgraph.wgsl.mends import Target, Trait

MAPPABLE = "mappable-primary-buffers"

_KINDS: dict[str, Literal["discrete", "software"]] = {"DiscreteGPU": "discrete", "CPU": "software"}
_RANKS = {"discrete": 0, "integrated": 1, "software": 2}
_opening = threading.Lock()

OPENGL = threading.RLock()
"""wgpu aborts if a thread waits long for an OpenGL context, so threads wait for this first."""


def devices() -> list[Adapter]:
    """The adapters on this machine, the best first."""
    return [adapter for adapter, _ in _adapters()]


def uses_waves(adapter: Adapter, waves: bool | None = None) -> bool:
    """Whether its transfers can and should go in waves. Unless `waves` says, only a discrete card's do."""
    return MAPPABLE in adapter.features and (adapter.kind == "discrete" if waves is None else waves)


def open_device(choice: object, waves: bool | None) -> tuple[Any, Adapter, bool]:
    """Returns a `wgpu.GPUDevice`, its description, and whether it is the caller's own."""
    found = _adapters()
    if isinstance(choice, wgpu.GPUDevice):
        return choice, _describe(choice.adapter.info, choice), True
    native = choice if isinstance(choice, wgpu.GPUAdapter) else found[pick(choice).index][1]
    # A device's features are fixed when it is made, so it gets all that any shader might need.
    features = {f for f in native.features if f.startswith(("shader-", "subgroup", "memory-decoration"))}
    features |= {"immediates", "timestamp-query"} & native.features
    if uses_waves(_describe(native.info, native), waves):
        features.add(MAPPABLE)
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
        "llvmpipe": "llvmpipe" in info["device"],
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
    natives = without_hidden_cards(wgpu.gpu.enumerate_adapters_sync())
    natives = sorted(natives, key=lambda native: (_RANKS[_kind(native.info)], _is_opengl(native)))
    if natives and _kind(natives[0].info) != "software" and not _is_opengl(natives[0]):
        # A card's OpenGL adapter is the same card again, and may not even open.
        natives = [n for n in natives if _kind(n.info) == "software" or not _is_opengl(n) or _is_asked_for(n)]
    return os.getpid(), [
        (_describe(native.info, native, index), native) for index, native in enumerate(natives)
    ]


def pick(choice: object) -> Adapter:
    adapters = devices()
    if isinstance(choice, str | None):
        return wanted(adapters, choice)[0]
    if isinstance(choice, Adapter) and choice.index < len(adapters):
        return adapters[choice.index]
    raise UsageError(
        f"a device is part of a name, an entry of devices(), or a wgpu.GPUDevice, not {type(choice).__name__}"
    )


def _is_asked_for(native: Any) -> bool:
    variable = variable_in_force()
    return variable is not None and fits(_describe(native.info, native), variable)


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
