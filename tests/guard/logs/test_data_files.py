"""Tables, JSON, encodings, and files that are no logs."""

import bz2
import gzip
import json
import lzma
import random
import tracemalloc

import pytest

from fp8guard import GuardError
from fp8guard.logs import open_log, rows
from tests.support.logs import LOSSES, RUN, STEPS, curve, printed, read, saved

CSV = "step,loss,lr\n" + printed("{step},{loss},0.001")
RECORDS = [{"step": step, "loss": loss} for step, loss in RUN]
BY_STEP = {str(step): loss for step, loss in RUN}
TABLES = {
    "plain": CSV,
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": "Step,Loss\n" + printed('{step};"{loss}"').replace(".", ",").replace(";", ","),
    "tabs and capitals": CSV.replace(",", "\t").upper(),
    "title and blank rows": "Loss by step, run 7\n,,\n\n" + CSV.replace("\n", "\r\n,,\r\n") + "Mean,3.75,\n",
    "markdown": "| step | train loss |\n|---|---|\n" + printed("| {step} | {loss} |"),
    "aligned": "banner\n" * 80 + "Step   Training Loss   Validation Loss\n" + printed("{step:4}   {loss:8}"),
    "spaces": "# iter loss\n" + printed("{step} {loss}"),
    "wandb": '"Step","test-1 - train/loss","test-1 - train/loss__MIN"\n' + printed('"{step}","{loss}","0"'),
    "tensorboard export": "Wall time,Step,Value\n" + printed("1.7e9,{step},{loss}"),
    "one metric a row": "step,tag,value\n" + printed("{step},train/loss,{loss}\n{step},accuracy,0.5"),
    "split column": "step,split,loss\n" + printed("{step},train,{loss}", "{step},val,9"),
    "padded with nan": "step,loss,val_loss\n" + printed("{step},{loss},nan", "{step},nan,9.{index}"),
    "lightning": "epoch,lr-AdamW,step,train_loss_epoch,train_loss_step,val_loss\n"
    + printed(",0.001,{step},,,\n0,,{step},,{loss},", "0,,{step},,,9\n0,,{step},7.5,,"),
}
DOCUMENTS = {
    "records": RECORDS,
    "trainer state": {
        "global_step": 120,
        "log_history": [*RECORDS, {"step": 120, "eval_loss": 9}, {"step": 120, "train_loss": 3.75}],
    },
    "typed records": {
        "config": {"loss": 1},
        "history": [*RECORDS, {"type": "valid", "step": 120, "loss": 9}],
    },
    "a list for each split": {"train": RECORDS, "val": [{"step": step, "loss": 9} for step in STEPS]},
    "golden values": {"lm loss": {"step_interval": 10, "values": {**BY_STEP, "130": "nan", "140": "nan"}}},
    "golden list": {"lm loss": {"start_step": 10, "step_interval": 10, "values": [*LOSSES, "nan"]}},
    "columns": {"train_losses": LOSSES, "val_losses": [9, 8], "steps": STEPS, "val_steps": [60, 120]},
    "a list of runs": [{"name": "a", "history": RECORDS}],
    "one loss under two names": [{**record, "train_loss": record["loss"]} for record in RECORDS],
    "pairs": {"train/loss": RUN},
    "tensorboard export": [[1.7e9, step, loss] for step, loss in RUN],
    "records by step": {step: {"loss": loss} for step, loss in BY_STEP.items()},
    "data frame": {"columns": ["step", "loss"], "index": list(range(12)), "data": RUN},
    "data frame by column": {"step": dict(enumerate(STEPS)), "loss": dict(enumerate(LOSSES))},
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables(tmp_path, kind):
    points = read(tmp_path, TABLES[kind])
    assert curve(points) == RUN
    assert not any(point.run["nonfinite"] for point in points)


def test_rows_of_one_step_are_joined(tmp_path):
    assert read(tmp_path, TABLES["lightning"])[3].run == {
        "loss": 4.375,
        "lr": 1e-3,
        "val_loss": 9,
        "nonfinite": 0,
    }


@pytest.mark.parametrize(
    "text", ['step,loss\n"1,000",2.125\n"2,000",1.5\n', "step;loss\n1.000;2,125\n2.000;1,5\n"]
)
def test_thousands_follow_the_decimal_mark(tmp_path, text):
    assert curve(read(tmp_path, text)) == [(1000, 2.125), (2000, 1.5)]


def test_without_steps_the_points_are_counted(tmp_path):
    for text in ("loss\n" + printed("{loss}"), json.dumps({"loss": LOSSES}), json.dumps(LOSSES)):
        assert curve(read(tmp_path, text)) == list(enumerate(LOSSES))


def test_an_appended_table_may_have_other_columns(tmp_path):
    points = read(tmp_path, CSV + "loss,step\n" + printed("{loss},{step}"))
    assert (curve(points), sum(point.restart for point in points)) == (RUN * 2, 1)


def test_unfit_rows_are_reported(tmp_path):
    with open_log(saved(tmp_path, CSV + "130,#DIV/0!,0\n140,2,5,0\n")) as log:
        assert curve(log) == RUN
        assert "2 times, first in row 14, with '#DIV/0!' under 'loss'" in log.notes[0]


def test_two_runs_in_a_table_are_ambiguous_until_one_is_named(tmp_path):
    text = "Step,a - loss,a - lr,b - loss,b - lr\n5,9,9,,\n" + printed("{step},,,{loss},0.001")
    with pytest.raises(
        GuardError, match=r"--loss-column:\n  'b - loss' \(12 points\)\n  'a - loss' \(1 point"
    ):
        read(tmp_path, text)
    points = read(tmp_path, text, loss_column="B - Loss")
    assert (curve(points), {point.run["lr"] for point in points}) == (RUN, {1e-3})
    with pytest.raises(GuardError, match=r"no series is named 'c'.*\n  'b - loss'"):
        read(tmp_path, text, loss_column="c")


@pytest.mark.parametrize("kind", DOCUMENTS)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_documents(tmp_path, kind, indent):
    assert curve(read(tmp_path, json.dumps(DOCUMENTS[kind], indent=indent))) == RUN


@pytest.mark.parametrize("indent", [None, 2])
def test_json_lines_and_indented_records(tmp_path, indent):
    records = [
        {"_step": 3 * index, "train/global_step": s, "train/loss": loss}
        for index, (s, loss) in enumerate(RUN)
    ]
    text = "".join(json.dumps(record, indent=indent) + "\n" for record in records)
    assert curve(read(tmp_path, text + '{"train/global_step": 130, "train/loss": 2')) == RUN


def test_sorted_keys_comments_and_code_fences_change_nothing(tmp_path):
    text = json.dumps(DOCUMENTS["golden values"], indent=2, sort_keys=True)
    assert curve(read(tmp_path, f"```json\n// run 7\n{text}\n```\n")) == RUN


def test_a_real_nan_in_json_is_a_point_and_null_is_none(tmp_path):
    points = read(
        tmp_path, '{"lm loss": {"step_interval": 1, "values": {"1": 2, "2": NaN, "3": null, "4": "nan"}}}'
    )
    assert [(point.step, point.run["nonfinite"]) for point in points] == [(1, 0), (2, 1)]


def test_json_that_breaks_off_is_read_that_far(tmp_path):
    with open_log(saved(tmp_path, json.dumps({"log_history": RECORDS}, indent=2)[:-20])) as log:
        assert curve(log) == RUN[:-1]
        assert "breaks off" in log.notes[0]


def test_console_output_may_begin_with_json(tmp_path):
    text = json.dumps({"loss": 1, "lr": 0.5}, indent=2) + "\n" + printed("step {step} loss {loss}")
    assert curve(read(tmp_path, text)) == RUN


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(tmp_path, encoding):
    for text in ("Läufe\n" + CSV, json.dumps(RECORDS), printed("step {step} loss {loss} °C")):
        assert curve(read(tmp_path, text.encode(encoding))) == RUN


@pytest.mark.parametrize(
    "start", ["\0" * 5000, "\x1b[31m\u2588\x08\x08\n" * 40, "\u2588" * 30_000 + "\n"], ids=range(3)
)
def test_noise_at_the_start_does_not_change_the_encoding(tmp_path, start):
    assert curve(read(tmp_path, start + printed("step\uff1a{step} loss\uff1a{loss}"))) == RUN


def test_a_file_that_is_wrongly_named_as_an_archive_is_told_so(tmp_path):
    with pytest.raises(GuardError, match="wrongly named"), open_log(saved(tmp_path, CSV, "log.gz")):
        pass


@pytest.mark.parametrize("row", ["{step},{loss},{{}}", "{step},{{}},{loss}"])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ("ok", {5: '"oh'}),
        ("ok", {0: '"oh', 1: '"no', 11: '"'}),
        ("ok", {2: '"oh', 9: 'a disk of 5"'}),
        ('"all, well"', {5: '"oh'}),
        ("x" * 20_000, {1: '"oh'}),
        ("ok", {3: '"three\nlines, in\nall"', 4: '"oh'}),
        ("ok", {2: '"oh', 3: 'a disk of 5"'}),
        ("ok", {3: '"it wrote\n1, 2, 3\nand ended"'}),
    ],
    ids=[
        "once",
        "often",
        "closed by chance",
        "among quotes",
        "long rows",
        "after a long cell",
        "closed at once",
        "numbers in a cell",
    ],
)
def test_a_quote_that_is_never_closed_hides_no_row(tmp_path, row, usual, odd):
    header = row.format(step="step", loss="loss").format("note")
    text = printed(row).format(*(odd.get(index, usual) for index in range(len(RUN))))
    assert curve(read(tmp_path, f"{header}\n{text}")) == RUN


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_compressed_logs(tmp_path, module):
    packed = module.compress(CSV.encode())
    assert curve(read(tmp_path, packed)) == RUN
    with pytest.raises(GuardError, match="damaged archive"):
        read(tmp_path, packed[:-12])
    with pytest.raises(GuardError, match="damaged archive"):
        read(tmp_path, packed[:30] + b"\xff" * 20 + packed[50:])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"PK\x03\x04....", "Export the metrics as CSV"),
        (b"step,accuracy\n1,0.5\n", "It begins 'step,accuracy'.*--loss-column"),
        (b"step,loss\n", "no training loss"),
        (b"[" * 100_000, "no training loss"),
        (random.Random(0).randbytes(5000), "no training loss"),
    ],
    ids=range(6),
)
def test_what_is_no_log_is_refused_with_the_reason(tmp_path, content, message):
    with pytest.raises(GuardError, match=message):
        read(tmp_path, content)


def test_damage_never_crashes_the_reader(tmp_path):
    rng, readable = random.Random(0), 0
    for text in [*TABLES.values(), *map(json.dumps, DOCUMENTS.values())] * 4:
        at = rng.randrange(len(text))
        damage = rng.choice(['"', "\n", "nan", "1e999", "{", "]", "\0", ",", "9" * 400])
        try:
            readable += len(read(tmp_path, text[:at] + damage + text[at + rng.randrange(3) :])) > 0
        except GuardError as error:
            assert "--loss-column" in str(error)
    assert readable > 60


@pytest.mark.parametrize(
    ("start", "line", "end"),
    [
        ("step,loss\n", "{},2.5\n", ""),
        ("", "step {} loss 2.5\n", ""),
        ("", '{{"step": {}, "loss": 2.5}}\n', ""),
    ],
)
def test_memory_does_not_grow_with_the_points(tmp_path, monkeypatch, start, line, end):
    monkeypatch.setattr(rows, "_CHUNK", 100)

    def peak(count):
        path = saved(tmp_path, start + "".join(map(line.format, range(count))) + end)
        tracemalloc.start()
        try:
            with open_log(path) as log:
                assert sum(point.step for point in log) == sum(range(count))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4500) - peak(2500) < 2000 * 80  # a list of the points would take 400 bytes each
