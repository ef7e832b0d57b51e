"""`fp8guard compare`."""

import math

import numpy as np
import pytest

from fp8guard.cli.main import main
from fp8guard.record import Recorder
from fp8guard.report.comparison import Curves, compare
from fp8guard.report.comparison.curves import Curve
from tests.support.logs import command_json, saved

STEPS = np.arange(1000)
NOISE = 0.05
BASE = 3 + np.exp(-STEPS / 100) + np.random.default_rng(0).normal(0, NOISE, len(STEPS))


def table(folder, name, losses, steps=STEPS, **columns):
    rows = [
        ",".join(map(str, [step, loss, *columns.values()])) for step, loss in zip(steps, losses, strict=True)
    ]
    return saved(folder, "\n".join([",".join(["step", "loss", *columns]), *rows]), name)


@pytest.fixture
def baseline(tmp_path):
    return table(tmp_path, "a", BASE, tokens_per_second=1000, mfu=0.4)


@pytest.mark.parametrize(
    ("shift", "verdict"),
    [(0, "same"), (1e-6, "within_noise"), (0.01, "b_worse"), (0.2, "b_worse"), (-0.2, "b_better")],
)
def test_the_gap_is_judged_against_the_noise(tmp_path, capsys, baseline, shift, verdict):
    result = command_json(capsys, "compare", baseline, table(tmp_path, "b", BASE + shift))
    loss = result["loss"]
    assert (result["verdict"], loss["first_step"], loss["last_step"]) == (verdict, 800, 999)
    assert (loss["gap"], loss["relative_gap"]) == pytest.approx((shift, shift / BASE[800:].mean()))
    assert loss["noise"] == pytest.approx(NOISE, rel=0.2)
    assert loss["standard_error"] < 1e-9  # the batches are the same, so their noise cancels


@pytest.mark.parametrize(("factor", "verdict"), [(1.01, "b_worse"), (0.99, "b_better"), (1, "within_noise")])
def test_a_steady_gap_below_the_noise_is_told_from_none(tmp_path, capsys, baseline, factor, verdict):
    other = table(tmp_path, "b", BASE * factor + np.random.default_rng(1).normal(0, 0.005, len(STEPS)))
    result = command_json(capsys, "compare", baseline, other)
    assert abs(result["loss"]["gap"]) < result["loss"]["noise"]
    assert (result["verdict"], result["loss"]["consistent"]) == (verdict, factor != 1)
    assert result["loss"]["relative_gap"] == pytest.approx(factor - 1, abs=5e-4)


@pytest.mark.parametrize("memory", [0, 0.9])
def test_chance_is_seldom_called_consistent(memory):
    gaps = np.random.default_rng(2).normal(0, 0.005, (len(STEPS), 200))
    for step in STEPS[1:]:
        gaps[step] += memory * gaps[step - 1]
    a, *others = (Curves("", {"loss": Curve(STEPS, BASE + gap)}, []) for gap in (0, *gaps.T))
    assert sum(compare(a, b).loss.consistent for b in others) <= 4


def test_one_spike_is_an_unsteady_gap(tmp_path, capsys, baseline):
    other = table(tmp_path, "b", BASE + 5 * (abs(STEPS - 910) < 5))
    assert main(["compare", str(baseline), str(other)]) == 0
    assert "on average, but the gap is unsteady" in capsys.readouterr().out


def test_a_run_directory_against_a_log(tmp_path, capsys):
    recorder = Recorder(tmp_path / "run", info={"name": "mxfp8"}, tensors=[], warn=pytest.fail)
    for step in range(100):
        run = {"loss": BASE[step], "tokens_per_second": 1300 if step else 5, "memory_bytes": step}
        recorder.record(step, run | ({"val_loss": 2.1} if step % 50 == 49 else {}), {}, incident=False)
    recorder.close("finished")
    lines = [
        f"step {s} loss {BASE[s]} tps 1000 mfu 40%\n" + f"step {s} val loss 2\n" * (s % 50 == 49)
        for s in range(1000)
    ]
    result = command_json(capsys, "compare", saved(tmp_path, "".join(lines)), tmp_path / "run")
    assert result["tokens_per_second"] == {"a": 1000, "b": 1300, "ratio": 1.3}
    assert (result["mfu"], result["memory_bytes"]["b"]) == ({"a": 0.4, "b": None, "ratio": None}, 99)
    validation = result["validation"]
    assert (validation["step"], validation["perplexity_a"]) == (99, pytest.approx(math.exp(2)))
    assert validation["relative_perplexity_gap"] == pytest.approx(math.exp(0.1) - 1)
    assert "Only the shared steps" in result["notes"][0]
    assert (result["b"], result["run_names"]) == (str(tmp_path / "run"), {"a": None, "b": "mxfp8"})
    assert main(["compare", result["a"], result["b"]]) == 0
    assert f"B: mxfp8 ({result['b']})" in capsys.readouterr().out


def test_runs_that_logged_different_steps(tmp_path, capsys):
    a, b = (
        table(tmp_path, "a", 9 - STEPS[::2] / 500, STEPS[::2]),
        table(tmp_path, "b", 9.5 - STEPS[1::10] / 500, STEPS[1::10]),
    )
    result = command_json(capsys, "compare", a, b)
    assert result["loss"]["gap"] == pytest.approx(0.5)
    assert "interpolated" in result["notes"][0]


def test_steps_that_a_resume_took_back_are_left_out(tmp_path, capsys, baseline):
    resumed = table(tmp_path, "b", [*BASE[:900], *[9] * 50, *BASE[900:]], [*STEPS[:950], *STEPS[900:]])
    assert command_json(capsys, "compare", baseline, resumed)["verdict"] == "same"


@pytest.mark.parametrize("sound", [0, 990])
def test_a_diverged_run_is_never_within_the_noise(tmp_path, capsys, baseline, sound):
    result = command_json(
        capsys, "compare", baseline, table(tmp_path, "b", np.where(sound > STEPS, BASE, np.nan))
    )
    assert (result["verdict"], result["nonfinite"]) == ("nonfinite", {"a": 0, "b": 1000 - sound})


def test_too_few_shared_steps(tmp_path, capsys, baseline):
    assert (
        command_json(capsys, "compare", baseline, table(tmp_path, "b", [1, 2], [0, 1]))["verdict"]
        == "too_short"
    )
    assert main(["compare", str(baseline), str(table(tmp_path, "b", [1, 2], [2000, 2001]))]) == 2
    assert "share no steps" in capsys.readouterr().err


def test_two_columns_of_one_export(tmp_path, capsys):
    log = saved(
        tmp_path, "Step,bf16 - loss,fp8 - loss\n" + "".join(f"{s},{x},{x + 1}\n" for s, x in enumerate(BASE))
    )
    result = command_json(
        capsys, "compare", log, log, "--loss-column", "bf16 - loss", "--loss-column", "fp8 - loss"
    )
    assert result["loss"]["gap"] == pytest.approx(1)


def test_the_text_and_the_plot(tmp_path, capsys, baseline):
    other = table(tmp_path, "<b>", BASE + 0.01, tokens_per_second=1500)
    assert main(["compare", str(baseline), str(other), "-o", str(tmp_path / "plot.html")]) == 0
    text, page = " ".join(capsys.readouterr().out.split()), (tmp_path / "plot.html").read_text()
    assert "tokens/s 1,000 1,500 x1.500" in text and "MFU (%) 40.0 unknown" in text
    verdict = "consistently higher loss than A, by 0.01 (0.33%)"
    assert verdict in text and verdict in page
    assert "Loss gap" in page and str(other) not in page


def test_a_plot_that_cannot_be_written_names_the_remedy(tmp_path, baseline, capsys):
    (tmp_path / "folder").mkdir()
    assert main(["compare", str(baseline), str(baseline), "-o", str(tmp_path / "folder")]) == 2
    assert "Is a directory. Name another file." in capsys.readouterr().err


def test_speed_is_compared_over_the_shared_steps():
    def run(name, steps, speeds):
        return Curves(
            name, {"loss": Curve(steps, BASE[steps]), "tokens_per_second": Curve(steps, speeds)}, []
        )

    long, short = (
        run("a", STEPS, np.where(STEPS < 200, 1000, 2000)),
        run("b", STEPS[:200], np.full(200, 1300)),
    )
    assert compare(long, short).tokens_per_second.ratio == pytest.approx(1.3)
    assert compare(short, long).tokens_per_second.ratio == pytest.approx(1 / 1.3)
