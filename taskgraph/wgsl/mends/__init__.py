"""Rewrites a shader, so that what wgpu makes of it is what WGSL's specification says.

A mend is a function that looks for one construct, and replaces text. Those of one pass see the same text,
and the next pass parses their result. A shader in which none finds anything stays as it is.
"""

import re
from collections.abc import Callable, Container, Iterable
from functools import lru_cache
from itertools import count

from taskgraph.wgsl.interface import Interface
from taskgraph.wgsl.mends import arithmetic, declarations, entry, indices, names, pointers, variables
from taskgraph.wgsl.mends.indices import REPORT_BYTES
from taskgraph.wgsl.mends.rewriter import Code, Job, Rewriter

__all__ = ["ONLY_FOR_OPENGL", "REPORT_BYTES", "Code", "index_error", "mend"]

Mend = Callable[[Rewriter], None]

_DECLARATIONS: list[Mend] = [
    declarations.unsupported_syntax,
    declarations.binding_numbers,
    declarations.uniform_matrix,
    declarations.inherited_alignment,
]
_PASSES: list[list[Mend]] = [
    [indices.check_indices],
    [pointers.pointer_arguments],
    [
        arithmetic.refuse_f64_functions,
        arithmetic.signed_remainder,
        arithmetic.division_by_zero,
        arithmetic.float_to_integer,
        indices.clamp_indices,
        variables.variable_in_loop,
        entry.workgroup_memory,
    ],
    [entry.unfold_grid],
]
ONLY_FOR_OPENGL = frozenset({arithmetic.division_by_zero, arithmetic.float_to_integer, indices.clamp_indices})


@lru_cache(maxsize=128)
def mend(
    interface: Interface,
    *,
    checked: bool = False,
    folded: bool = False,
    without: frozenset[Mend] = frozenset(),
) -> Code:
    """Raises ShaderError for what cannot be mended."""
    job = Job(interface, _free_prefix(interface.source.text), checked, folded)
    declared = _after(_first_pass(job), _DECLARATIONS, without)
    plain = declared.code
    rewriter = renamed = _after(declared, [names.rename_predeclared], without)
    for mends in _PASSES:
        rewriter = _after(rewriter, mends, without)
    return plain if rewriter is renamed else rewriter.code


def index_error(interface: Interface, report: bytes) -> IndexError | None:
    """What a checked kernel has reported, if anything."""
    return _places(interface).error(report) if any(report) else None


@lru_cache(maxsize=128)
def _places(interface: Interface) -> indices.Places:
    return indices.Places(_first_pass(Job(interface, "")))


def _first_pass(job: Job) -> Rewriter:
    return Rewriter(Code(job.interface.source, job.interface.entry_point, job.interface.constants), job)


def _after(rewriter: Rewriter, mends: Iterable[Mend], without: Container[Mend]) -> Rewriter:
    for each in mends:
        if each not in without:
            each(rewriter)
    return Rewriter(rewriter.result(), rewriter.job) if rewriter.has_changes else rewriter


def _free_prefix(text: str) -> str:
    taken = set(re.findall(r"(tg(?:x\d+)?_)", text))
    return next(prefix for prefix in (f"tgx{n}_" if n else "tg_" for n in count()) if prefix not in taken)
