"""Stalls and deaths, when wall clocks jump or differ between hosts."""

import json
import time
from types import SimpleNamespace

import pytest

from fp8guard.record import Recorder, RunReader, ages
from fp8guard.record import step_clock as pace
from fp8guard.record.jsonfiles import write_json
from tests.support.runs import build_run


class Clocks:
    """The true time, and by how much the trainer's and the reader's wall clocks are off."""

    def __init__(self, monkeypatch):
        self.start, self.elapsed, self.trainer_error, self.reader_error = time.time(), 0.0, 0.0, 0.0
        fake = SimpleNamespace(monotonic=lambda: self.elapsed, time=lambda: self.true + self.reader_error)
        for module in ("ages", "step_clock", "reader"):
            monkeypatch.setattr(f"fp8guard.record.{module}.time", fake)

    @property
    def true(self):
        return self.start + self.elapsed

    def trainer(self):
        return self.true + self.trainer_error


@pytest.mark.parametrize("jump", [3600, -3600])
@pytest.mark.parametrize("jumps_at", [(1,), (10,), (10, 11), (19,), (20,)])
@pytest.mark.parametrize("reader_jumps_too", [True, False])
def test_a_jump_hides_no_stall(tmp_path, monkeypatch, jump, jumps_at, reader_jumps_too):
    clocks = Clocks(monkeypatch)
    recorder = Recorder(tmp_path, info={}, tensors=[], warn=pytest.fail, clock=clocks.trainer)
    for step in range(21):
        clocks.elapsed += 1 if step < 20 else 100
        clocks.trainer_error += jump * (step in jumps_at)
        if step < 20:
            recorder.record(step, {"loss": 2.0}, {}, incident=False)
    clocks.reader_error = clocks.trainer_error * reader_jumps_too
    recorder.flush()
    health = RunReader(tmp_path).health()
    recorder.close("finished")
    assert health.status == "stalled"


def test_one_slow_step_sets_the_pace(monkeypatch):
    clocks, steps = Clocks(monkeypatch), pace.StepClock()
    for seconds in (500, 1, 1, 90, 1, 1):  # the first is the start, not a step
        clocks.elapsed += seconds
        slowest = steps.step(clocks.trainer())
    assert slowest == pytest.approx(90, rel=0.01)


@pytest.mark.parametrize("steps_between", [3, 500])
def test_one_hang_does_not_hide_the_next(tmp_path, monkeypatch, steps_between):
    clocks = Clocks(monkeypatch)
    recorder = Recorder(tmp_path, info={}, tensors=[], warn=pytest.fail, clock=clocks.trainer)
    for step, seconds in enumerate([1] * 5 + [200] + [1] * steps_between):
        clocks.elapsed += seconds
        recorder.record(step, {"loss": 2.0}, {}, incident=False)

    def after(seconds):
        clocks.elapsed += seconds
        recorder.flush()
        health = RunReader(tmp_path).health()
        return health.title, health.message

    seen = [after(seconds) for seconds in (2, 38, 50, 330)]
    recorder.close("finished")
    assert [title for title, _ in seen] == ["Healthy", "Healthy", "Paused", "Stalled"]
    said = ("Training normally", "ended 40 s ago", "ended 90 s ago", "no step for 7 min")
    assert all(words in message for words, (_, message) in zip(said, seen, strict=True))
    assert not any("normally" in message for _, message in seen[1:])


@pytest.mark.parametrize("error", [7200, -7200])
def test_a_follower_judges_a_released_trainer_on_a_host_with_another_time(tmp_path, monkeypatch, error):
    state = json.loads((build_run(tmp_path, steps=5) / "state.json").read_text())
    del state["idle_seconds"]
    clocks, reader = Clocks(monkeypatch), RunReader(tmp_path)
    clocks.trainer_error = error

    def status_after(seconds, *dated):
        for _ in range(seconds):
            clocks.elapsed += 1
            state.update(dict.fromkeys(dated, clocks.trainer()), status="running", host="elsewhere")
            write_json(tmp_path / "state.json", state)
            status = reader.health(0).status
        return status

    assert status_after(3, "heartbeat", "step_time") == "healthy"
    clocks.trainer_error -= 3600
    assert status_after(50, "heartbeat") == "healthy"
    assert status_after(15, "heartbeat") == "stalled"
    assert status_after(35) == "dead"


def test_a_heartbeat_from_the_future_is_dated_by_its_file():
    now = time.time()
    found = ages.AgeTracker().ages({"heartbeat": now + 7200, "step_time": now + 7190}, now - 100, 0.0)
    assert found.step == pytest.approx(found.heartbeat + 10)
    assert found.heartbeat >= 100
