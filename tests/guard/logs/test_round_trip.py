"""A known series, written in each format and harmed as real jobs harm it, comes back or earns a note."""

import io
import json
import math
import random

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fp8guard import GuardError
from tests.support.logs import read_with_notes

SEEDS = range(4)
# What comes before the rows, each row, and what follows them.
TEXTS = {
    "csv": ("step,loss,lr\n", "{step},{loss},0.001\n", ""),
    "quoted csv": ('"Step","train/loss","lr"\n', '"{step}","{loss}","0.001"\n', ""),
    "one metric a row": ("name,metric,value,step\n", "a,loss,{loss},{step}\n", ""),
    "markdown": ("| step | loss | lr |\n|---|---|---|\n", "| {step} | {loss} | 0.001 |\n", ""),
    "json lines": ("", '{{"step": {step}, "loss": {loss}, "lr": 0.001}}\n', ""),
    "nested json lines": ("", '{{"step": "{step}/9000", "train": {{"loss": {loss}, "lr": 0.001}}}}\n', ""),
    "json records": ('{"history": [\n', '{{"step": {step}, "loss": {loss}, "lr": 0.001}},\n', "{}]}"),
    "json pairs": ('{"loss": [\n', "[{step}, {loss}],\n", "[]]}"),
    "console": ("", "step {step} | loss {loss} | lr 0.001\n", ""),
    "block": ("", "[step={step}/9000]\n    train/loss={loss}\n    lr=0.001\n", ""),
    "events": (
        "",
        ':::LOG {{"key": "loss", "value": {loss}, "meta": {{"step": {step}, "lr": 0.001}}}}\n',
        "",
    ),
    "bar": ("", "\r 2%|# | {step}/9000 [00:01<00:09, 9.0it/s, loss={loss}, lr=0.001]", "\n"),
}
FORMATS = [*TEXTS, "tensorboard"]


def series(rng):
    """Losses are multiples of 1/64, which every format holds exactly."""
    stride, count = rng.choice([1, 5, 10]), rng.randrange(130, 200)
    return [(stride * (index + 1), rng.randrange(130, 500) / 64) for index in range(count)]


def row(kind, step, loss):
    if kind in TEXTS:
        return TEXTS[kind][1].format(step=step, loss=loss).encode()
    file, summary = io.BytesIO(), Summary(value=[Summary.Value(tag="loss", simple_value=loss)])
    RecordWriter(file).write(Event(wall_time=1.0, step=step, summary=summary).SerializeToString())
    return file.getvalue()


def rows(kind, run):
    return [row(kind, step, loss) for step, loss in run]


def read_back(folder, kind, body, finished=True):
    """The series, the indexes of its restarts, and the notes."""
    start, _, end = TEXTS.get(kind, ("", "", ""))
    points, notes = read_with_notes(folder, start.encode() + b"".join(body) + end.encode() * finished)
    restarts = [index for index, point in enumerate(points) if point.restart]
    return [(point.step, point.run["loss"]) for point in points], restarts, notes


def same(got, run):
    return json.dumps(got) == json.dumps(run)  # NaN equals NaN


@pytest.fixture(params=FORMATS)
def kind(request):
    return request.param


@pytest.fixture
def trials():
    return [(rng, series(rng)) for rng in map(random.Random, SEEDS)]


def test_a_clean_log_comes_back_with_no_note(tmp_path, kind, trials):
    for _, run in trials:
        assert read_back(tmp_path, kind, rows(kind, run)) == (run, [], [])


def test_a_restart_is_kept_where_it_happened(tmp_path, kind, trials):
    for rng, run in trials:
        crash = rng.randrange(20, len(run))
        resumed = [(step, loss + 1) for step, loss in run[rng.randrange(crash - 2) :]]
        got, restarts, _ = read_back(tmp_path, kind, rows(kind, run[:crash] + resumed))
        assert (got, restarts) == (run[:crash] + resumed, [crash])


def test_rows_out_of_order_are_sorted(tmp_path, kind, trials):
    for rng, run in trials:
        late = list(run)
        late.insert(rng.randrange(60, 70), late.pop(rng.randrange(1, 59)))
        for order in (late, run[::-1], rng.sample(run, len(run)), sorted(run, key=lambda pair: str(pair[0]))):
            got, restarts, notes = read_back(tmp_path, kind, rows(kind, order))
            assert (got, restarts) == (run, [])
            assert "out of order" in notes[0]


def flushed(rng, kind, run, ranks):
    """Each rank writes a few rows at a time. The last one sees a NaN that the others do not."""
    size, body = rng.randrange(2, 12), []
    for start in range(0, len(run), size):
        for rank in rng.sample(range(ranks), ranks):
            own = [
                (s, x if rank == ranks - 1 or math.isfinite(x) else 3.0) for s, x in run[start : start + size]
            ]
            body += rows(kind, own)
    return body


def test_interleaved_ranks_are_one_run_until_they_restart(tmp_path, kind, trials):
    for rng, run in trials:
        ranks, at = rng.choice([2, 4, 8]), rng.randrange(len(run))
        run[at] = (run[at][0], math.nan)
        body = flushed(rng, kind, run[:100], ranks) + flushed(rng, kind, run[80:], ranks)
        got, restarts, _ = read_back(tmp_path, kind, body)
        assert same(got, run[:100] + run[80:])
        assert restarts == [100]


@pytest.mark.parametrize("spelling", ["nan", "NaN", "-inf", "null", "None", "", "#NUM!"])
def test_a_diverged_run_never_looks_clean(tmp_path, kind, trials, spelling):
    number = spelling.lower() in ("nan", "-inf")
    if kind == "json pairs" and spelling in ("", "#NUM!"):
        with pytest.raises(GuardError, match=r"not valid JSON.*line \d+"):
            read_back(tmp_path, kind, rows(kind, [(1, 2.5), (2, spelling), (3, 2.5)]))
        return
    if kind == "tensorboard":
        spelling, number = float(spelling) if number else math.inf, True
    for rng, run in trials[:3]:
        at = rng.randrange(40, len(run) - 2)
        got, _, notes = read_back(tmp_path, kind, rows(kind, run[:at] + [(s, spelling) for s, _ in run[at:]]))
        assert got[:at] == run[:at]
        if number or (spelling in ("null", "None") and "json" in kind):
            assert [(step, math.isfinite(loss)) for step, loss in got[at:]] == [
                (s, False) for s, _ in run[at:]
            ]
        else:
            assert notes


def test_a_torn_row_costs_no_more_than_itself_and_the_next(tmp_path, kind, trials):
    if kind == "json pairs":
        pytest.skip("a document that is broken in the middle is refused")
    for rng, run in trials * 4:
        body, at = rows(kind, run), rng.randrange(10, len(run) - 10)
        body[at] = body[at][: rng.randrange(1, len(body[at]))] + rng.choice([b"", b"\n", b"\0" * 9 + b"\n"])
        got, restarts, notes = read_back(tmp_path, kind, body)
        assert set(run[:at] + run[at + 2 :]) <= set(got)
        # Where the tear leaves neither a step nor a loss, nothing shows that a row was there.
        assert notes or (set(got) <= set(run) and not restarts and run[at + 1] in got), body[at : at + 2]


def test_a_log_that_stops_anywhere_is_read_that_far(tmp_path, kind, trials):
    for rng, run in trials * 4:
        at = rng.randrange(110, len(run))
        *body, last = rows(kind, run[: at + 1])
        cut = last[: rng.randrange(len(last))]
        got, _, notes = read_back(tmp_path, kind, [*body, cut], finished=False)
        assert set(run[:at]) <= set(got), cut
        assert notes or got in (run[:at], run[: at + 1]), cut
