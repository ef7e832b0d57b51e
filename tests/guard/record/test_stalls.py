"""The trainer's side of a file system that stops answering."""

import errno
import threading

import pytest

from fp8guard.record import RunReader, inbox, journal, recorder, writer
from fp8guard.record.backlog import Backlog
from fp8guard.record.inbox import Inbox
from fp8guard.record.lock import Lock
from fp8guard.record.worker import Worker
from tests.guard.record.stalls import stalled
from tests.support.daemons import eventually
from tests.support.runs import SyntheticRun


@pytest.fixture
def impatient(monkeypatch):
    """Call the result once the run is open, to shorten the waits that a stall will use up."""

    def shorten():
        for name in ("INTERVENTION_SECONDS", "ROUND_SECONDS", "CLOSE_SECONDS"):
            monkeypatch.setattr(writer, name, 0.05)

    return shorten


@pytest.mark.parametrize(
    "call",
    [
        (journal, "append_lines"),
        (journal.Journal, "sync"),
        (Lock, "intact"),
        (Backlog, "drain"),
        (writer, "write_json"),
        (writer, "append_lines"),
    ],
)
def test_every_call_returns_and_all_is_written_in_order_afterwards(tmp_path, monkeypatch, impatient, call):
    run = SyntheticRun(tmp_path)
    impatient()
    with stalled(monkeypatch, *call) as stall:
        for step in range(20):
            run.act(f"rule-{step}", ["skip"])
            run.recorder.update(bf16_layers=run.layers[: step // 10])
            run.advance(1)
        assert stall.reached.wait(30)
        run.recorder.save_evidence(19)
        run.close("stopped")
        assert threading.current_thread() not in stall.threads
    reader = RunReader(tmp_path)
    eventually(lambda: reader.health().status == "stopped")
    assert [e["rule"] for e in reader.events() if e["action"]] == [f"rule-{step}" for step in range(20)]
    assert (reader.step_range(), reader.problems()) == (range(20), [])
    assert [span.start for span in reader.precision()] == [10]
    (warning,) = run.warnings
    assert "does not answer" in warning


def test_a_stall_is_waited_for_once(monkeypatch):
    over, waits, wait = threading.Event(), [], threading.Condition.wait
    worker = Worker(over.wait, "test")
    assert not worker.run(0.05)

    def counted(condition, seconds=None):
        waits.append(seconds)
        return wait(condition, seconds)

    with monkeypatch.context() as patch:
        patch.setattr(worker._changed, "wait", lambda seconds: counted(worker._changed, seconds))
        assert not any(worker.run(0.05) for _ in range(100))
    assert all(seconds <= 0 for seconds in waits)
    over.set()
    assert worker.run(60)
    assert worker.delay == 0


def test_a_line_does_not_wait_behind_the_rows(tmp_path, monkeypatch):
    with SyntheticRun(tmp_path) as run, stalled(monkeypatch, Backlog, "drain") as stall:
        assert stall.reached.wait(30)
        run.act("urgent", ["rollback"])
        assert RunReader(tmp_path).events()[-1]["rule"] == "urgent"


def test_a_stall_that_nothing_waits_for_is_reported(tmp_path, monkeypatch):
    with SyntheticRun(tmp_path) as run, stalled(monkeypatch, writer, "write_json") as stall:
        assert stall.reached.wait(30)
        monkeypatch.setattr(writer, "STALL_SECONDS", 0)
        run.record()
        assert len(run.warnings) == 1


def test_what_does_not_fit_in_memory_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_MAX_UNWRITTEN", 10)
    monkeypatch.setattr(recorder, "_MAX_PRECISION_LINES", 10)
    with SyntheticRun(tmp_path) as run:
        run.recorder.flush()
        with stalled(monkeypatch, Lock, "intact"):
            eventually(lambda: run.recorder._writer._rounds.delay)
            for step in range(30):
                run.act("again", ["rollback"])
                run.recorder.update(bf16_layers=[f"layer-{step}"])
                run.record()
        run.recorder.flush()
    reader = RunReader(tmp_path)
    assert reader.health().actions == {"rollback": 10, "skip": 10}  # each drops its own update
    assert [problem.split(" were")[0] for problem in reader.problems()] == [
        "20 events",
        "20 changes of precision",
    ]
    assert [span.layer for span in reader.precision() if span.stop is None] == ["layer-29"]
    assert len(run.warnings) == 1


def test_an_unfinished_record_is_reported_though_earlier_trouble_had_the_warning(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = SyntheticRun(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_json", full)
        run.advance(1)
    run.advance(1)
    monkeypatch.setattr(writer, "write_json", full)
    run.close()
    assert ["cannot finish" in warning for warning in run.warnings] == [False, True]


def test_the_inbox_closes_while_its_folder_is_stalled(tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "_CLOSE_SECONDS", 0.05)
    box = Inbox(tmp_path, pytest.fail)
    with stalled(monkeypatch, Inbox, "_collect") as stall:
        assert stall.reached.wait(30)
        assert (box.take(), box.readings()) == ([], {})
        box.close()
        assert threading.current_thread() not in stall.threads
    eventually(lambda: not (tmp_path / "inbox/listener.json").exists())
