"""Recognises what other WGSL tools and template engines accept, to say what to write instead."""

import re

from taskgraph.wgsl.source import LINE_BREAKS, shorten
from taskgraph.wgsl.tokens import KEYWORDS

SUPPORTED = (
    'the directives are #include "name.wgsl", #import name (which includes name.wgsl once), #define, #undef, '
    "#if, #ifdef, #ifndef, #elif, #else, #endif, #error and #pragma once"
)
USE_DEFINES = "write the name alone, as a macro, and give its value with defines= or #define"

_REACH = 200
_FIELD = r"[A-Za-z_][\w.]*"
_DOLLAR = re.compile(r"\$(?:\{[^{}\n]+\}|[A-Za-z_]\w*)")
_BRACES = re.compile(rf"\{{\{{ *{_FIELD} *\}}\}}|\{{%.*?%\}}|\{{(?P<single>{_FIELD})\}}")
# A '{' keeps the '<' before it from opening a template, so the parser stops short of the placeholder.
_START_OF_TEMPLATE = re.compile(r"[<,][\w<>, ]*(?<![\w>] )")
_IMPORT = re.compile(rf"(?:^|[;{LINE_BREAKS}])[ \t]*(?P<found>import\s+[\w{{\"*][^;]*)")
_OTHER_WESL = re.compile(r"(?P<found>\b(?:package|super)::\w|@(?:if|elif|else)\b)")


def dialect_hint(text: str, offset: int) -> str | None:
    """What to add to the message of a syntax error at `offset`, if another dialect explains it."""
    start = max(offset - _REACH, 0)
    text, offset = text[start : offset + _REACH], offset - start
    if placeholder := _placeholder(text, offset):
        return f"templates such as '{shorten(placeholder)}' are not supported; {USE_DEFINES}"
    for pattern in (_IMPORT, _OTHER_WESL):
        if any(match.start("found") <= offset < match.end() for match in pattern.finditer(text)):
            return f"WESL's import, module paths and @if are not supported; {SUPPORTED}"
    return None


def _placeholder(text: str, offset: int) -> str | None:
    if dollar := _DOLLAR.match(text, offset):
        return dollar[0]
    for match in _BRACES.finditer(text):
        if match["single"] in KEYWORDS or match.end() <= offset:
            continue
        if offset <= match.start():
            skipped = text[offset : match.start()]
            return match[0] if not skipped or _START_OF_TEMPLATE.fullmatch(skipped) else None
        # The parser took the '{' for a block. After `if x` or `fn f()` it most likely is one.
        if not match["single"] or text[: match.start()].rstrip().endswith((";", "{", "}")):
            return match[0]
    return None
