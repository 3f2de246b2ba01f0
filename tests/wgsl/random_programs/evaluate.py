"""What the WGSL specification says that a program computes. Shares nothing with `taskgraph.wgsl`."""

import math
import operator
from collections import ChainMap
from dataclasses import dataclass

from . import tree
from .tree import ABSTRACT, BOOL, F32, I32, RANGES, U32, filled, flat, is_constant, scalar


class Illegal(Exception):
    """The expression would be a shader-creation error."""


def wrap(number, type):
    if type in (I32, U32):
        return (int(number) - RANGES[type].start) % 2**32 + RANGES[type].start
    return {BOOL: bool, F32: float, ABSTRACT: int}[type](number)


def convert(number, type):
    if isinstance(number, float) and type in RANGES:
        # The limits are the outermost integers that an f32 holds exactly.
        return int(min(max(number, RANGES[type].start), 2**31 - 128 if type == I32 else 2**32 - 256))
    return number


def quotient(a, b):
    return a if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def bits(number):
    return f"{number % 2**32:032b}"


def bit_field(offset, count):
    offset = min(offset, 32)
    return offset, min(count, 32 - offset)


def extract_bits(number, offset, count, signed):
    offset, count = bit_field(offset, count)
    field = (number >> offset) % 2**count
    return field - 2**count if signed and count and field >> (count - 1) else field


def insert_bits(number, new, offset, count):
    offset, count = bit_field(offset, count)
    mask = (2**count - 1) << offset
    return number & ~mask | new << offset & mask


def unpack(word, signed):
    return tuple(extract_bits(word, offset, 8, signed) for offset in (0, 8, 16, 24))


def pack(numbers, low=-math.inf, high=math.inf):
    return sum(min(max(number, low), high) % 256 << 8 * i for i, number in enumerate(numbers))


def dot(a, b):
    return sum(map(operator.mul, a, b))


COMPONENTWISE = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": quotient,
    "%": lambda a, b: a - b * quotient(a, b) if b else 0,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << b % 32,
    ">>": lambda a, b: a >> b % 32,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "negate": operator.neg,
    "complement": operator.invert,
    "not": operator.not_,
    "abs": abs,
    "min": min,
    "max": max,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "sign": lambda a: (a > 0) - (a < 0),
    "clamp": lambda a, low, high: min(max(a, low), high),
    "select": lambda no, yes, condition: yes if condition else no,
    "bitcast": lambda a: a,
    "countOneBits": lambda a: bits(a).count("1"),
    "countLeadingZeros": lambda a: 32 - len(bits(a).lstrip("0")),
    "countTrailingZeros": lambda a: 32 - len(bits(a).rstrip("0")),
    "firstLeadingBit": lambda a: max(a, ~a).bit_length() - 1,
    "firstTrailingBit": lambda a: (a & -a).bit_length() - 1,
    "reverseBits": lambda a: int(bits(a)[::-1], 2),
    "insertBits": insert_bits,
}
WHOLE = {
    "all": lambda a: all(flat(a)),
    "any": lambda a: any(flat(a)),
    "dot": dot,
    "dot4I8Packed": lambda a, b: dot(unpack(a, True), unpack(b, True)),
    "dot4U8Packed": lambda a, b: dot(unpack(a, False), unpack(b, False)),
    "pack4xI8": pack,
    "pack4xU8": pack,
    "pack4xI8Clamp": lambda a: pack(a, -128, 127),
    "pack4xU8Clamp": lambda a: pack(a, 0, 255),
    "unpack4xI8": lambda a: unpack(a, True),
    "unpack4xU8": lambda a: unpack(a, False),
}


def each(function, *values):
    """Applies a function to each component. A scalar among vectors is repeated."""
    size = max(len(value) if isinstance(value, tuple) else 0 for value in values)
    if not size:
        return function(*values)
    return tuple(map(function, *(v if isinstance(v, tuple) else (v,) * size for v in values)))


def apply(op, type, values):
    element = scalar(type)
    if op == "construct":
        if not values:
            return filled(type, lambda leaf: wrap(0, leaf))
        if not isinstance(type, tree.Vector):
            return tuple(values)
        result = tuple(flat(tuple(values)) * type.size)[: type.size]
    elif op == "convert":
        result = each(lambda a: convert(a, element), *values)
    elif op == "extractBits":
        result = each(extract_bits, *values, element == I32)
    else:
        result = WHOLE[op](*values) if op in WHOLE else each(COMPONENTWISE[op], *values)
    return each(lambda a: wrap(a, element), result)


def replaced(whole, path, value):
    if not path:
        return value
    return tuple(replaced(part, path[1:], value) if i == path[0] else part for i, part in enumerate(whole))


@dataclass
class Reference:
    variable: list  # holds the one value
    path: tuple = ()

    def load(self):
        value = self.variable[0]
        for position in self.path:
            value = value[position]
        return value

    def store(self, value):
        self.variable[0] = replaced(self.variable[0], self.path, value)


@dataclass
class Address:
    reference: Reference


@dataclass
class Jumped(Exception):
    keyword: str
    value: object


class Machine:
    def __init__(self, functions=()):
        self.functions = {function.name: function for function in functions}
        self.globals = {}

    def value(self, expression, scope):
        result = self.evaluate(expression, scope)
        return result.load() if isinstance(result, Reference) else result

    def evaluate(self, expression, scope):
        """A value, or a reference that is not loaded yet."""
        match expression:
            case tree.Literal(_, value):
                return value
            case tree.Name(_, name):
                return scope[name]
            case tree.Call(_, name, operands):
                return self.call(name, [self.value(operand, scope) for operand in operands])
            case tree.Operation(_, "address", [operand]):
                return Address(self.evaluate(operand, scope))
            case tree.Operation(_, "dereference", [operand]):
                return self.value(operand, scope).reference
            case tree.Operation(_, "&&", [left, right]):
                return self.value(left, scope) and self.value(right, scope)
            case tree.Operation(_, "||", [left, right]):
                return self.value(left, scope) or self.value(right, scope)
            case tree.Operation(_, "swizzle", [base], positions):
                return operator.itemgetter(*positions)(self.value(base, scope))
            case tree.Operation(_, "index" | "member", [base, *index], positions):
                whole = self.evaluate(base, scope)
                position = self.value(index[0], scope) if index else positions[0]
                assert 0 <= position < len(tree.parts(base.type))
                if isinstance(whole, Reference):
                    return Reference(whole.variable, (*whole.path, position))
                return whole[position]
            case tree.Operation(type, op, operands):
                return apply(op, type, [self.value(operand, scope) for operand in operands])

    def call(self, name, arguments):
        function = self.functions[name]
        names = [parameter.name for parameter in function.parameters]
        try:
            self.block(function.body, ChainMap(dict(zip(names, arguments, strict=True)), self.globals))
        except Jumped as jump:
            return jump.value

    def block(self, body, scope):
        self.statements(body, scope.new_child())

    def statements(self, body, scope):
        for statement in body:
            self.execute(statement, scope)

    def goes_on(self, body, scope):
        """Runs the body of a loop once, and says whether the loop continues."""
        try:
            self.statements(body, scope)
        except Jumped as jump:
            if jump.keyword == "return":
                raise
            return jump.keyword == "continue"
        return True

    def execute(self, statement, scope):
        match statement:
            case tree.Declare(name, initial):
                value = self.value(initial, scope) if initial else apply("construct", name.type, [])
                scope[name.name] = Reference([value]) if name.kind == "var" else value
            case tree.Assign(None, _, value) | (tree.Call() as value):
                self.value(value, scope)
            case tree.Assign(target, "", value):
                self.evaluate(target, scope).store(self.value(value, scope))
            case tree.Assign(target, op, value):
                reference = self.evaluate(target, scope)
                operands = [reference.load(), self.value(value, scope) if value else 1]
                reference.store(apply(op if value else op[0], target.type, operands))
            case tree.Block(body):
                self.block(body, scope)
            case tree.If(condition, body, otherwise):
                self.block(body if self.value(condition, scope) else otherwise, scope)
            case tree.Switch(selector, cases):
                bodies = {s and self.value(s, scope): case.body for case in cases for s in case.selectors}
                try:
                    self.block(bodies.get(self.value(selector, scope), bodies[None]), scope)
                except Jumped as jump:
                    if jump.keyword != "break":
                        raise
            case tree.For(start, condition, update, body):
                scope = scope.new_child()
                self.execute(start, scope)
                while (not condition or self.value(condition, scope)) and self.goes_on(
                    body, scope.new_child()
                ):
                    self.execute(update, scope)
            case tree.Loop(body, continuing, break_if):
                while self.goes_on(body, inner := scope.new_child()):
                    self.statements(continuing, inner := inner.new_child())
                    if break_if and self.value(break_if, inner):
                        break
            case tree.Jump(keyword, value):
                raise Jumped(keyword, value and self.value(value, scope))


def evaluate(module, buffers):
    """The values of the buffers after `main`, by name, given those before."""
    machine = Machine(module.functions)
    machine.statements(module.declarations, machine.globals)
    for name, value in buffers.items():
        machine.globals[name].store(value)
    machine.call("main", [])
    return {name: machine.globals[name].load() for name in buffers}


def check(operation, constants):
    """Raises `Illegal` for what has a result at run time, but is an error in a const-expression."""
    known = [Machine().value(each, constants) if is_constant(each) else None for each in operation.operands]
    element, whole = scalar(operation.type), None not in known

    def refuse(test, *values):
        if None not in values and any(flat(each(test, *values))):
            raise Illegal

    match operation.op:
        case "/" | "%":
            refuse(lambda b: b == 0, known[1])
            refuse(lambda a, b: a == RANGES[element].start and b == -1, *known)
        case "<<" | ">>" as op:
            refuse(lambda b: b >= 32, known[1])
            refuse(lambda a, b: op == "<<" and a << b not in RANGES[element], *known)
        case "clamp":
            refuse(operator.gt, *known[1:])
        case "extractBits" | "insertBits":
            refuse(lambda offset, count: offset + count > 32, *known[-2:])
    if element == ABSTRACT and whole:
        refuse(lambda a: a not in RANGES[ABSTRACT], Machine().value(operation, constants))
