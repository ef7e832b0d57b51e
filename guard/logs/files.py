"""Open a log whatever its compression and encoding."""

import contextlib
import io
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import charset_normalizer
from xopen import xopen

from fp8guard.errors import GuardError

_LONGEST_LINE = 1 << 20
_SAMPLE = 1 << 16
# Among more candidates, the library takes progress bars and colour codes for another script. UTF-16 with
# no byte order mark needs no entry: its NULs are removed with those that a crashed writer leaves.
_UNICODE = ["utf_8", "utf_16", "utf_32"]
_TERMINAL_CODES = re.compile(
    r"(?:\x1b|\\x1b|\\033|\\u001b|#033|\^\[)\[[0-9;?]*[A-Za-z]|[\0\x08\x1a\ufeff\u200b]"
)


class _Unpacked(io.RawIOBase):
    """Gives one error for a damaged archive. Each decompressor has an exception class of its own."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._file.read(len(buffer))
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # the disk failed, not the archive
                raise
            raise GuardError(f"this is a damaged archive ({error}). Unpack what is left of it.") from error
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    # xopen trusts a name before the content, and browsers unpack a `.gz` without renaming it.
    with (
        path.open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as nameless,
        xopen(nameless, "rb", threads=0) as file,
    ):
        yield io.BufferedReader(_Unpacked(file))


def head(path: Path, size: int = 4096) -> bytes:
    with open_bytes(path) as file:
        return file.read(size)


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    sample = head(path, _SAMPLE)
    # A sample that ends inside a character would rule the right encoding out.
    end = next((end for end in range(len(sample) // 4 * 4, 0, -4) if sample[end - 1] < 0x80), 0)
    match = charset_normalizer.from_bytes(sample[:end], cp_isolation=_UNICODE, threshold=math.inf).best()
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, match.encoding if match else "cp1252", errors="replace")


def chunks(path: Path, size: int) -> Iterator[str]:
    with _open_text(path) as file:
        while chunk := file.read(size):
            yield chunk.replace("\0", "").replace("\ufeff", "")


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
