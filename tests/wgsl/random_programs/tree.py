"""The types, expressions and statements of a random program. Values are numbers, or tuples of values."""

from __future__ import annotations

from dataclasses import dataclass, field

I32, U32, F32, BOOL, ABSTRACT = "i32", "u32", "f32", "bool", "abstract"
RANGES = {I32: range(-(2**31), 2**31), U32: range(2**32), ABSTRACT: range(-(2**63), 2**63)}


@dataclass(frozen=True)
class Vector:
    element: str
    size: int


@dataclass(frozen=True)
class Array:
    element: Type
    size: int


@dataclass(frozen=True)
class Struct:
    name: str
    members: tuple[Type, ...]  # named m0, m1 and so on


@dataclass(frozen=True)
class Pointer:
    space: str  # "read" stands for read-only storage
    target: Type


Type = str | Vector | Array | Struct | Pointer


def parts(type):
    if isinstance(type, Vector | Array):
        return (type.element,) * type.size
    return type.members if isinstance(type, Struct) else ()


def scalar(type):
    """The component type of a vector. Any other type is returned as it is."""
    return type.element if isinstance(type, Vector) else type


def shaped(element, like):
    return Vector(element, like.size) if isinstance(like, Vector) else element


def filled(type, make):
    """A value in which each scalar is `make(its type)`."""
    return tuple(filled(part, make) for part in parts(type)) or make(type)


def flat(value):
    return [number for part in value for number in flat(part)] if isinstance(value, tuple) else [value]


node = dataclass(eq=False)


@node
class Literal:
    type: Type
    value: int | float


@node
class Name:
    type: Type
    name: str
    kind: str  # var, let or const; a parameter is a let
    space: str = "function"
    root: Name | None = None  # the variable or parameter that a let-pointer points into


@node
class Operation:
    """An operator, a built-in function, or one of: construct, convert, index, member, swizzle."""

    type: Type
    op: str
    operands: list
    positions: tuple[int, ...] = ()  # of a member or a swizzle


@node
class Call:
    type: Type | None
    name: str
    operands: list


def is_constant(expression):
    match expression:
        case Name(kind=kind):
            return kind == "const"
        case Operation(operands=operands):
            return all(map(is_constant, operands))
    return isinstance(expression, Literal)


@node
class Declare:
    name: Name
    value: object = None
    typed: bool = True


@node
class Assign:
    target: object  # None for `_`
    op: str  # "" for a plain assignment, else a binary operator, ++ or --
    value: object = None


@node
class Block:
    body: list


@node
class If:
    condition: object
    body: list
    otherwise: list


@node
class Case:
    selectors: list  # None for `default`
    body: list


@node
class Switch:
    selector: object
    cases: list[Case]


@node
class For:
    """A `while` too, if it has only a condition."""

    start: object
    condition: object
    update: object
    body: list


@node
class Loop:
    body: list
    continuing: list
    break_if: object = None


@node
class Jump:
    keyword: str  # break, continue or return
    value: object = None


@node
class Function:
    name: str
    parameters: list[Name]
    result: Type | None
    body: list = field(default_factory=list)


@node
class Module:
    structs: list[Struct]
    declarations: list[Declare]
    functions: list[Function]  # main is the last

    @property
    def buffers(self):
        return [each.name for each in self.declarations if each.name.space in ("read", "storage")]
