"""Finds and reads the files that `#include` and `#import` name."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from taskgraph.errors import UsageError
from taskgraph.wgsl.limits import MAX_INCLUDES, MAX_SOURCE_CHARACTERS
from taskgraph.wgsl.preprocess.budget import Budget
from taskgraph.wgsl.preprocess.dialects import SUPPORTED
from taskgraph.wgsl.preprocess.scan import BYTE_ORDER_MARK, Directive, Text, split
from taskgraph.wgsl.source import File, shorten

_QUOTED_NAME = re.compile(r'"([^"]+)"')
_IMPORTED_NAME = re.compile(r"\w[\w/-]*")
_MOST_BYTES_A_CHARACTER = 4


class Loaded(NamedTuple):
    file: File
    parts: list[Text | Directive]
    folder: Path | None
    identity: str | None
    """The same for all paths that lead to one file. None for text that no file holds."""


def read_folders(include: object) -> list[Path]:
    if include is None:
        return []
    if isinstance(include, Iterable) and not isinstance(include, str | bytes | os.PathLike):
        return [_folder(each) for each in include]
    return [_folder(include)]


def _folder(value: object) -> Path:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str):
        raise UsageError(f"include= takes folders, each a Path or a str, not {type(path).__name__}")
    return Path(path)


def load_main(file: File, folder: Path | None) -> Loaded:
    identity = None if folder is None else os.path.realpath(folder / Path(file.name).name)
    return Loaded(file, split(file), folder, identity)


class Loader:
    """Reads and splits each file once, however often it is included."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = folders
        self._found: dict[tuple[Path | None, str], Loaded] = {}
        self._read: dict[str, Loaded] = {}
        self._includes = Budget(MAX_INCLUDES, "files are included more often than the limit of {} times")
        self._size = Budget(MAX_SOURCE_CHARACTERS, "the included files are over the limit of {} characters")

    def load(self, parent: Loaded, directive: Directive) -> Loaded:
        name = _file_name(parent.file, directive)
        offset = directive.operands[0].offset
        self._includes.spend(1, parent.file, offset)
        if (key := (parent.folder, name)) not in self._found:
            path = self._find(name, parent, offset)
            identity = os.path.realpath(path)
            if identity not in self._read:
                file = File(str(path), self._text(path, parent.file, offset))
                self._read[identity] = Loaded(file, split(file), path.parent, identity)
            self._found[key] = self._read[identity]._replace(folder=path.parent)
        return self._found[key]

    def _find(self, name: str, parent: Loaded, offset: int) -> Path:
        folders = self._folders if parent.folder is None else [parent.folder, *self._folders]
        paths = [Path(name)] if os.path.isabs(name) else [folder / name for folder in folders]
        for path in paths:
            if os.path.isfile(path):  # reading a pipe or a device might never end
                return path
        problem = f"cannot find {shorten(name, 200)!r}"
        if other := next(filter(os.path.exists, paths), None):
            problem = f"cannot include {other}: it is not a regular file"
        elif not paths:
            problem += ": a shader given as text has no folder of its own, so name one with include="
        elif not os.path.isabs(name):
            searched = ", ".join(
                str(each) + " (not a folder)" * (not os.path.isdir(each)) for each in folders
            )
            problem += f" in {searched}; add its folder to include="
        raise parent.file.error(offset, problem)

    def _text(self, path: Path, parent: File, offset: int) -> str:
        try:
            # A file that cannot fit is refused without being read.
            at_least = path.stat().st_size // _MOST_BYTES_A_CHARACTER
            self._size.spend(at_least, parent, offset)
            text = path.read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise parent.error(offset, f"cannot read {path} as UTF-8 text: {error}") from error
        self._size.spend(len(text) - at_least, parent, offset)
        return text.removeprefix(BYTE_ORDER_MARK)


def _file_name(file: File, directive: Directive) -> str:
    words = directive.operands
    written = file.text[words[0].offset : words[-1].end] if words else ""
    if directive.name == "import" and _IMPORTED_NAME.fullmatch(written):
        return f"{written}.wgsl"
    if directive.name == "include" and (quoted := _QUOTED_NAME.fullmatch(written)):
        return quoted[1]
    offset = words[0].offset if words else directive.start
    raise file.error(offset, f"this form of #{directive.name} is not supported; {SUPPORTED}")
