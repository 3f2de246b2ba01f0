"""Makes legal programs with one defined result. A choice that turns out illegal is drawn again."""

from collections import ChainMap
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import combinations, count

from . import tree
from .evaluate import COMPONENTWISE, WHOLE, Illegal, Machine, check, wrap
from .tree import (
    ABSTRACT,
    BOOL,
    F32,
    I32,
    RANGES,
    U32,
    Array,
    Assign,
    Declare,
    Literal,
    Name,
    Pointer,
    Vector,
    is_constant,
    parts,
    scalar,
    shaped,
)

EDGES = [0, 0, 1, -1, -1, 2, 3, -3, 7, -8, 31, 32, 33, 255, 65536, 2**31 - 1, 2**31, 2**31, 2**31 + 1]
ARITHMETIC = ["+", "-", "*", "/", "%"]
BIT_COUNTS = [
    "countOneBits",
    "countLeadingZeros",
    "countTrailingZeros",
    "firstLeadingBit",
    "firstTrailingBit",
]
HIDEABLE = ["min", "max", "select", "abs", "clamp", "all"]
# Expressions evaluated by one function and its callees. It keeps inlined code small, and loops short.
COST_LIMIT = 1200
DIGEST = Name(U32, "digest", "var", "private")


def number(random, type):
    if type == BOOL:
        return random.random() < 0.5
    return wrap(
        random.choice([*random.choices(EDGES, k=3), random.randint(-9, 20), random.getrandbits(32)]), type
    )


def paths(type, path=()):
    """A type and its parts at any depth, as (positions, type, whether it is a vector's component)."""
    yield path, type, False
    for i, part in enumerate(parts(type)):
        yield from [((*path, i), part, True)] if isinstance(type, Vector) else paths(part, (*path, i))


def pointee(name):
    """The type and address space of what a name leads to. A value has no space."""
    if isinstance(name.type, Pointer):
        return name.type.target, name.type.space
    return name.type, name.space if name.kind == "var" else None


@dataclass
class Effects:
    """The variables and pointer parameters that a function accesses, for the alias rules."""

    touched: set = field(default_factory=set)
    written: set = field(default_factory=set)
    cost: int = 0


@dataclass(frozen=True)
class Context:
    scope: ChainMap  # None for a name that is declared, but must not be used
    jumps: tuple = ()
    trips: int = 1
    depth: int = 0
    only: tuple | None = None  # if given, no other names and no helpers are used


class Generator:
    def __init__(self, random):
        self.random, self.serial = random, count()
        self.at = Context(ChainMap())
        self.constants = {}  # by Name, as a spelling can be reused
        self.counters = set()  # only their loops may change or hide them
        self.helpers = {}
        self.function, self.effects = None, Effects()
        self.structs, self.types = [], []

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        if not choices:
            raise Illegal
        return self.random.choice(choices)

    def draw(self, weights, *arguments):
        while True:
            with suppress(Illegal):
                return self.random.choices(list(weights), list(weights.values()))[0](*arguments)

    @contextmanager
    def within(self, **changes):
        outer, self.at = self.at, replace(self.at, scope=self.at.scope.new_child(), **changes)
        try:
            yield
        finally:
            self.at = outer

    def visible(self):
        return [
            name for name in self.at.scope.values() if name and (self.at.only is None or name in self.at.only)
        ]

    def consts(self):
        return tuple(name for name in self.visible() if name.kind == "const")

    def known(self):
        return {name.name: self.constants[name] for name in self.consts()}

    # Types

    def plain_type(self, elements=(I32, I32, U32, U32, BOOL)):
        element = self.pick(elements)
        return Vector(element, self.random.randint(2, 4)) if self.chance(0.3) else element

    def composite_type(self, elements, depth=2):
        def part():
            return (
                self.composite_type(elements, 1)
                if depth > 1 and self.chance(0.4)
                else self.plain_type(elements)
            )

        if self.chance(0.4):
            return Array(part(), self.random.randint(2, 3))
        members = tuple(part() for _ in range(self.random.randint(1, 3)))
        self.structs.append(tree.Struct(f"S{len(self.structs)}", members))
        return self.structs[-1]

    def part_type(self, type):
        return self.pick([part for _, part, component in paths(type) if not component])

    def any_type(self):
        return self.part_type(self.pick(self.types)) if self.chance(0.4) else self.plain_type()

    # Expressions

    def operation(self, type, op, *operands, positions=()):
        if op in self.at.scope and (op in COMPONENTWISE or op in WHOLE):
            raise Illegal
        operation = tree.Operation(type, op, list(operands), positions)
        check(operation, self.known())
        return operation

    def expression(self, type, depth=2):
        self.effects.cost += self.at.trips
        weights = {self.literal: 2, self.read: 8, self.call: 1 if depth >= 0 else 0}
        if depth > 0:
            weights = {self.read: 3, self.call: 5, self.extract: 1, self.construct: 2 if parts(type) else 0}
            weights |= {self.literal: 0.5, self.constant: 1}
            if scalar(type) in (I32, U32):
                weights |= {self.binary: 9, self.unary: 1, self.built_in: 4, self.convert: 2, self.select: 1}
            elif scalar(type) == BOOL:
                weights |= {self.compare: 9, self.logic: 7, self.convert: 1, self.select: 1}
        return self.draw(weights, type, depth - 1)

    def loose(self, type, depth=2):
        """An expression for a place that fixes its type, so that it may be abstract."""
        if scalar(type) in (I32, U32) and self.chance(0.2):
            with suppress(Illegal):
                abstract = self.abstract(shaped(ABSTRACT, type), min(depth, 2))
                if all(
                    each in RANGES[scalar(type)]
                    for each in tree.flat(Machine().value(abstract, self.known()))
                ):
                    return abstract
        return self.expression(type, depth)

    def operands(self, types, depth):
        """One of them is concrete, and fixes the type of the others."""
        fixed = self.random.randrange(len(types))
        return [(self.expression if i == fixed else self.loose)(type, depth) for i, type in enumerate(types)]

    def abstract(self, type, depth):
        if depth > 0 and self.chance(0.4):
            op = self.pick([*ARITHMETIC, "&", "|", "^", "min", "max"])
            return self.operation(type, op, self.abstract(type, depth - 1), self.abstract(type, depth - 1))
        if (names := [name for name in self.visible() if name.type == type]) and self.chance(0.4):
            return self.pick(names)
        if parts(type):
            return self.operation(type, "construct", *(self.abstract(ABSTRACT, 0) for _ in parts(type)))
        return Literal(ABSTRACT, number(self.random, self.pick([I32, U32])))

    def literal(self, type, depth=0):
        if not parts(type):
            return Literal(type, number(self.random, type))
        return self.operation(
            type, "construct", *(map(self.literal, parts(type)) if self.chance(0.8) else ())
        )

    def constant(self, type, depth):
        with self.within(only=self.consts()):
            return self.expression(type, depth + 1)

    def construct(self, type, depth):
        types = parts(type)
        if isinstance(type, Vector) and self.chance(0.5):
            pair = Vector(type.element, 2)
            types = self.pick([[type.element], [pair, *types[2:]], [*types[2:], pair]])
            return self.operation(type, "construct", *(self.expression(part, depth) for part in types))
        return self.operation(type, "construct", *(self.loose(part, depth - 1) for part in types))

    def index(self, size, depth):
        type = self.pick([I32, U32])
        # A call shows how often the index is evaluated, and when.
        value = self.draw({self.call: 1, self.expression: 1}, type, depth - 1)
        op, limit = self.pick([("&", 1)] if type == I32 else [("%", size), ("%", size), ("min", size - 1)])
        return self.operation(type, op, value, Literal(self.pick([type, ABSTRACT]), limit))

    def follow(self, base, path, depth):
        for position in path:
            types = parts(base.type)
            if isinstance(base.type, tree.Struct) or (isinstance(base.type, Vector) and self.chance(0.6)):
                base = self.operation(types[position], "member", base, positions=(position,))
            elif depth >= 0 and self.chance(0.6):
                base = self.operation(types[0], "index", base, self.index(len(types), depth))
            else:
                base = self.operation(
                    types[0], "index", base, Literal(self.pick([ABSTRACT, I32, U32]), position)
                )
        return base

    def place(self, fits, depth, spaces=None, addressable=False):
        """A visible name or a part of it whose type fits, with its root for the alias rules."""
        names = [
            name
            for name in self.visible()
            if not spaces or (pointee(name)[1] in spaces and name not in self.counters)
        ]
        self.random.shuffle(names)
        if self.chance(0.4):
            names.sort(key=lambda name: not isinstance(name.type, Pointer))
        for name in names:
            type, space = pointee(name)
            if found := [
                path
                for path, part, component in paths(type)
                if fits(part) and not (component and addressable)
            ]:
                base = name if type == name.type else self.operation(type, "dereference", name)
                return self.follow(base, self.pick(found), depth), name.root or name, space
        raise Illegal

    def read(self, type, depth):
        # The inputs get extra weight, as most variables start as constants.
        place, root, _ = self.place(lambda part: part == type, depth, ["read"] if self.chance(0.3) else None)
        self.effects.touched.add(root)
        return place

    def extract(self, type, depth):
        if scalar(type) in (I32, U32, BOOL) and self.chance(0.6):
            size = self.random.randint(2, 4)
            base = self.expression(Vector(scalar(type), size), depth)
            if not parts(type):
                return self.operation(type, "member", base, positions=(self.random.randrange(size),))
            return self.operation(
                type, "swizzle", base, positions=tuple(self.random.choices(range(size), k=type.size))
            )
        whole, path = self.pick([(t, path) for t in self.types for path, part, _ in paths(t) if part == type])
        return self.follow(self.expression(whole, depth), path, depth)

    def right_operand(self, op, type):
        if op in ("<<", ">>"):
            return shaped(U32, type)
        return scalar(type) if op in ARITHMETIC and self.chance(0.25) else type

    def binary(self, type, depth):
        op = self.pick([*ARITHMETIC, *ARITHMETIC, "&", "|", "^", "<<", ">>"])
        types = [type, self.right_operand(op, type)]
        if op in ("<<", ">>"):
            right = self.loose(types[1], depth)
            # An abstract number that is shifted at run time becomes an i32.
            loose = scalar(type) == I32 and not is_constant(right)
            return self.operation(type, op, (self.loose if loose else self.expression)(type, depth), right)
        self.random.shuffle(types)
        return self.operation(type, op, *self.operands(types, depth))

    def unary(self, type, depth):
        op = "negate" if scalar(type) == I32 and self.chance(0.6) else "complement"
        return self.operation(type, op, self.expression(type, depth))

    def built_in(self, type, depth):
        choices = [(op, [type]) for op in [*BIT_COUNTS, "reverseBits", "abs"]]
        choices += [("min", [type] * 2), ("max", [type] * 2), ("clamp", [type] * 3)]
        choices += [("extractBits", [type]), ("insertBits", [type] * 2)]
        choices += [("sign", [type])] if scalar(type) == I32 else []
        letter = scalar(type)[0].upper()
        if not parts(type):
            choices += [
                ("dot", [Vector(type, self.random.randint(2, 4))] * 2),
                (f"dot4{letter}8Packed", [U32] * 2),
            ]
        elif type.size == 4:
            choices += [(f"unpack4x{letter}8", [U32])]
        if type == U32:
            packed = self.pick([I32, U32])
            choices += [(f"pack4x{packed[0].upper()}8{self.pick(['', 'Clamp'])}", [Vector(packed, 4)])]
        op, types = self.pick(choices)
        operands = self.operands(types, depth)
        if op in ("extractBits", "insertBits"):
            operands += [self.draw({self.loose: 1, self.bit_position: 2}, U32, depth) for _ in range(2)]
        return self.operation(type, op, *operands)

    def bit_position(self, type, depth):
        return self.operation(type, "%", self.expression(type, depth), Literal(ABSTRACT, 35))

    def select(self, type, depth):
        condition = self.expression(self.pick([BOOL, shaped(BOOL, type)]), depth)
        return self.operation(type, "select", *self.operands([type] * 2, depth), condition)

    def real(self, type, depth):
        """An f32 expression. With six bits in each of at most four leaves, nothing is rounded."""
        if depth > 0 and self.chance(0.6):
            op = self.pick(["+", "-", "*", "min", "max", "abs", "floor", "ceil", "trunc", "round", "negate"])
            arity = 2 if op in ("+", "-", "*", "min", "max") else 1
            return self.operation(type, op, *(self.real(type, depth - 1) for _ in range(arity)))
        if type == F32 and self.chance(0.3):
            return Literal(F32, self.random.randint(-20, 20) / 4)
        integer, shift = shaped(self.pick([I32, U32]), type), Literal(U32, 26)
        shift = self.operation(shaped(U32, type), "construct", shift) if parts(type) else shift
        return self.operation(
            type, "convert", self.operation(integer, ">>", self.expression(integer, 0), shift)
        )

    def convert(self, type, depth):
        source = shaped(self.pick([I32, U32, BOOL, F32]), type)
        if scalar(source) == F32:
            scale = Literal(F32, 2.0 ** self.pick([-2, -1, 0, 26, 27, 40]))
            return self.operation(type, "convert", self.operation(source, "*", self.real(source, 2), scale))
        op = "bitcast" if BOOL not in (scalar(type), scalar(source)) and self.chance(0.4) else "convert"
        return self.operation(type, op, self.expression(source, depth))

    def compare(self, type, depth):
        compared = shaped(self.pick([I32, U32]), type)
        op = self.pick(["==", "!=", "<", "<=", ">", ">="])
        return self.operation(type, op, *self.operands([compared] * 2, depth))

    def logic(self, type, depth):
        op = self.pick(
            ["not", "&", "|", "==", "!=", *([] if parts(type) else ["&&", "||"] * 3 + ["all", "any"])]
        )
        if op in ("all", "any"):
            return self.operation(
                type, op, self.expression(self.pick([BOOL, Vector(BOOL, 2), Vector(BOOL, 3)]), depth)
            )
        return self.operation(type, op, *self.operands([type] * (1 if op == "not" else 2), depth))

    def pointer(self, type, depth):
        place, root, _ = self.place(lambda part: part == type.target, depth, [type.space], addressable=True)
        if getattr(place, "op", None) == "dereference" and self.chance(0.8):
            return place.operands[0], root
        return self.operation(type, "address", place), root

    def call(self, type, depth):
        return self.call_of(self.pick([helper for helper in self.helpers if helper.result == type]), depth)

    def call_of(self, helper, depth):
        callee = self.helpers[helper]
        cost = self.at.trips * callee.cost
        if self.at.only is not None or helper.name in self.at.scope or self.effects.cost + cost > COST_LIMIT:
            raise Illegal
        arguments, roots = [], {name: name for name in callee.touched}
        for parameter in helper.parameters:
            if isinstance(parameter.type, Pointer):
                argument, roots[parameter] = self.pointer(parameter.type, depth)
            else:
                argument = self.loose(parameter.type, depth)
            arguments.append(argument)
        if any(roots[a] is roots[b] and {a, b} & callee.written for a, b in combinations(roots, 2)):
            raise Illegal
        self.effects.touched |= set(roots.values())
        self.effects.written |= {roots[name] for name in callee.written}
        self.effects.cost += cost
        return tree.Call(helper.result, helper.name, arguments)

    # Statements: each method returns a list of them.

    def new_name(self, prefix):
        scope = self.at.scope
        outer = [name.name for name in self.visible() if name not in self.counters and name.space != "read"]
        spelling = self.pick([*outer, *HIDEABLE[:3], *(helper.name for helper in self.helpers)])
        return (
            spelling if self.chance(0.2) and spelling not in scope.maps[0] else f"{prefix}{next(self.serial)}"
        )

    def declare(self, name, value=None, typed=True):
        if name.kind == "const":
            self.constants[name] = Machine().value(value, self.known())
        self.at.scope[name.name] = name
        return [Declare(name, value, typed)]

    def initialised(self, name, value):
        inferred = (
            shaped(I32, value.type) if scalar(value.type) == ABSTRACT and name.kind != "const" else value.type
        )
        return self.declare(name, value, typed=inferred != name.type or self.chance(0.3))

    def variable(self, type=None):
        name = Name(type or self.any_type(), self.new_name("v"), "var")
        return self.declare(name) if self.chance(0.35) else self.initialised(name, self.loose(name.type))

    def let(self):
        type = self.any_type()
        value = self.literal(type) if self.chance(0.3) else self.loose(type)
        return self.initialised(Name(type, self.new_name("x"), "let"), value)

    def const(self, spelling=None):
        spelling = spelling or self.new_name("c")
        with self.within(only=self.consts()):
            if spelling in HIDEABLE and not self.function:
                value = self.literal(I32)  # any other could use the built-in that it hides
            elif self.chance(0.4):
                value = self.abstract(self.plain_type([ABSTRACT]), 1)
            else:
                value = self.expression(self.any_type(), self.pick([0, 1]))
        return self.declare(
            Name(value.type, spelling, "const"), value, scalar(value.type) != ABSTRACT and self.chance(0.3)
        )

    def foldable(self):
        """Run-time expressions of lets of literals, which a compiler may mistake for const-expressions."""
        type = self.plain_type([I32, U32])
        names = [Name(each, f"x{next(self.serial)}", "let") for each in (type, type, shaped(U32, type))]
        body = [each for name in names for each in self.initialised(name, self.literal(name.type))]
        with self.within(only=(*names, *self.consts())):
            value = self.expression(type)
        return body + self.initialised(Name(type, self.new_name("x"), "let"), value)

    def let_pointer(self):
        spaces = ["function", "private", "workgroup", "storage", "read"]
        place, root, space = self.place(lambda part: scalar(part) != ABSTRACT, 1, spaces, addressable=True)
        name = Name(Pointer(space, place.type), self.new_name("p"), "let", root=root)
        return self.initialised(name, self.operation(name.type, "address", place))

    def target(self, fits):
        place, root, _ = self.place(fits, 1, ["function", "private", "workgroup", "storage"])
        if isinstance(place, Name) and self.chance(0.6):
            raise Illegal  # parts and pointers have more ways to go wrong
        self.effects.touched.add(root)
        self.effects.written.add(root)
        return place

    def assign(self):
        target = self.target(lambda part: True)
        return [Assign(target, "", self.loose(target.type))]

    def update_element(self):
        base = self.target(lambda part: getattr(part, "element", None) in (I32, U32))
        call = self.call(type := self.pick([I32, U32]), 0)
        index = self.operation(type, "&", call, Literal(type, 1))
        return self.update(self.operation(base.type.element, "index", base, index))

    def update(self, target=None):
        target = target or self.target(lambda part: scalar(part) in (I32, U32, BOOL))
        if target.type in (I32, U32) and self.chance(0.25):
            return [Assign(target, self.pick(["++", "--"]))]
        op = self.pick(
            ["&", "|"] + ([] if scalar(target.type) == BOOL else [*ARITHMETIC, "+", "^", "<<", ">>"])
        )
        value = self.loose(self.right_operand(op, target.type))
        self.operation(target.type, op, target, value)  # refuses `x /= 0` and the like
        return [Assign(target, op, value)]

    def call_statement(self, helper=None):
        call = self.call_of(helper or self.pick(list(self.helpers)), 1)
        if not call.type or self.chance(0.3):
            return [Assign(None, "", call) if call.type and self.chance(0.5) else call]
        return self.declare(Name(call.type, self.new_name("x"), "let"), call, typed=False)

    def simple(self):
        return self.draw({self.update: 4, self.assign: 1, self.call_statement: 1, self.update_element: 1})

    def observe(self, names=None):
        """Mixes values into the digest. It shows what they were, and the order in which code ran."""
        terms = []
        for name in names or [self.pick([name for name in self.visible() if name.kind != "const"])]:
            type, _ = pointee(name)
            self.effects.touched.add(name.root or name)
            base = name if type == name.type else self.operation(type, "dereference", name)
            leaves = [path for path, part, _ in paths(type) if not parts(part)]
            terms += [self.follow(base, path, -1) for path in self.random.sample(leaves, min(len(leaves), 6))]
        digest = DIGEST
        for term in terms:
            term = term if term.type == U32 else self.operation(U32, "convert", term)
            digest = self.operation(U32, "+", self.operation(U32, "*", digest, Literal(U32, 31)), term)
        self.effects.cost += self.at.trips * len(terms)
        return [Assign(DIGEST, "", digest)]

    def observe_scope(self):
        names = [name for name in self.at.scope.maps[0].values() if name and name.kind != "const"]
        return [statement for name in names for statement in self.observe([name])]

    def statements(self, most):
        weights = {self.variable: 3, self.let: 2, self.const: 0.7, self.let_pointer: 1.2, self.assign: 2}
        weights |= {
            self.update: 6,
            self.update_element: 1,
            self.call_statement: 2,
            self.observe: 1,
            self.foldable: 0.7,
        }
        if self.at.depth < 3 and self.effects.cost < COST_LIMIT:
            nested = {self.if_: 3, self.switch: 1, self.for_: 2, self.loop: 1.5, self.compound: 0.3}
            weights |= {make: weight / (1 + self.at.depth) for make, weight in nested.items()}
            weights[self.guarded_jump] = 4 if "continue" in self.at.jumps else 1
        return [each for _ in range(self.random.randint(1, most)) for each in self.draw(weights)]

    def jump(self):
        keyword = self.pick(self.at.jumps)
        result = self.function.result if keyword == "return" else None
        return [tree.Jump(keyword, result and self.loose(result, 1))]

    def guarded_jump(self):
        return [tree.If(self.expression(BOOL, 1), self.jump(), [])]

    def block(self, **changes):
        with self.within(depth=self.at.depth + 1, **changes):
            body = self.statements(2) + self.observe_scope()
            return body + self.jump() if self.at.jumps and self.chance(0.15) else body

    def compound(self):
        return [tree.Block(self.block())]

    def if_(self):
        return [
            tree.If(self.expression(BOOL), self.block(), self.draw({list: 3, self.block: 2, self.if_: 1}))
        ]

    def switch(self):
        type = self.pick([I32, U32])
        selector = self.operation(type, self.pick(["%", "&"]), self.expression(type), Literal(ABSTRACT, 3))
        values = self.random.sample(range(-2 if type == I32 else 0, 4), self.random.randint(0, 3))
        labels = [None, *(Literal(self.pick([type, ABSTRACT]), value) for value in values)]
        self.random.shuffle(labels)
        cases = []
        for label in labels:
            if not cases or self.chance(0.7):
                cases.append(tree.Case([], self.block(jumps=(*self.at.jumps, "break"))))
            cases[-1].selectors.append(label)
        return [tree.Switch(selector, cases)]

    def counter(self):
        name = Name(self.pick([I32, U32]), f"n{next(self.serial)}", "var")
        self.counters.add(name)
        return name, self.declare(name, self.pick([None, Literal(name.type, 0)]))

    def below_limit(self, counter):
        """False once the counter has reached 3, if not before."""
        limit = Literal(ABSTRACT, self.random.randint(2, 3))
        if self.chance(0.4):
            limit = self.operation(counter.type, "&", self.expression(counter.type, 1), Literal(ABSTRACT, 3))
        test = self.operation(BOOL, "<", counter, limit)
        return self.operation(BOOL, "&&", test, self.expression(BOOL, 1)) if self.chance(0.15) else test

    def in_loop(self):
        jumps = ("break", "continue", "continue", *(["return"] if "return" in self.at.jumps else []))
        return self.within(trips=self.at.trips * 3, jumps=jumps)

    def for_(self):
        with self.in_loop():
            counter, [declared] = self.counter()
            step = Assign(counter, "++")
            if self.chance(0.3):
                return [tree.For(declared, self.below_limit(counter), step, self.block())]
            start = update = None
            if self.chance(0.7):
                [start] = self.draw({self.simple: 2, self.variable: 1, self.let_pointer: 1})
            test = self.below_limit(counter)
            if start:
                with self.within():  # a declaration cannot stand here, so only its call is kept
                    [update] = self.draw({self.update_element: 2, self.simple: 1})
                update = update.value if isinstance(update, Declare) else update
            return [tree.Block([declared, tree.For(start, test, update, [step, *self.block()])])]

    def loop(self):
        with self.in_loop():
            counter, declared = self.counter()
            with self.within(depth=self.at.depth + 1):
                at_top = self.chance(0.5)
                body = self.variable() if self.chance(0.6) else []
                early = dict(self.at.scope.maps[0])
                body += [tree.If(self.below_limit(counter), [], [tree.Jump("break")])] if at_top else []
                body += self.statements(3) + self.observe_scope()
                # `continuing` must not use a declaration that a `continue` could skip.
                self.at.scope.update({name: None for name in self.at.scope.maps[0] if name not in early})
                with self.within(jumps=()):
                    continuing = [Assign(counter, "++")]
                    continuing += self.statements(2) + self.observe_scope() if self.chance(0.7) else []
                    last = None if at_top else self.operation(BOOL, "not", self.below_limit(counter))
            return [tree.Block([*declared, tree.Loop(body, continuing, last)])]

    # The module

    def parameter_type(self):
        if self.chance(0.45):
            return self.any_type()
        earlier = [
            each.type
            for helper in self.helpers
            for each in helper.parameters
            if isinstance(each.type, Pointer)
        ]
        if earlier and self.chance(0.5):
            # It holds what an earlier helper points to, and so can be passed on.
            inner = self.pick(earlier)
            wholes = [part for whole in self.types_in(inner.space) for _, part, _ in paths(whole)]
            return Pointer(
                inner.space, self.pick([t for t in wholes if any(p == inner.target for _, p, _ in paths(t))])
            )
        space = self.pick(
            ["function", "function", "private", "private", "workgroup", "storage", "storage", "read"]
        )
        return Pointer(space, self.part_type(self.pick(self.types_in(space))))

    def types_in(self, space):
        return (
            self.types if space == "function" else [n.type for n in self.visible() if pointee(n)[1] == space]
        )

    def locals(self):
        """Variables that the helpers' pointer parameters can point into."""
        wanted = [each.type for helper in self.helpers for each in helper.parameters]
        targets = [type.target for type in wanted if isinstance(type, Pointer) and type.space == "function"]
        holders = [
            self.pick([t for t in self.types if any(p == target for _, p, _ in paths(t))])
            for target in targets
        ]
        return [each for type in dict.fromkeys(holders) for each in self.variable(type)]

    def helper(self):
        types = [self.parameter_type() for _ in range(self.random.randint(0, 3) if self.helpers else 0)]
        result = self.pick([U32, I32, BOOL, self.any_type(), None] if self.helpers else [U32, U32, I32])
        function = self.function = tree.Function(f"f{len(self.helpers)}", [], result)
        self.effects = Effects()
        with self.within(jumps=("return",), depth=2 if len(self.helpers) < 2 else 1):
            for type in types:
                function.parameters.append(Name(type, self.new_name("a"), "let"))
                self.declare(function.parameters[-1])
            function.body = self.draw({self.update: 1}) + self.statements(2)
            for other in self.helpers:
                if {each.type for each in other.parameters} & set(types):
                    with suppress(Illegal):
                        function.body += self.call_statement(other)
            function.body += self.observe_scope() + (self.jump() if result else [])
        self.helpers[function] = self.effects

    def main(self):
        function = self.function = tree.Function("main", [], None)
        self.effects = Effects()
        with self.within():
            function.body = self.locals()
            for helper in reversed(self.helpers):
                function.body += self.statements(2)
                self.effects.cost //= 2  # so that the first calls leave room for the others
                with suppress(Illegal):
                    function.body += self.call_statement(helper)
            function.body += self.observe_scope()
        return function

    def module(self):
        integers, declarations = (I32, U32), []
        self.types = [self.composite_type(integers), self.composite_type((*integers, BOOL))]
        self.structs.append(
            tree.Struct("Inputs", (Array(I32, 4), Array(U32, 4), Vector(I32, 4), Vector(U32, 3)))
        )
        declarations += self.declare(Name(self.structs[-1], "inputs", "var", "read"))
        if self.chance(0.15):
            declarations += self.const(self.pick(HIDEABLE))
        for i in range(2):
            with suppress(Illegal):
                declarations += self.const(f"C{i}")
        for i, space in enumerate(["storage", "storage", "private", "private", "workgroup", "workgroup"]):
            whole = self.types[0] if space == "storage" else self.pick(self.types)
            name = Name(self.plain_type(integers) if i % 2 else whole, f"{space[0]}g{i}", "var", space)
            value = self.literal(name.type) if space == "private" and self.chance(0.5) else None
            declarations += self.initialised(name, value) if value else self.declare(name)
        for _ in range(self.random.randint(3, 5)):
            self.helper()
        main = self.main()
        # A function of its own, as main may have hidden the names of the module's variables.
        names = [name for name in self.visible() if name.space in ("private", "workgroup")]
        output = Name(U32, "output", "var", "storage")
        body = [each for name in names for each in self.observe([name])]
        finish = tree.Function("finish", [], None, [*body, Assign(output, "", DIGEST)])
        main.body.append(tree.Call(None, "finish", []))
        declarations += [Declare(DIGEST), Declare(output)]
        return tree.Module(self.structs, declarations, [*self.helpers, finish, main])
