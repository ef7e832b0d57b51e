"""Open a log whatever its compression and encoding."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from fp8guard.errors import GuardError
from fp8guard.text import encoding_of

_LONGEST_LINE = 1 << 20
_SAMPLE = 1 << 16
_TERMINAL_CODES = re.compile(
    r"(?:\x1b|\\x1b|\\033|\\u001b|#033|\^\[)\[[0-9;?]*[A-Za-z]|[\0\x08\x1a\ufeff\u200b]"
)


@contextlib.contextmanager
def opened(path: Path, mode: Any = "rb", **options: Any) -> Iterator[IO[Any]]:
    try:
        with xopen(path, mode, threads=0, **options) as file:
            yield file
    except Exception as error:  # each decompressor has an exception class of its own
        if getattr(error, "errno", None):  # the disk has failed, and not the archive
            raise
        raise GuardError(
            f"this is a damaged archive, or is wrongly named as one ({error}). "
            "Unpack what is left of it, or rename it."
        ) from error


def head(path: Path, size: int = 4096) -> bytes:
    with opened(path) as file:
        return bytes(file.read(size))


def _open_text(path: Path) -> contextlib.AbstractContextManager[IO[str]]:
    # A sample that ends inside a character would rule the right encoding out.
    sample = head(path, _SAMPLE)
    end = next((end for end in range(len(sample) // 4 * 4, 0, -4) if sample[end - 1] < 0x80), 0)
    return opened(path, "rt", encoding=encoding_of(sample[:end]) or "utf_8", errors="replace")


def text(path: Path, size: int = -1) -> str:
    with _open_text(path) as file:
        return file.read(size).replace("\0", "").replace("\ufeff", "")


def lines(path: Path) -> Iterator[str]:
    """The lines without their colour codes. Each drawing of a progress bar is a line."""
    with _open_text(path) as file:
        while line := file.readline(_LONGEST_LINE):
            plain = line[:-1].isprintable() and "[3" not in line
            yield line if plain else _TERMINAL_CODES.sub("", line)


def refuse_to_overwrite(output: Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """An output may replace an earlier page, but no input, and no other file of an input directory."""
    for source in map(Path, inputs):
        if output.is_file() and source.exists():
            inside = source.resolve() in output.resolve().parents and output.suffix not in (".html", ".htm")
            if inside or output.samefile(source):
                raise GuardError(f"writing {output} would destroy the input {source}. Name another file.")
