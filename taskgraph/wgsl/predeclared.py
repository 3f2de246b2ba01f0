"""The type names that WGSL itself defines, and the types that their template arguments make."""

from collections.abc import Sequence

from taskgraph.wgsl.layout import BOOL, Array, Atomic, Matrix, Scalar, Type, Vector
from taskgraph.wgsl.limits import MAX_TYPE_BYTES, MAX_TYPE_DEPTH
from taskgraph.wgsl.source import shorten
from taskgraph.wgsl.values import SUFFIXES, NoValue, Value, common_type, integer, scalar_of

_SIZES = (2, 3, 4)
_VECTORS = {f"vec{count}": count for count in _SIZES}
_MATRICES = {f"mat{columns}x{rows}": (columns, rows) for columns in _SIZES for rows in _SIZES}
_HANDLES = ("texture_", "sampler", "binding_array", "acceleration_structure")

GENERATORS = frozenset({"array", *_VECTORS, *_MATRICES})
TYPES: dict[str, Type] = {
    **{str(scalar): scalar for scalar in (BOOL, *SUFFIXES.values())},
    **{name + end: Vector(SUFFIXES[end], count) for name, count in _VECTORS.items() for end in "iufh"},
    **{name + end: Matrix(SUFFIXES[end], *shape) for name, shape in _MATRICES.items() for end in "fh"},
}


def is_handle(name: str) -> bool:
    return name.startswith(_HANDLES)


def instantiate(name: str, arguments: Sequence[object]) -> Type:
    """The type `name<arguments>`."""
    match name, arguments:
        case "array", [Type() as element]:
            return within_limits(Array(storable(element), None))
        case "array", [Type() as element, Value() as count]:
            if integer(count) < 1:
                raise NoValue(f"an array needs at least one element, not {count.number}")
            return within_limits(Array(storable(element), integer(count)))
        case "atomic", [Scalar() as scalar]:
            return Atomic(scalar_of(scalar))
        case _, [Scalar() as scalar] if name in _VECTORS:
            return Vector(scalar, _VECTORS[name])
        case _, [Scalar() as scalar] if name in _MATRICES:
            return Matrix(scalar, *_MATRICES[name])
    raise NoValue(f"'{shorten(name)}' does not make a type from these template arguments")


def infer(generator: str, arguments: Sequence[Type]) -> Type:
    """The type of a constructor call without a template, such as `vec2(1, 2u)`."""
    if generator == "array":
        return within_limits(Array(storable(common_type(arguments)), len(arguments)))
    return instantiate(generator, [scalar_of(common_type(arguments or [SUFFIXES["i"]]))])


def storable(type: Type) -> Type:
    """Checks that a type can be an element, or a member other than the last."""
    if type.runtime_sized:
        raise NoValue(f"{type} is runtime-sized, so nothing can hold it here; give the array a length")
    if not type.size:
        raise NoValue(f"{type} cannot be part of an array or struct")
    return type


def within_limits(type: Type) -> Type:
    if type.depth > MAX_TYPE_DEPTH:
        raise NoValue(f"types nest deeper than the limit of {MAX_TYPE_DEPTH}")
    if type.size > MAX_TYPE_BYTES:
        raise NoValue(
            f"{shorten(str(type))} takes {type.size:,} bytes, over the limit of {MAX_TYPE_BYTES:,} "
            "for one type; use a runtime-sized array"
        )
    return type
