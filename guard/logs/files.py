"""Open a log whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from fp8guard.errors import GuardError

_LONGEST_LINE = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TERMINAL_CODES = re.compile(
    r"(?:\x1b|\\x1b|\\033|\\u001b|#033|\^\[)\[[0-9;?]*[A-Za-z]|[\0\x08\x1a\ufeff\u200b]"
)


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        magic = file.read(6)
    if magic.startswith(b"\x1f\x8b\x08"):
        return cast(BinaryIO, gzip.open(path))
    if re.match(rb"BZh\d1A", magic):
        return cast(BinaryIO, bz2.open(path))
    return cast(BinaryIO, lzma.open(path)) if magic == b"\xfd7zXZ\0" else path.open("rb")


def head(path: Path, size: int = 4096) -> bytes:
    with open_bytes(path) as file:
        return file.read(size)


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def open_text(path: Path) -> TextIO:
    """A carriage return ends a line too, so each drawing of a progress bar is a line."""
    encoding = _encoding(head(path, 1 << 16))
    return io.TextIOWrapper(open_bytes(path), encoding, errors="replace")


def lines(path: Path) -> Iterator[str]:
    """The lines without their colour codes."""
    with open_text(path) as file:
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
