"""Picks a file's format, and sees that a failure gives a clear error and costs no file."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from . import npy, photos, tiff_reader, tiff_writer
from .pictures import Fill, ImageError, Picture, Stack, UnfitError

_TIFF_SUFFIXES = (".tif", ".tiff")
_WRITERS = {
    ".npy": npy.write,
    **dict.fromkeys(photos.FORMATS, photos.write),
    **dict.fromkeys(_TIFF_SUFFIXES, tiff_writer.write),
}


@contextmanager
def reading(path: Path, output: Path | None = None) -> Iterator[Stack]:
    """The pages as a viewer shows them, except where a TIFF `output` can say the same as the file does."""
    with ExitStack() as files:
        with _blaming(path):
            stack = files.enter_context(_open(path, output))
        yield stack._replace(pages=_checked(path, stack.pages))


def write(path: Path, stack: Stack, fill: Fill) -> None:
    """Writes what `fill` makes of each page. The file takes the place of `path` only once it is whole."""
    suffix, place = path.suffix.lower(), path.resolve()
    if suffix not in _WRITERS:
        raise ImageError(f"cannot write {path}: its name must end in one of {', '.join(_WRITERS)}")
    if place.exists() and not place.is_file():
        raise ImageError(f"cannot write {path}: it is not a plain file")
    try:
        with tempfile.TemporaryDirectory(dir=place.parent, prefix=".filter_image-") as folder:
            _WRITERS[suffix](draft := Path(folder, "draft" + suffix), stack, fill)
            draft.replace(place)
    except (OSError, UnfitError) as error:
        raise ImageError(f"cannot write {path}: {_reason(error)}") from error


def _open(path: Path, output: Path | None) -> AbstractContextManager[Stack]:
    """The file's content decides how it is read, not its name."""
    with path.open("rb") as file:
        head = file.read(6)
    if head == b"\x93NUMPY":
        return npy.reading(path)
    if head.startswith((b"II", b"MM")):
        return tiff_reader.reading(path, output is not None and output.suffix.lower() in _TIFF_SUFFIXES)
    return photos.reading(path)


def _checked(path: Path, pages: Iterator[Picture]) -> Iterator[Picture]:
    with _blaming(path):
        for page in pages:
            pixels = page.pixels()
            if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "buif":
                raise ImageError(
                    f"it holds {pixels.dtype} {pixels.shape}, but an image is booleans, integers or floats, "
                    "as (rows, columns) or (rows, columns, channels), and is not empty"
                )
            yield page


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each decoder has its own errors for a damaged file
        raise ImageError(f"cannot read {path}: {_reason(error)}") from error


def _reason(error: Exception) -> object:
    return getattr(error, "strerror", None) or error
