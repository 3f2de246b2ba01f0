"""wgpu quotes the text that it was given, in which includes, macros and mends have moved things.

So its excerpt is replaced by the user's own line. An excerpt looks like this:

      ┌─ main:1:1
    1 │ ╭ fn half(x: i32) -> i32 {
    2 │ │     return x / 2u;
      │ │            ^^^^^^ naga::ir::Expression [2]
    3 │ │ }
      │ ╰─^ naga::ir::Function [0]
"""

import re
from bisect import bisect_right
from itertools import accumulate
from unicodedata import east_asian_width

from taskgraph.errors import ShaderError
from taskgraph.graph.launches import Shader
from taskgraph.wgsl.mends import Code
from taskgraph.wgsl.source import Source

_PREAMBLE = re.compile(r"\AValidation Error\s+Caused by:\s+In .*\s+")
_EXCERPT = re.compile(r" *┌─ .*:(?P<line>\d+):(?P<column>\d+)\n(?P<rows>(?:[ \d]*[│·].*\n?)*)")
_QUOTED = re.compile(r" *(?P<line>\d+) │ (?:[│╭] )*")
_LABELLED = re.compile(r" +│(?:[ │╭╰─]|\^++(?= +\^))*+(?P<carets>\^* ?)(?P<label>[^ │^].*)")
_TAB = 4


def shader_error(kernel: Shader, code: Code, error: Exception) -> ShaderError:
    detail = _EXCERPT.sub(lambda excerpt: _users_excerpt(code.source, excerpt), _PREAMBLE.sub("", str(error)))
    return ShaderError(f"kernel {kernel.name!r} is not valid: {code.with_users_names(detail).strip()}")


def _users_excerpt(source: Source, excerpt: re.Match[str]) -> str:
    lines, rows = source.text.split("\n"), excerpt["rows"].split("\n")
    line, column = int(excerpt["line"]) - 1, int(excerpt["column"]) - 1
    if "naga::ir::Function" in excerpt["rows"]:  # then that place is only where the function starts
        line, column = _inner_place(rows, lines) or (line, column)
    file, offset = source.locate(sum(len(each) + 1 for each in lines[:line]) + column)
    labels = [found["label"] for found in map(_LABELLED.match, rows) if found]
    said = "; ".join(label for label in labels if not label.startswith(("naga::", "see msg")))
    return f"  {file.place(offset)}{': ' if said else ''}{said}\n{file.excerpt(offset)}\n"


def _inner_place(rows: list[str], lines: list[str]) -> tuple[int, int] | None:
    """The line and column of the first label that is not for a whole function."""
    quoted = None
    for row in rows:
        quoted = _QUOTED.match(row) or quoted
        found = _LABELLED.match(row)
        if quoted and found and "naga::ir::Function" not in row and "╰" not in row:
            line = int(quoted["line"]) - 1
            ends = list(accumulate(lines[line], _shown_after, initial=0))
            return line, max(bisect_right(ends, found.start("carets") - quoted.end()) - 1, 0)
    return None


def _shown_after(column: int, character: str) -> int:
    if character == "\t":
        return column + _TAB - column % _TAB
    return column + (2 if east_asian_width(character) in "WF" else 1)
