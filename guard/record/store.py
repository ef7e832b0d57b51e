"""Keep an endless stream of rows in bounded space.

New rows go to `recent-*` segments. When those outgrow their limit, the oldest is merged into `merged.rows`,
its rows near an incident are copied to `detail-*`, and only then is it deleted. Sequence numbers let
writers and readers skip rows that a kill between those steps left in two places.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fp8guard.record.jsonfiles import remove_drafts
from fp8guard.record.segment import DamagedSegment, Segment, sound
from fp8guard.record.table import HEAD, RUN_TYPE, Array, Schema, Table, changes, joined

RECENT, DETAIL, MERGED = "recent", "detail", "merged.rows"
MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much a run directory keeps."""

    exact_steps: int = 2**20
    """Run signals stay exact for at least this many steps."""
    tier_bytes: int = 64 * MIB
    """The size of each tier of tensor signals: recent, detail and merged."""
    tier_rows: int = 128
    """A tier may hold this many rows even if they exceed `tier_bytes`."""
    merged_rows: int = 4096
    """The merged tier never holds more rows than this."""
    margin: int = 32
    """Steps of full detail before and after an incident."""
    segment_bytes: int = 4 * MIB
    backlog_bytes: int = 32 * MIB
    """Memory for rows that wait to be written."""


def segment_paths(folder: Path, tier: str) -> list[Path]:
    return sorted(folder.glob(f"{tier}-{'[0-9]' * 12}.rows"))


def _open_or_set_aside(path: Path) -> Segment | None:
    try:
        return Segment(path)
    except FileNotFoundError:
        return None
    except DamagedSegment:
        path.replace(path.with_suffix(".damaged"))
        return None


@dataclass
class _Entry:
    path: Path
    schema: Schema
    rows: int
    size: int


class _Tier:
    """Segments of exact rows, oldest first."""

    def __init__(self, folder: Path, name: str, limits: Limits) -> None:
        self._folder, self._name, self._limits = folder, name, limits
        self.entries: list[_Entry] = []
        self.sequence = -1
        self.marks: list[int] = []
        for path in segment_paths(folder, name):
            if segment := _open_or_set_aside(path):
                with segment:
                    self.entries.append(_Entry(path, segment.schema, segment.rows, segment.size))
                    heads = segment.heads()
                self._note(heads[sound(heads)])

    def _note(self, heads: Array) -> None:
        self.sequence = int(heads["sequence"].max(initial=self.sequence))
        self.marks += heads["sequence"][heads["marked"] > 0].tolist()

    def append(self, table: Table) -> None:
        table = table[int(np.searchsorted(table.heads["sequence"], self.sequence, "right")) :]
        while len(table):
            entry = self._open_entry(table)
            part = table[: self._capacity(entry.schema) - entry.rows]
            with Segment(entry.path) as segment:
                segment.write(entry.rows, part.conformed(entry.schema).data())
                entry.rows, entry.size = entry.rows + len(part), segment.size
            self._note(part.heads)
            table = table[len(part) :]

    def _capacity(self, schema: Schema) -> int:
        return max(4, self._limits.segment_bytes // schema.row.itemsize)

    def _open_entry(self, table: Table) -> _Entry:
        if self.entries:
            last = self.entries[-1]
            if last.rows < self._capacity(last.schema) and last.schema.union(table.schema) is last.schema:
                return last
            if not last.rows:  # its name may be the one needed next
                self.entries.pop().path.unlink(missing_ok=True)
        path = self._folder / f"{self._name}-{int(table.heads['sequence'][0]):012d}.rows"
        Segment.create(path, table.schema, [])
        self.entries.append(_Entry(path, table.schema, 0, 0))
        return self.entries[-1]

    def overfull(self) -> bool:
        rows_without_oldest = sum(entry.rows for entry in self.entries[1:])
        if not rows_without_oldest:
            return False
        if self.entries[0].schema.type == RUN_TYPE:
            return rows_without_oldest >= self._limits.exact_steps
        size = sum(entry.size for entry in self.entries)
        return size > self._limits.tier_bytes and rows_without_oldest >= self._limits.tier_rows

    def drop_oldest(self) -> None:
        self.entries[0].path.unlink(missing_ok=True)
        del self.entries[0]


class Store:
    """The writer of one folder of rows. After an OSError, drop it and open the folder again."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        remove_drafts(folder)
        self._merged, self._limits = folder / MERGED, limits
        self._recent = _Tier(folder, RECENT, limits)
        self._detail = _Tier(folder, DETAIL, limits)
        self._merged_through = -1
        if segment := _open_or_set_aside(self._merged):
            with segment:
                heads = segment.heads()
            self._merged_through = int(heads["sequence"][sound(heads)].max(initial=-1))

    @property
    def sequence(self) -> int:
        """The number of the last row stored, or -1."""
        return max(self._recent.sequence, self._detail.sequence, self._merged_through)

    def append(self, table: Table) -> None:
        """Store the rows that are numbered after `sequence`."""
        self._recent.append(table)
        while self._recent.overfull():
            self._retire_oldest()

    def mark_last(self) -> None:
        """Keep full detail around the newest row."""
        if self._recent.entries and (entry := self._recent.entries[-1]).rows:
            with Segment(entry.path) as segment:
                segment.write(entry.rows - 1, b"\x01", skip=HEAD.itemsize - 4)
            self._recent.marks.append(self._recent.sequence)

    def _retire_oldest(self) -> None:
        if segment := _open_or_set_aside(self._recent.entries[0].path):
            with segment:
                table = segment.read()
            if not (real := sound(table.heads)).all():
                table = table[real]
            if len(table):
                self._keep_detail(table)
                done = int(np.searchsorted(table.heads["sequence"], self._merged_through, "right"))
                if done < len(table):
                    self._merge(table[done:].summarized())
        self._recent.drop_oldest()

    def _keep_detail(self, table: Table) -> None:
        sequence, margin = table.heads["sequence"], self._limits.margin
        marks = np.unique(self._recent.marks + self._detail.marks[-1:])
        near = np.searchsorted(marks, sequence + margin, "right") > np.searchsorted(marks, sequence - margin)
        if near.any():
            self._detail.append(table[near])
        while self._detail.overfull():
            self._detail.drop_oldest()
        self._detail.marks = self._detail.marks[-1:]
        self._recent.marks = marks[marks > sequence[-1] - margin].tolist()

    def _merge(self, table: Table) -> None:
        if not self._merged.exists():
            Segment.create(self._merged, table.schema, [])
        with Segment(self._merged) as old:
            schema = old.schema.union(table.schema)
            limits = self._limits
            limit = min(limits.merged_rows, max(limits.tier_rows, limits.tier_bytes // schema.row.itemsize))
            table = table.merged(changes(_groups(table.heads, old.width, limit))).conformed(schema)
            if schema is old.schema and old.rows + len(table) <= limit:
                old.write(old.rows, table.data())
            else:
                self._compact(old, table, limit)
        self._merged_through = int(table.heads["sequence"][-1])

    def _compact(self, old: Segment, new: Table, limit: int) -> None:
        heads = np.concatenate([old.heads(), new.heads])
        heads = heads[sound(heads)]
        width = old.width
        while (groups := _groups(heads, width, limit))[-1] >= limit * 3 // 4:
            width *= 2

        def pieces() -> Iterator[Table]:
            rows = max(4, self._limits.segment_bytes // new.schema.row.itemsize)
            for start in range(0, old.rows, rows):
                piece = old.read(start, start + rows)
                yield piece[sound(piece.heads)].conformed(new.schema)
            yield new

        def merged_rows() -> Iterator[memoryview]:
            # Piece by piece, so that the trainer's memory stays flat. A group may span two pieces.
            carried, done = new[:0], 0
            for piece in pieces():
                keys = groups[done - len(carried) : done + len(piece)]
                rows = joined([carried, piece]).merged(changes(keys))
                carried, done = rows[-1:], done + len(piece)
                yield rows[:-1].data()
            yield carried.data()

        Segment.create(self._merged, new.schema, merged_rows(), width=width)


def _groups(heads: Array, width: int, limit: int) -> Array:
    """Number the merged row that each row belongs to, from 0."""
    buckets = heads["sequence"] // width
    boundary = buckets[1:] != buckets[:-1]
    rewinds = heads["first"][1:] <= heads["last"][:-1]
    # Steps from before and after a restart stay apart, unless a crash loop would break the bound.
    boundary[np.flatnonzero(rewinds)[-max(1, limit // 4) :]] = True
    return np.concatenate([[0], np.cumsum(boundary)])
