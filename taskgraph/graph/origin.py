"""The user's line that declared something, for errors and reports."""

import os
import sys
from typing import Any

Origin = tuple[str, int]

INTERNAL: Origin = ("<taskgraph>", 0)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_FILES = 4096  # a notebook makes one for each cell that it runs


class _Files(dict[str, dict[int, Origin] | None]):
    """The origins in each file, or None for this package's own. A loop's nodes then share theirs."""

    def __missing__(self, filename: str) -> dict[int, Origin] | None:
        if len(self) >= _MOST_FILES:
            self.clear()
        return self.setdefault(filename, None if filename.startswith(_PACKAGE) else {})


_files = _Files()


def caller() -> Origin:
    """The innermost frame outside this package."""
    frame: Any = sys._getframe(2)
    while (lines := _files[frame.f_code.co_filename]) is None:
        if (frame := frame.f_back) is None:
            return INTERNAL
    line = frame.f_lineno
    return lines.get(line) or lines.setdefault(line, (frame.f_code.co_filename, line))


def place(origin: Origin) -> str:
    return f"{origin[0]}:{origin[1]}"
