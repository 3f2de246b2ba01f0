"""Pointers as arguments.

naga aborts on a pointer to part of a variable, and refuses one into storage, uniform or workgroup memory.
So a function gets a copy for each kind of place that it is called on. The copy takes the variable and the
indices, and makes the pointer itself.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from taskgraph.wgsl.layout import Pointer
from taskgraph.wgsl.limits import MAX_COPIES, MAX_SOURCE_CHARACTERS
from taskgraph.wgsl.mends.rewriter import Rewriter
from taskgraph.wgsl.rewriting import Part, Rewrites, listed
from taskgraph.wgsl.syntax import Declaration, Span
from taskgraph.wgsl.terms import Term, Terms
from taskgraph.wgsl.values import concrete

_PASSABLE = ("function", "private")


class _Route(NamedTuple):
    """A kind of place. Its spelling tells it from others."""

    start: str
    """A variable of the module, or else "{}" for a pointer to a whole variable."""
    steps: str
    """Such as ".items[{}].x"."""
    types: tuple[str, ...]
    """Of what fills each pair of braces."""


class _Place(NamedTuple):
    route: _Route
    values: tuple[tuple[Part, ...], ...]
    """Expressions that fill the route's braces."""

    def pointer(self) -> list[Part]:
        start = "(*{})" if self.route.start == "{}" else self.route.start
        first, *texts = f"&{start}{self.route.steps}".split("{}")
        return [
            first,
            *(part for value, text in zip(self.values, texts, strict=True) for part in (*value, text)),
        ]


_Routes: TypeAlias = tuple[_Route | None, ...]
"""For each parameter. None is for one that stays as it is."""


def pointer_arguments(rewriter: Rewriter) -> None:
    functions = [each for each in rewriter.module.declarations.values() if each.kind == "fn"]
    spaces = [type.space for function in functions for type in _pointer_types(rewriter, function) if type]
    if not spaces:
        return
    copies = _Copies(rewriter)
    if copies.make() or not set(spaces).issubset(_PASSABLE):
        for function in functions:
            if function not in copies.kept:
                rewriter.rewrites.replace(Span(function.start, function.end), " ")


def _pointer_types(rewriter: Rewriter, function: Declaration) -> Iterator[Pointer | None]:
    for type in map(rewriter.evaluator.known_type, function.parameters):
        yield type if isinstance(type, Pointer) else None


class _Copies:
    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self.kept: set[Declaration] = set()
        """The functions that are still called as they were written."""
        self._names: dict[tuple[Declaration, _Routes], str] = {}
        self._pending: list[tuple[Declaration, _Routes]] = []
        self._count = self._characters = 0

    def make(self) -> bool:
        """Returns whether any was needed."""
        self.name(self.rewriter.entry, (None,) * len(self.rewriter.entry.parameters))
        while self._pending:
            function, routes = self._pending.pop()
            if any(routes):
                self._copy(function, routes)
            else:
                self.kept.add(function)
                _Body(self, function, self.rewriter.rewrites, {}).redirect_calls()
        return self._count > 0

    def name(self, function: Declaration, routes: _Routes) -> str:
        if (function, routes) not in self._names:
            self._names[function, routes] = self.rewriter.new_name(function.name) if any(routes) else ""
            self._pending.append((function, routes))
        return self._names[function, routes]

    def _copy(self, function: Declaration, routes: _Routes) -> None:
        rewriter, source = self.rewriter, self.rewriter.code.source
        self._count += 1
        self._characters += function.end - function.start
        if self._count > MAX_COPIES or self._characters > MAX_SOURCE_CHARACTERS:
            raise source.error(
                function.offset,
                f"wgpu needs a copy of '{function.name}' for each kind of place that its pointers point into, "
                "and there are too many: pass values, or pointers to whole variables",
            )
        places: dict[Declaration, _Place] = {}
        parameters: list[tuple[Part, ...]] = []
        pointers: list[Part] = []
        # The user's names come last, since one may hide a variable that a route starts from.
        names: list[Part] = []
        for parameter, route in zip(function.parameters, routes, strict=True):
            assert parameter.type is not None
            name, type = rewriter.new_name(parameter.name), parameter.type[-1].span
            names.append(f"let {parameter.name} = {name}; ")
            if route is None:
                parameters.append((f"{name}: ", type))
                continue
            given = [rewriter.new_name("part") for _ in route.types]
            parameters += [(f"{each}: {type}",) for each, type in zip(given, route.types, strict=True)]
            place = _Place(route, tuple((each,) for each in given))
            pointers += [f"let {name}: ", type, " = ", *place.pointer(), "; "]
            places[parameter] = place
        _Body(self, function, rewrites := Rewrites(source), places).redirect_calls()
        returns: tuple[Part, ...] = (" -> ", function.type[-1].span) if function.type else ()
        head = f"\nfn {self._names[function, routes]}(", *listed(parameters), ")", *returns
        parts = *head, " { ", *pointers, *names, function.body, " }"
        rewriter.added += rewrites.applied(parts, function.offset)


class _Body:
    """One copy of a function, or the function itself."""

    def __init__(
        self, copies: _Copies, function: Declaration, rewrites: Rewrites, places: dict[Declaration, _Place]
    ) -> None:
        self._copies, self._rewriter, self._rewrites = copies, copies.rewriter, rewrites
        self._terms: Terms = copies.rewriter.functions[function]
        self._places = places
        """Where its pointer parameters and `let`s point, in names that nothing can hide."""

    def redirect_calls(self) -> None:
        lets = [each for each in self._terms.function.statements if each.kind == "let" and each.declaration]
        captures = [(each, self._capture(each.declaration)) for each in lets if each.declaration]
        calls = [term for term in self._terms.by_step.values() if term.step.operation == "call"]
        if not sum(map(self._redirect, calls)):
            return
        for statement, (earlier, pointer) in captures:
            if earlier and statement.declaration and statement.declaration.initializer:
                initializer = self._terms.by_step[statement.declaration.initializer[-1]].span
                start = Span(statement.span.start, initializer.start)
                self._rewrites.expand(statement, earlier, start, *pointer)

    def _capture(self, let: Declaration) -> tuple[list[Part], list[Part]]:
        """Statements that fix where a pointer points, and the pointer in terms of those."""
        assert let.initializer is not None
        term = self._terms.by_step[let.initializer[-1]]
        if not isinstance(term.type, Pointer) or (place := self._place(term)) is None:
            return [], []
        names = [self._rewriter.new_name("part") for _ in place.values]
        earlier = [
            part
            for name, value in zip(names, place.values, strict=True)
            for part in (f"let {name} = ", *value, "; ")
        ]
        self._places[let] = _Place(place.route, tuple((name,) for name in names))
        return earlier, self._places[let].pointer()

    def _redirect(self, call: Term) -> bool:
        function, arguments = call.declaration, call.operands[1:]
        if function is None or function.kind != "fn":
            return False
        places: list[_Place | None] = [None] * len(function.parameters)
        if len(arguments) == len(places):
            types = _pointer_types(self._rewriter, function)
            places = [
                type and self._unless_passable(each, type)
                for each, type in zip(arguments, types, strict=True)
            ]
        name = self._copies.name(function, tuple(place and place.route for place in places))
        if name:
            values = [
                place.values if place else [(each.span,)]
                for each, place in zip(arguments, places, strict=True)
            ]
            self._rewrites.replace(
                call.span, f" {name}(", *listed(value for each in values for value in each), ")"
            )
        return bool(name)

    def _unless_passable(self, argument: Term, type: Pointer) -> _Place | None:
        place = self._place(argument) if isinstance(argument.type, Pointer) else None
        return place if place and (place.route.steps or type.space not in _PASSABLE) else None

    def _place(self, term: Term) -> _Place | None:
        steps, types, values = "", tuple[str, ...](), tuple[tuple[Part, ...], ...]()
        while term.step.operation != "name":
            if term.step.operation == "member":
                steps = f".{term.step.text}{steps}"
            elif term.step.operation == "index" and (index := term.operands[1]).type:
                steps, types, values = (
                    f"[{{}}]{steps}",
                    (str(concrete(index.type)), *types),
                    ((index.span,), *values),
                )
            elif term.step.operation != "unary":
                return None
            term = term.operands[0]
        if (root := self._root(term)) is None:
            return None
        return _Place(
            _Route(root.route.start, root.route.steps + steps, root.route.types + types), root.values + values
        )

    def _root(self, name: Term) -> _Place | None:
        declaration, type = name.declaration, name.type
        if declaration is None or type is None or declaration in self._places:
            return declaration and self._places.get(declaration)
        if declaration.kind == "var" and name.step.local is None:
            return _Place(_Route(declaration.name, "", ()), ())
        if declaration.kind == "var":
            return _whole(Pointer(type, "function"), "&", name.span)
        return _whole(type, name.span) if isinstance(type, Pointer) and type.space else None


def _whole(type: Pointer, *pointer: Part) -> _Place:
    return _Place(_Route("{}", "", (f"ptr<{type.space}, {type.target}>",)), (pointer,))
