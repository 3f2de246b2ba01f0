"""Reads the interface of one compute entry point: what the host must know to run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from taskgraph.errors import ShaderError, UsageError
from taskgraph.wgsl.binding import Binding, Space
from taskgraph.wgsl.evaluate import Evaluator
from taskgraph.wgsl.features import needed_features
from taskgraph.wgsl.layout import BOOL, Type, round_up
from taskgraph.wgsl.limits import MAX_SOURCE_CHARACTERS
from taskgraph.wgsl.overrides import read_overrides, require_values
from taskgraph.wgsl.packing import describe
from taskgraph.wgsl.parse_module import parse
from taskgraph.wgsl.source import Edit, Source, shorten
from taskgraph.wgsl.syntax import Declaration, Module

_BYTE_ORDER_MARK = "\ufeff"
_WORKGROUP_GRANULE = 16
_BUFFER_SPACES: dict[str | None, Space] = {
    "storage": "storage",
    "uniform": "uniform",
    "immediate": "immediate",
}


@dataclass(frozen=True)
class Interface:
    entry_point: str
    workgroup_size: tuple[int, int, int]
    bindings: Mapping[str, Binding]
    """Every resource variable of the module, used or not, in source order."""
    code: str
    """The text for wgpu: the source, line for line, mended where naga refuses or misplaces legal WGSL."""
    constants: dict[str, float]
    """The given overrides, under the keys that wgpu wants."""
    features: frozenset[str]
    workgroup_bytes: int
    private_bytes: int
    """Per invocation: the private and function variables that the entry point reaches. An estimate."""


def read_interface(
    source: str,
    *,
    entry_point: str | None = None,
    constants: Mapping[Any, object] | None = None,
    filename: str = "<wgsl>",
) -> Interface:
    """Raises ShaderError for a syntax error, or for an interface that cannot be run."""
    if not isinstance(source, str):
        raise UsageError(f"a shader is WGSL text, not {type(source).__name__}")
    if not isinstance(constants, Mapping | None):
        raise UsageError(f"constants= takes a dict from override name to number, not {describe(constants)}")
    module = _parse(source, filename)
    entry = _choose_entry_point(module, entry_point)
    reached = module.reached_from(entry)
    overrides = read_overrides(module, constants or {})
    require_values(module, reached, overrides)
    evaluator = Evaluator(module, overrides.values)
    bindings = _bindings(module, set(reached), evaluator)
    workgroup_bytes = _workgroup_bytes(reached, evaluator)
    return Interface(
        entry_point=entry.name,
        workgroup_size=_workgroup_size(module, entry, evaluator),
        bindings=MappingProxyType(bindings),
        code=_code_for_wgpu(module, bindings, evaluator.alignment_edits),
        constants=overrides.for_wgpu,
        features=needed_features(module),
        workgroup_bytes=workgroup_bytes,
        private_bytes=_private_bytes(reached, evaluator),
    )


def _parse(text: str, filename: str) -> Module:
    if len(text) > MAX_SOURCE_CHARACTERS:
        raise ShaderError(
            f"{filename}: the shader has {len(text):,} characters, over the limit of "
            f"{MAX_SOURCE_CHARACTERS:,}; pass large tables in a buffer"
        )
    try:
        return parse(Source.of(text.removeprefix(_BYTE_ORDER_MARK), filename))
    except RecursionError:  # the caller had already used most of the stack
        raise ShaderError(f"{filename}: brackets nest too deeply for Python's recursion limit") from None


def _choose_entry_point(module: Module, wanted: str | None) -> Declaration:
    functions = [each for each in module.declarations.values() if each.kind == "fn"]
    entries = [function for function in functions if "compute" in function.attributes]
    names = shorten(", ".join(f"'{entry.name}'" for entry in entries), 400)
    chosen = [entry for entry in entries if wanted is None or entry.name == wanted]
    if len(chosen) == 1:
        return chosen[0]
    if not entries:
        problem = "has no compute entry point; put `@compute @workgroup_size(...)` before a function"
    elif chosen:
        problem = f"has several compute entry points ({names}); choose one with entry_point="
    else:
        problem = f"has no compute entry point {describe(wanted)}; it has {names}"
    raise ShaderError(f"{module.source.filename}: the shader {problem}")


def _code_for_wgpu(module: Module, bindings: Mapping[str, Binding], alignment_edits: Sequence[Edit]) -> str:
    edits = [*alignment_edits, *(module.source.blank(start, end) for start, end in module.unsupported)]
    for name, binding in bindings.items():
        if binding.space == "uniform" and binding.buffer_type != "uniform":
            start = module.declarations[name].space_offset
            edits.append(Edit(start, start + len("uniform"), "storage"))
    return module.source.edited(edits)


def _workgroup_size(module: Module, entry: Declaration, evaluator: Evaluator) -> tuple[int, int, int]:
    arguments = entry.attributes.get("workgroup_size", [])
    if not 1 <= len(arguments) <= 3:
        raise module.source.error(
            entry.offset, f"'{entry.name}' needs @workgroup_size with one to three sizes"
        )
    x, y, z, *_ = [evaluator.integer(each, "the workgroup size", minimum=1) for each in arguments] + [1, 1]
    return x, y, z


def _workgroup_bytes(reached: Sequence[Declaration], evaluator: Evaluator) -> int:
    variables = (each for each in reached if each.space == "workgroup")
    return sum(round_up(evaluator.type_of(variable).size, _WORKGROUP_GRANULE) for variable in variables)


def _private_bytes(reached: Sequence[Declaration], evaluator: Evaluator) -> int:
    variables = [each for each in reached if each.space == "private"]
    variables += [variable for function in reached for variable in function.variables]
    return sum(map(evaluator.guessed_size, variables))


def _bindings(module: Module, reached: set[Declaration], evaluator: Evaluator) -> dict[str, Binding]:
    bindings = {}
    occupants: dict[tuple[int | None, int | None], str] = {}
    for variable in module.declarations.values():
        if variable.kind != "var" or variable.space in ("private", "workgroup", "task_payload"):
            continue
        binding = bindings[variable.name] = _binding(module, variable, variable in reached, evaluator)
        if not binding.used:
            continue
        if binding.space == "handle":
            raise module.source.error(
                variable.offset,
                f"'{binding.name}' is a {binding.type}, and kernels take buffers only; "
                "declare it as `var<storage>` with an array type",
            )
        occupant = occupants.setdefault((binding.group, binding.binding), binding.name)
        if occupant != binding.name:
            clash = f"at @group({binding.group}) @binding({binding.binding}); give each its own slot"
            if binding.space == "immediate":
                clash = "immediates; put them in one struct"
            raise module.source.error(
                variable.offset, f"the entry point uses '{occupant}' and '{binding.name}', both {clash}"
            )
    return bindings


def _binding(module: Module, variable: Declaration, used: bool, evaluator: Evaluator) -> Binding:
    def slot(attribute: str) -> int:
        arguments = variable.attributes.get(attribute, [])
        if len(arguments) != 1:
            raise module.source.error(
                variable.offset, f"'{variable.name}' needs @{attribute} with one number"
            )
        return evaluator.integer(arguments[0], f"the @{attribute} of '{variable.name}'", minimum=0)

    type = evaluator.type_of(variable)
    space = _space(module, variable, type)
    group, binding = (None, None) if space == "immediate" else (slot("group"), slot("binding"))
    writes = variable.access not in (None, "read")
    return Binding(variable.name, group, binding, space, writes, used, type)


def _space(module: Module, variable: Declaration, type: Type) -> Space:
    if not type.size:
        return "handle"
    if variable.space not in _BUFFER_SPACES:
        problem = "needs an address space: var<storage>, <uniform>, <immediate>, <workgroup> or <private>"
    elif BOOL in type.scalars:
        problem = "holds a bool, which WGSL cannot share with the host; use u32"
    elif type.runtime_sized and variable.space != "storage":
        problem = "is runtime-sized, which only `var<storage>` allows; use that, or give the array a length"
    elif variable.access not in (None, "read", "read_write", "atomic"):
        problem = f"has the access mode '{variable.access}'; use read or read_write"
    else:
        return _BUFFER_SPACES[variable.space]
    raise module.source.error(variable.offset, f"'{variable.name}' {problem}")
