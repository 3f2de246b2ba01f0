"""What cannot be mended, and would give a wrong value or end the process."""

import numpy as np

from taskgraph.wgsl.inference import TRANSCENDENTAL
from taskgraph.wgsl.layout import F16, F64
from taskgraph.wgsl.limits import MAX_EXPRESSION_DEPTH
from taskgraph.wgsl.mends.rewriter import Rewriter
from taskgraph.wgsl.terms import Phase
from taskgraph.wgsl.values import scalar_in


def f64_functions(rewriter: Rewriter) -> None:
    for _, term in rewriter.terms():
        if term.builtin in TRANSCENDENTAL and term.phase is Phase.RUN and scalar_in(term.type) is F64:
            raise rewriter.error(
                term,
                f"devices have no '{term.builtin}' for f64, and wgpu would give a wrong value: convert the "
                "argument to f32 if that is precise enough, or write the function with + - * / and sqrt",
            )


def unsigned_sign(rewriter: Rewriter) -> None:
    for _, term in rewriter.terms():
        if term.builtin == "sign" and (scalar := scalar_in(term.type)) and scalar.dtype.kind == "u":
            raise rewriter.error(term, f"'sign' takes a signed number, not {term.type}: use min(x, 1)")


def f16_overflow(rewriter: Rewriter) -> None:
    for terms in rewriter.everything:
        for term in terms.by_step.values():
            if term.constructs and len(term.arguments) == 1 and scalar_in(term.type) is F16:
                with np.errstate(over="ignore"):
                    converted = np.array(terms.numbers(term.arguments[0]) or [], float).astype(F16.dtype)
                if not np.isfinite(converted).all():
                    raise rewriter.error(term, "this constant does not fit f16: keep it within ±65504")


def deep_expression(rewriter: Rewriter) -> None:
    """naga recurses through an expression, and would overflow the stack."""
    depths: list[int] = []
    for step in rewriter.module.steps():
        first = len(depths) - step.arity
        depths[first:] = [1 + max(depths[first:], default=0)]
        if depths[-1] > MAX_EXPRESSION_DEPTH:
            raise rewriter.code.source.error(
                step.offset,
                f"this expression chains more operators than the limit of {MAX_EXPRESSION_DEPTH:,}: "
                "split it into several statements",
            )
