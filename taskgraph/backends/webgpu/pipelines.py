"""Shader modules and pipelines, each made once.

Layouts are explicit, built from the library's own reading of the shader, so wgpu checks that reading.
"""

from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import wgpu

from taskgraph.backends.webgpu import native
from taskgraph.backends.webgpu.shader_errors import shader_error
from taskgraph.graph.launches import Shader
from taskgraph.wgsl import Binding
from taskgraph.wgsl.mends import Code, Target, mend
from taskgraph.wgsl.source import sendable


@dataclass(slots=True, eq=False)
class Group:
    layout: Any
    members: list[int]
    """By binding number, their positions among the bindings that the shader uses."""


@dataclass(slots=True, eq=False)
class Pipeline:
    owner: Any
    handle: int
    groups: list[Group]


class Pipelines:
    def __init__(self, device: Any, exclusive: AbstractContextManager[object], target: Target) -> None:
        self._device, self._exclusive, self._target = device, exclusive, target
        self._modules: dict[str, tuple[Any, Code]] = {}
        self.compiled: dict[str, Pipeline] = {}

    def module(self, kernel: Shader) -> tuple[Any, Code]:
        if kernel.key not in self._modules:
            code = mend(kernel.interface, self._target, checked=kernel.checked, folded=kernel.folded)
            try:
                module = native.create_shader_module(
                    self._device, sendable(code.source.text), _label(kernel), kernel.bounded_loops
                )
            except wgpu.GPUError as error:
                if is_loss(error):
                    raise
                raise shader_error(kernel, code, error) from None
            self._modules[kernel.key] = module, code
        return self._modules[kernel.key]

    def compile(self, kernel: Shader) -> Pipeline:
        with self._exclusive:
            return self._compile(kernel)

    def _compile(self, kernel: Shader) -> Pipeline:
        members: defaultdict[int, list[tuple[int, Binding]]] = defaultdict(list)
        immediate = None
        for position, binding in sorted(enumerate(kernel.bound), key=lambda pair: pair[1].binding or 0):
            if binding.group is None:
                immediate = position
            else:
                members[binding.group].append((position, binding))
        module, code = self.module(kernel)
        try:
            groups = [self._group(members[index]) for index in range(max(members, default=-1) + 1)]
            layout = self._device.create_pipeline_layout(
                bind_group_layouts=[group.layout for group in groups],
                immediate_size=0 if immediate is None else (kernel.bound[immediate].min_size + 3) & ~3,
            )
            pipeline = self._device.create_compute_pipeline(
                label=_label(kernel),
                layout=layout,
                compute={"module": module, "entry_point": code.entry_point, "constants": code.constants},
            )
        except wgpu.GPUError as error:
            if is_loss(error):
                raise
            raise shader_error(kernel, code, error) from None
        compiled = self.compiled[kernel.key] = Pipeline(pipeline, native.handle(pipeline), groups)
        return compiled

    def _group(self, members: list[tuple[int, Binding]]) -> Group:
        entries = [
            {
                "binding": binding.binding,
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {
                    "type": binding.buffer_type,
                    "has_dynamic_offset": binding.space == "uniform",
                    "min_binding_size": binding.min_size,
                },
            }
            for _, binding in members
        ]
        return Group(
            self._device.create_bind_group_layout(entries=entries), [position for position, _ in members]
        )


def is_loss(error: Exception) -> bool:
    return "device is lost" in str(error).lower()


def _label(kernel: Shader) -> str:
    return ascii(kernel.name)[1:-1]
