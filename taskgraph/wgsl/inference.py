"""Guesses the type of an expression that has no constant value, to size `var x = ...`.

It follows constructors, calls, members and elements exactly. For arithmetic it takes the widest operand.
"""

from collections.abc import Sequence

import taskgraph.wgsl.predeclared as predeclared
import taskgraph.wgsl.values as values
from taskgraph.wgsl.layout import Matrix, Repeated, Type, Vector
from taskgraph.wgsl.syntax import Step
from taskgraph.wgsl.values import NoValue, Value

_GIVING_A_SCALAR = frozenset({"all", "any", "arrayLength", "determinant", "distance", "dot", "length"})


def guess_type(step: Step, operands: Sequence[Type | None]) -> Type | None:
    """`operands` has None for each type that is not known. A function stands for its return type."""
    first = operands[0] if operands else None
    known = [type for type in operands if type]
    try:
        match step.operation:
            case "index":
                return first.element if isinstance(first, Repeated) else None
            case "member":
                return values.member(Value(first), step.text).type if first else None
            case "call" if first:
                return first
            case "call" if step.text in predeclared.GENERATORS:
                filler = values.common_type(known or [predeclared.TYPES["f32"]])
                return predeclared.infer(step.text, [type or filler for type in operands[1:]])
            case "call" if step.text in _GIVING_A_SCALAR:
                return None
            case "call" | "unary" | "binary":
                return _widest(known)
            case _:
                return None
    except NoValue:
        return None


def _widest(types: Sequence[Type]) -> Type | None:
    vectors = [type for type in types if isinstance(type, Vector)]
    if vectors and any(isinstance(type, Matrix) for type in types):
        return vectors[0]
    return max(map(values.concrete, types), key=lambda type: type.size, default=None)
