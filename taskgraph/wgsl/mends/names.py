"""Renames what the user has given a name of WGSL's own, such as `select`, since the mends use those."""

from dataclasses import replace

from taskgraph.wgsl.inference import FUNCTIONS
from taskgraph.wgsl.mends.rewriter import Rewriter
from taskgraph.wgsl.predeclared import GENERATORS, TYPES
from taskgraph.wgsl.syntax import Declaration, Span

_PREDECLARED = {*FUNCTIONS, *GENERATORS, *TYPES, "atomic", "ptr", "function", "private", "read_write"}
_USED_IN_FUNCTIONS = {"arrayLength"}
"""Mends put everything else into functions of their own, where no local name hides it."""


def rename_predeclared(rewriter: Rewriter) -> None:
    module, names = rewriter.module, dict[Declaration, str]()

    def rename(declaration: Declaration, offset: int) -> None:
        is_global = module.declarations.get(declaration.name) is declaration
        if declaration.name in (_PREDECLARED if is_global else _USED_IN_FUNCTIONS):
            if declaration not in names:
                names[declaration] = rewriter.new_name(declaration.name)
            rewriter.rewrites.replace(Span(offset, offset + len(declaration.name)), names[declaration])

    for outer in module.declarations.values():
        for declaration in (outer, *outer.parameters, *(each.declaration for each in outer.statements)):
            if declaration:
                rename(declaration, declaration.offset)
    for step in module.steps():
        if declaration := module.resolve(step):
            rename(declaration, step.offset)
    overrides = {each.name: name for each, name in names.items() if each.kind == "override"}
    rewriter.code = replace(
        rewriter.code,
        entry_point=names.get(rewriter.entry, rewriter.entry.name),
        constants={overrides.get(key, key): value for key, value in rewriter.code.constants.items()},
    )
