"""Counters, ranks and gaps: each point gets its own step, and what is left out is named."""

import io
import json
import math
import sys

import pytest
from tqdm import tqdm

from fp8guard.logs import open_log
from tests.support.logs import RUN, curve, printed, read, read_with_notes, saved

COUNTERS = {
    "a fraction beside it": 'x {{"update": 0.{index:02}, "loss": "{loss}", "num_updates": "{step}"}}',
    "a fraction beside it, in json": '{{"step": 0.{index:02}, "loss": {loss}, "iteration": {step}}}',
    "out of a total": '{{"global_step/max_steps": "{step}/150", "loss": {loss}}}',
    "out of a total, printed": "{{'loss': {loss}, 'global_step/max_steps': '{step}/150'}}",
    "in words": '{{"iteration": "{step} of 150", "loss": {loss}}}',
    "a run's name too": '{{"name": "z_loss", "metric": "loss", "value": {loss}, "step": {step}}}',
    "any key names the metric": '{{"series": "loss", "Value": {loss}, "step": {step}}}\n'
    '{{"series": "accuracy", "Value": 0.5, "step": {step}}}',
    "a nested name and value": '{{"step": {step}, "data": {{"name": "loss", "value": {loss}}}}}\n'
    '{{"step": {step}, "data": {{"name": "accuracy", "value": 0.5}}}}',
    "a timestamp": '{{"step": {step}, "loss": {loss}, "time_ms": 1700000000000}}',
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_the_step_is_found(tmp_path, kind):
    points, notes = read_with_notes(tmp_path, printed(COUNTERS[kind]))
    assert (curve(points), notes) == (RUN, [])
    assert set(points[0].run) == {"loss", "nonfinite"}


@pytest.mark.parametrize("returns", ["\r", ""])
def test_a_bar_that_counts_in_thousands(tmp_path, returns):
    file, run = io.StringIO(), [(step, 2 + step % 7 / 4) for step in range(1, 1300)]
    with tqdm(total=3000, file=file, mininterval=0, miniters=1, unit_scale=True) as bar:
        for _, loss in run:
            bar.update()
            bar.set_postfix(loss=loss)
    points, notes = read_with_notes(tmp_path, file.getvalue().replace("\r", returns))
    assert [loss for _, loss in curve(points)] == [loss for _, loss in run]
    assert all(abs(point.step - step) <= 1 for point, (step, _) in zip(points, run, strict=True))
    assert "rounded" in notes[0]


def test_a_printed_counter_may_change_to_thousands(tmp_path):
    counts = ["800", "900", "1k", "1.1k", "1.2k"]
    points = read(tmp_path, "".join(f"step {count} | loss 2.{at}\n" for at, count in enumerate(counts)))
    assert [point.step for point in points] == [800, 900, 1000, 1100, 1200]


@pytest.mark.parametrize("label", ["", "[GPU{}] ", "[1,{}]<stdout>:", "[rank{}]: "])
def test_buffered_ranks_keep_their_epochs_and_evaluations(tmp_path, label):
    lines = [f"epoch {at // 20} step {at % 20 + 1} loss {at}.5\n" for at in range(60)]
    lines[30] += "val loss 9\n"
    text = "".join(
        label.format(rank) + line
        for at in range(0, 60, 4)
        for rank in range(3)
        for line in lines[at : at + 4]
    )
    points = read(tmp_path, text)
    assert (curve(points), curve(points, "val_loss")) == ([(at + 1, at + 0.5) for at in range(60)], [(31, 9)])
    assert not any(point.restart for point in points)


@pytest.mark.parametrize(
    "steps",
    [
        [*range(30)] * 5,
        [*range(10, 200, 10), *range(155, 300, 10)],
        [*range(500, 600), *range(40)],
        [*range(20, 30), *[*range(30)] * 4],
    ],
    ids=[
        "a sweep",
        "resumed between two logged steps",
        "the first run's start was cut",
        "a sweep whose start was cut",
    ],
)
def test_runs_that_follow_one_another_are_not_sorted_together(tmp_path, steps):
    points, notes = read_with_notes(tmp_path, "".join(f"step {step} loss 2\n" for step in steps))
    assert [point.step for point in points] == steps
    assert len(notes) == 1
    assert "restart" in notes[0]


def test_null_on_evaluation_rows_and_between_logged_steps_is_no_divergence(tmp_path):
    records = [{"step": step, "loss": None if step % 10 else 2.0, "val_loss": None} for step in range(1, 96)]
    records += [{"step": step, "loss": None, "val_loss": 3.0} for step in (96, 97, 98)]
    points = read(tmp_path, json.dumps(records))
    assert curve(points) == [(step, 2.0) for step in range(10, 100, 10)]


def test_a_series_that_ends_in_nulls_has_diverged(tmp_path):
    points, notes = read_with_notes(tmp_path, '{"loss": [3, null, 2, 1, null, null, null]}')
    assert [point.run["nonfinite"] for point in points] == [0, 0, 0, 1, 1, 1]
    assert "may have been NaN" in notes[1]
    assert "read as NaN (3 times" in notes[2]


def test_the_line_on_which_a_run_dies_counts_though_it_is_short(tmp_path):
    points = read(tmp_path, printed("step {step} | loss {loss} | lr 0.001") + "step 130 | loss nan\n")
    assert points[-1].step == 130
    assert math.isnan(points[-1].run["loss"])


@pytest.mark.parametrize(
    ("end", "note"),
    [
        ('{"loss": 2.5}\n', "no step"),
        ('{"step": NaN, "loss": 2.5}\n', "no usable number"),
        ('{"step": 130, "loss": tensor(2.5)}\n', "not valid JSON"),
        ("step 130: train_loss = nan\n", "NaN or Inf"),
        ("".join(f'{{"step": {s}, "lm_loss": 2.5}}\n' for s in (130, 140, 150)), "another part of the run"),
    ],
)
def test_a_loss_that_is_no_point_is_named(tmp_path, end, note):
    points, notes = read_with_notes(tmp_path, printed('{{"step": {step}, "loss": {loss}}}') + end)
    assert curve(points) == RUN
    assert any(note in text for text in notes)


@pytest.mark.parametrize("end", [",}}", "}} rank=0"])
def test_a_record_may_end_in_a_comma_or_have_text_after_it(tmp_path, end):
    points, notes = read_with_notes(tmp_path, printed('{{"step": {step}, "loss": {loss}' + end))
    assert curve(points) == RUN
    assert not any("lost a point" in text for text in notes)


def test_a_stray_quote_does_not_make_a_console_log_a_broken_table(tmp_path):
    preamble = 'metrics,loss\n"abc\n' + ("x" * 2000 + "\n") * 100
    assert curve(read_with_notes(tmp_path, preamble + printed("step {step} | loss {loss}"))[0]) == RUN


def test_an_empty_cell_is_named_even_in_the_first_row(tmp_path):
    points, notes = read_with_notes(tmp_path, "step,loss\n5,\n" + printed("{step},{loss}") + "```\n")
    assert curve(points) == RUN
    assert notes == ["A step has no loss and was left out. Its loss may have been NaN (at step 5)."]


def test_a_quoted_cell_may_span_lines(tmp_path):
    text = "step,remark,loss\n" + printed('{step},"two\nlines, ""quoted""",{loss}')
    points, notes = read_with_notes(tmp_path, text)
    assert (curve(points), notes) == (RUN, [])


def test_notes_are_given_once_however_often_the_log_is_read(tmp_path):
    with open_log(saved(tmp_path, printed("step {step} loss {loss}") * 2)) as log:
        assert curve(log) == curve(log) == RUN * 2
        assert log.notes == ["The step counter goes back, which was read as a restart (from step 120 to 10)."]


WIDE = {
    "series": lambda names: json.dumps({name: [2.0] * 5 for name in names}),
    "records": lambda names: json.dumps([{"step": s, **dict.fromkeys(names, 2.0)} for s in range(5)]),
    "table": lambda names: (
        f"step,{','.join(names)}\n" + "".join(f"{s}{',2' * len(names)}\n" for s in range(5))
    ),
    "lines": lambda names: "".join(f"step {s} {name}: 2.0\n" for s in range(5) for name in names),
}


@pytest.mark.parametrize("kind", WIDE)
def test_work_grows_linearly_with_the_number_of_series(tmp_path, kind):
    def lines_run(count):
        text, lines = WIDE[kind](["loss", *(f"layer{i}/loss" for i in range(count))]), 0

        def trace(*_):
            nonlocal lines
            lines += 1
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            assert len(read(tmp_path, text)) == 5
        finally:
            sys.settrace(earlier)
        return lines

    assert lines_run(400) < 4.4 * lines_run(100)
