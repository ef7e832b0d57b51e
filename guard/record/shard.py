"""Read one folder of rows while its writer appends, merges and deletes."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fp8guard.record.segment import DamagedSegment, Segment, sound
from fp8guard.record.store import DETAIL, MERGED, RECENT, segment_paths
from fp8guard.record.table import HEAD, Array, Table

NO_STEP = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Part:
    """Some rows of one segment."""

    segment: Segment
    rows: Array
    heads: Array

    def where(self, mask: Array) -> "Part":
        return self if mask.all() else Part(self.segment, self.rows[mask], self.heads[mask])


@dataclass(frozen=True)
class View:
    """A folder at one moment. `merged` and `recent` hold each step once; `detail` repeats merged steps."""

    merged: list[Part]
    detail: list[Part]
    recent: list[Part]

    @property
    def parts(self) -> list[Part]:
        return self.merged + self.detail + self.recent

    def between(self, start: int, stop: int) -> "View":
        """The rows that touch steps `start <= step < stop`."""

        def cut(parts: list[Part]) -> list[Part]:
            kept = (
                part.where((part.heads["last"] >= start) & (part.heads["first"] < stop)) for part in parts
            )
            return [part for part in kept if len(part.rows)]

        return View(cut(self.merged), cut(self.detail), cut(self.recent))

    def current(self, before: int = NO_STEP) -> "View":
        """Without the rows that a restart took back, and those from step `before` on."""
        timeline = self.merged + self.recent
        # Plain arrays first: joining structured ones is many times slower, and most runs never go back.
        first, last = (
            np.concatenate([np.empty(0, np.int64), *(part.heads[field] for part in timeline)])
            for field in ("first", "last")
        )
        back = first[1:] <= last[:-1]
        if not back.any() and before == NO_STEP:
            return self
        rewinds = np.concatenate([np.empty(0, HEAD), *(part.heads for part in timeline)])[1:][back]
        # A row is current up to the lowest step that any later restart went back to.
        ceilings = np.minimum.accumulate(np.append(rewinds["first"], before)[::-1])[::-1]
        begins = rewinds["sequence"] - np.where(rewinds["count"] > 1, rewinds["count"].astype(int) - 1, 0)

        def cut(parts: list[Part]) -> list[Part]:
            kept = []
            for part in parts:
                ceiling = ceilings[np.searchsorted(begins, part.heads["sequence"], "right")]
                heads = part.heads.copy()
                heads["last"] = np.minimum(heads["last"], ceiling - 1)
                kept.append(Part(part.segment, part.rows, heads).where(heads["first"] < ceiling))
            return [part for part in kept if len(part.rows)]

        return View(cut(self.merged), cut(self.detail), cut(self.recent))


class Shard:
    """The reader of one `Store`. It remembers row heads, so a later look reads only the new ones."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged: list[Path] = []
        self._heads: dict[bytes, Array] = {}

    @contextmanager
    def view(self) -> Iterator[View]:
        with ExitStack() as stack:
            damaged = sorted(self.folder.glob("*.damaged"))
            heads: dict[bytes, Array] = {}

            def parts(paths: list[Path]) -> list[Part]:
                found = []
                for path in paths:
                    try:
                        segment = stack.enter_context(Segment(path))
                    except DamagedSegment:
                        damaged.append(path)
                    except OSError as error:
                        if error.errno not in (errno.ENOENT, errno.ESTALE):
                            raise
                    else:
                        rows = heads[segment.identity] = self._heads_of(segment)
                        found.append(Part(segment, np.arange(len(rows)), rows).where(sound(rows)))
                return [part for part in found if len(part.rows)]

            # In the order in which rows move, so that one which moves meanwhile is seen twice, not never.
            recent = parts(segment_paths(self.folder, RECENT))
            detail = parts(segment_paths(self.folder, DETAIL))
            merged = parts([self.folder / MERGED])
            through = merged[0].heads["sequence"].max() if merged else -1
            recent = [part.where(part.heads["sequence"] > through) for part in recent]
            detail = [part.where(part.heads["sequence"] <= through) for part in detail]
            self.damaged, self._heads = damaged, heads
            yield View(merged, [p for p in detail if len(p.rows)], [p for p in recent if len(p.rows)])

    def _heads_of(self, segment: Segment) -> Array:
        known = self._heads.get(segment.identity, np.empty(0, HEAD))[: segment.rows]
        return known if len(known) == segment.rows else np.concatenate([known, segment.heads(len(known))])


class Tail:
    """Follows the newest rows of one `Store`, at a cost that does not depend on how many it has."""

    def __init__(self, folder: Path, since: float) -> None:
        self._folder, self._since = folder, since
        self._done: dict[str, tuple[tuple[int, ...], bytes, int]] = {}  # file name: stat, identity, rows

    def poll(self) -> Iterator[Table]:
        """Yield the new rows. The first poll starts near the time `since`, or else near the end."""
        paths = segment_paths(self._folder, RECENT)
        self._done = {path.name: self._done[path.name] for path in paths if path.name in self._done}
        for path in paths:
            try:
                stat = path.stat()
                stamp = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
                seen, identity, rows = self._done.get(path.name, ((), b"", 0))
                if stamp == seen or (stat.st_mtime < self._since and path not in paths[-2:]):
                    continue
                with Segment(path) as segment:
                    table = segment.read(rows if segment.identity == identity else 0)
                self._done[path.name] = (stamp, segment.identity, segment.rows)
            except (FileNotFoundError, DamagedSegment):
                continue
            real = sound(table.heads)
            if real.any():
                yield table if real.all() else table[real]
