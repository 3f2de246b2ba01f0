"""Gives declarations new names."""

from dataclasses import replace

from taskgraph.wgsl.inference import FUNCTIONS
from taskgraph.wgsl.mends.rewriter import Rewriter
from taskgraph.wgsl.predeclared import GENERATORS, TYPES
from taskgraph.wgsl.syntax import Declaration, Span

_PREDECLARED = {*FUNCTIONS, *GENERATORS, *TYPES, "atomic", "ptr", "function", "private", "read_write"}


def rename_hiding(rewriter: Rewriter) -> None:
    """The mends use WGSL's own names and the module's, wherever they like. So nothing may hide those."""
    outer = rewriter.module.declarations
    inner = [parameter for function in outer.values() for parameter in function.parameters]
    inner += [
        each.declaration for function in outer.values() for each in function.statements if each.declaration
    ]
    hiding = [each for each in (*outer.values(), *inner) if each.name in _PREDECLARED]
    names = _rename(rewriter, hiding + [each for each in inner if each.name in outer])
    overrides = {each.name: name for each, name in names.items() if each.kind == "override"}
    rewriter.code = replace(
        rewriter.code,
        entry_point=names.get(rewriter.entry, rewriter.entry.name),
        constants={overrides.get(key, key): value for key, value in rewriter.code.constants.items()},
    )


def shadowing_in_continuing(rewriter: Rewriter) -> None:
    """naga takes a `continuing` block to share its scope with the loop's body."""
    statements = [each for function in rewriter.module.declarations.values() for each in function.statements]
    declared = [(each.parent, each.declaration) for each in statements if each.parent and each.declaration]
    taken = {(parent, local.name) for parent, local in declared}
    inner = [(parent, local) for parent, local in declared if parent.kind == "continuing"]
    _rename(rewriter, [local for parent, local in inner if (parent.parent, local.name) in taken])


def _rename(rewriter: Rewriter, declarations: list[Declaration]) -> dict[Declaration, str]:
    names = {each: rewriter.new_name(each.name) for each in declarations}
    mentions = [(each, each.offset) for each in names]
    for step in rewriter.module.steps() if names else ():
        if (declaration := rewriter.module.resolve(step)) and declaration in names:
            mentions.append((declaration, step.offset))
    for declaration, offset in mentions:
        rewriter.rewrites.replace(Span(offset, offset + len(declaration.name)), names[declaration])
    return names
