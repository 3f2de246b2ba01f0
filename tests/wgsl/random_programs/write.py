"""Writes a program as WGSL, choosing at random among the spellings that mean the same."""

from textwrap import indent

from . import tree
from .tree import ABSTRACT, BOOL, F32, I32, U32

PREFIXES = {"negate": "-", "complement": "~", "not": "!", "address": "&", "dereference": "*"}
PRODUCTS, SUMS, COMPARISONS = ("*", "/", "%"), ("+", "-"), ("==", "!=", "<", "<=", ">", ">=")
# For each binary operator, those that need no parentheses on its left, and on its right.
BARE = {
    **dict.fromkeys(PRODUCTS, (PRODUCTS, ())),
    **dict.fromkeys(SUMS, (PRODUCTS + SUMS, PRODUCTS)),
    **dict.fromkeys(COMPARISONS, (PRODUCTS + SUMS, PRODUCTS + SUMS)),
    **dict.fromkeys(("<<", ">>"), ((), ())),
    **{op: ((op,), ()) for op in "&|^"},
    **{op: ((op, *COMPARISONS), COMPARISONS) for op in ("&&", "||")},
}
SPACES = {"read": "storage{}", "storage": "storage{}, read_write"}
COMMENTS = [" /* ; */ ", " /* } /* var x: i32; */ ( */ ", " // a % b) {\n", " /* é → 𝑥 */ ", "\n"]  # noqa: RUF001


class Writer:
    def __init__(self, random):
        self.random = random
        self.aliases = {}

    def chance(self, probability):
        return self.random.random() < probability

    def gap(self):
        return self.random.choice(COMMENTS) if self.chance(0.02) else ""

    def type(self, type):
        match type:
            case tree.Vector(element, size) if element == ABSTRACT:
                return f"vec{size}"
            case tree.Vector(element, size) if element != BOOL and self.chance(0.5):
                text = f"vec{size}{element[0]}"
            case tree.Vector(element, size):
                text = f"vec{size}<{self.type(element)}>"
            case tree.Array(element, size):
                text = f"array<{self.type(element)}, {size}>"
            case tree.Pointer(space, target):
                text = f"ptr<{SPACES.get(space, space + '{}').format(', ' + self.type(target))}>"
            case _:
                text = getattr(type, "name", type)
        return self.aliases.setdefault(text, f"T{len(self.aliases)}") if self.chance(0.1) else text

    def literal(self, type, value):
        if type == BOOL:
            return str(value).lower()
        if type == I32 and value == -(2**31):
            return "i32(-2147483648)"
        digits = hex(value) if type != F32 and self.chance(0.2) else str(value)
        return digits + {I32: "i", U32: "u", F32: "f", ABSTRACT: ""}[type]

    def operand(self, expression, bare=(), prefixed=True):
        text, op = self.expression(expression), getattr(expression, "op", None)
        signed = op in PREFIXES or (isinstance(expression, tree.Literal) and expression.value < 0)
        return f"({text})" if (op in BARE and op not in bare) or (signed and not prefixed) else text

    def base(self, expression):
        if getattr(expression, "op", None) == "dereference" and self.chance(0.3):
            expression = expression.operands[0]  # p.x means (*p).x
        return self.operand(expression, prefixed=False)

    def call(self, name, operands):
        # Without parentheses, `a < b, c > d` would be a template list.
        arguments = ", ".join(self.operand(each, set(BARE) - {"<", "&&", "||"}) for each in operands)
        return f"{name}{self.gap()}({arguments}{',' if operands and self.chance(0.05) else ''})"

    def expression(self, expression):
        text = self.gap() + self.plain(expression) + self.gap()
        return f"({text})" if self.chance(0.04) else text

    def plain(self, expression):
        match expression:
            case tree.Literal(type, value):
                return self.literal(type, value)
            case tree.Name(_, name):
                return name
            case tree.Operation(_, op, [left, right]) if op in BARE:
                return f"{self.operand(left, BARE[op][0])} {op} {self.operand(right, BARE[op][1])}"
            case tree.Operation(_, op, [operand]) if op in PREFIXES:
                return PREFIXES[op] + self.operand(operand, prefixed=False)
            case tree.Operation(_, "index", [base, index]):
                return f"{self.base(base)}[{self.expression(index)}]"
            case tree.Operation(_, "member", [base], [position]) if isinstance(base.type, tree.Struct):
                return f"{self.base(base)}.{self.gap()}m{position}"
            case tree.Operation(_, "member" | "swizzle", [base], positions):
                letters = "rgba" if self.chance(0.2) else "xyzw"
                return f"{self.base(base)}.{''.join(letters[position] for position in positions)}"
            case tree.Operation(type, "construct" | "convert", operands):
                return self.call(self.type(type), operands)
            case tree.Operation(type, "bitcast", operands):
                return self.call(f"bitcast<{self.type(type)}>", operands)
            case tree.Operation(_, name, operands) | tree.Call(_, name, operands):
                return self.call(name, operands)

    def simple(self, statement):
        """A statement that may stand in the header of a `for`."""
        match statement:
            case tree.Declare(name, value, typed):
                space = f"<{SPACES.get(name.space, name.space).format('')}>"
                implied = name.kind != "var" or (name.space == "function" and not self.chance(0.1))
                text = f"{name.kind}{'' if implied else space} {self.gap()}{name.name}"
                text += f": {self.type(name.type)}{self.gap()}" if typed else ""
                return f"{text} = {self.expression(value)}" if value else text
            case tree.Assign(target, op, None):
                return self.expression(target) + op
            case tree.Assign(target, op, value):
                return f"{self.expression(target) if target else '_'} {op}= {self.expression(value)}"
            case tree.Call(_, name, operands):
                return self.call(name, operands)
            case tree.Jump(keyword, value):
                return f"{keyword} {self.expression(value)}" if value else keyword
        return ""

    def block(self, body, *last):
        lines = "".join(f"{line}{self.gap()}\n" for line in [*map(self.statement, body), *last])
        return f"{{\n{indent(lines, '  ')}}}"

    def case(self, case):
        selectors = ", ".join(self.expression(each) if each else "default" for each in case.selectors)
        label = selectors if selectors == "default" and self.chance(0.7) else f"case {selectors}"
        return f"{label}{':' if self.chance(0.5) else ''} {self.block(case.body)}"

    def statement(self, statement):
        match statement:
            case tree.Block(body):
                return self.block(body)
            case tree.If(condition, body, otherwise):
                text = f"if {self.expression(condition)} {self.block(body)}"
                if len(otherwise) == 1 and isinstance(otherwise[0], tree.If):
                    return f"{text} else {self.statement(otherwise[0])}"
                return f"{text} else {self.block(otherwise)}" if otherwise else text
            case tree.Switch(selector, cases):
                return f"switch {self.expression(selector)} {self.block([], *map(self.case, cases))}"
            case tree.For(None, condition, None, body) if condition:
                return f"while {self.expression(condition)} {self.block(body)}"
            case tree.For(start, condition, update, body):
                test = self.expression(condition) if condition else ""
                return f"for ({self.simple(start)}; {test}; {self.simple(update)}) {self.block(body)}"
            case tree.Loop(body, [], None):
                return f"loop {self.block(body)}"
            case tree.Loop(body, continuing, break_if):
                last = [f"break if {self.expression(break_if)};"] if break_if else []
                return f"loop {self.block(body, f'continuing {self.block(continuing, *last)}')}"
        return f"{self.simple(statement)};"

    def function(self, function):
        parameters = ", ".join(f"{each.name}: {self.type(each.type)}" for each in function.parameters)
        result = f" -> {self.type(function.result)}" if function.result else ""
        attributes = "@compute @workgroup_size(1)\n" if function.name == "main" else ""
        return f"{attributes}fn {function.name}({parameters}){result} {self.block(function.body)}"

    def struct(self, struct):
        members = ", ".join(f"m{i}: {self.type(member)}" for i, member in enumerate(struct.members))
        return f"struct {struct.name} {{ {members} }}"

    def module(self, module):
        bindings = {name.name: f"@group(0) @binding({i}) " for i, name in enumerate(module.buffers)}
        pieces = [
            *map(self.struct, module.structs),
            *(bindings.get(each.name.name, "") + self.statement(each) for each in module.declarations),
            *map(self.function, module.functions),
        ]
        pieces += [f"alias {name} = {text};" for text, name in self.aliases.items()]
        if self.chance(0.3):
            self.random.shuffle(pieces)
        return "\n".join(pieces) + "\n"
