"""Kills, full disks, deleted and damaged directories, and the lock."""

import errno
import json
import os
import random
import shutil
import signal
import sys
import threading
import time

import numpy as np
import pytest

from fp8guard import GuardError
from fp8guard.record import RunReader
from fp8guard.record.backlog import Backlog
from fp8guard.record.segment import Segment
from fp8guard.record.store import Limits, _Tier
from tests.support.daemons import eventually, script
from tests.support.runs import SyntheticRun, build_run

SMALL = {
    "exact_steps": 64,
    "tier_bytes": 1,
    "tier_rows": 8,
    "merged_rows": 8,
    "margin": 2,
    "segment_bytes": 2000,
}
PRELUDE = "import os, sys, time\nfrom tests.support.runs import *\nfrom fp8guard.record import *\n"
PRELUDE += "from fp8guard.record.store import Limits\n"


def assert_whole(reader):
    loss = reader.run_series("loss")
    assert loss.steps.tolist() == [0, *(loss.last_steps[:-1] + 1)]
    assert reader.problems() == []
    for line in (reader.path / "events.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_kill_9_at_any_moment_leaves_a_run_that_opens_and_appends(tmp_path):
    code = f"""{PRELUDE}
run = SyntheticRun(sys.argv[1], layers=2, first_step=int(sys.argv[2]), limits=Limits(**{SMALL}))
while True:
    run.advance(9)
    run.fault("overflow")
    print(run.step, flush=True)
"""
    rng, step = random.Random(0), 0
    for _ in range(8):
        with script(code, tmp_path, step) as trainer:
            flushed = [trainer.stdout.readline()]
            time.sleep(rng.uniform(0, 0.15))
            trainer.kill()
            flushed += trainer.stdout.read().split("\n")[:-1]
        reader = RunReader(tmp_path)
        step = reader.step_range().stop
        assert step >= int(flushed[-1])
        assert reader.health().status == "dead"
        assert_whole(reader)
    assert reader.health().actions["rescale"] >= step // 10 - 8


def test_a_stop_between_merging_a_segment_and_deleting_it_counts_nothing_twice(tmp_path, monkeypatch):
    def die(_):
        raise OSError(errno.EIO, "interrupted")

    with monkeypatch.context() as patch, SyntheticRun(tmp_path, limits=Limits(**SMALL)) as run:
        patch.setattr(_Tier, "drop_oldest", die)
        run.advance(100)
    assert (tmp_path / "signals/merged.rows").exists()
    assert_whole(RunReader(tmp_path))
    written = RunReader(tmp_path).step_range().stop  # fewer than 100 if a round of writing failed early
    build_run(tmp_path, first_step=written, steps=200, faults={}, limits=Limits(**SMALL))
    assert_whole(RunReader(tmp_path))
    with Segment(tmp_path / "signals/merged.rows") as merged:
        heads = merged.heads()
    assert heads["count"].sum() == heads["last"][-1] + 1


@pytest.mark.parametrize(
    "tail", [b'{"step": 3, "ru', b"\0" * 5000, b'{"step": 3, "message": "' + b"x" * 9000]
)
def test_half_written_ends_are_ignored_and_then_mended(tmp_path, tail):
    build_run(tmp_path, steps=20)
    for path in [*tmp_path.rglob("*.rows"), *tmp_path.glob("*.jsonl")]:
        with path.open("ab") as file:
            file.write(tail if path.suffix == ".jsonl" or not tail[0] else tail[:33])
    reader = RunReader(tmp_path)
    assert (len(reader.events()), reader.step_range()) == (2, range(20))
    build_run(tmp_path, first_step=20, steps=20)
    assert (len(reader.events()), reader.step_range()) == (4, range(40))
    assert_whole(reader)


def test_signals_reach_the_disk_when_steps_stop_coming(tmp_path):
    with SyntheticRun(tmp_path) as run:
        run.record()
        run.act("high", ["alert"])
        reader = RunReader(tmp_path)
        assert reader.events()[-1]["rule"] == "high"
        eventually(lambda: reader.step_range() == range(1))


@pytest.mark.parametrize(("ending", "status"), [("", "finished"), ("1 / 0", "dead")])
def test_exit_without_close_loses_nothing(tmp_path, ending, status):
    with script(f"{PRELUDE}run = SyntheticRun(sys.argv[1])\nrun.record()\n{ending}", tmp_path) as trainer:
        trainer.wait()
    reader = RunReader(tmp_path)
    assert (reader.step_range(), reader.health().status) == (range(1), status)


def test_a_full_disk_costs_one_warning_and_nothing_once_there_is_room(tmp_path):
    code = f"""{PRELUDE}import resource
run = SyntheticRun(sys.argv[1])
run.advance(10)
before = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))  # writes fail part-way, as on a full disk
for _ in range(5):
    run.advance(9)
    run.fault("overflow")
resource.setrlimit(resource.RLIMIT_FSIZE, before)
run.advance(10)
run.close()
print(*run.warnings, sep="\\n")
"""
    with script(code, tmp_path) as trainer:
        (warning,) = trainer.stdout.readlines()
    assert "Training goes on" in warning
    reader = RunReader(tmp_path)
    assert [one.step for one in reader.steps() if one.tensors] == list(range(70))
    assert reader.health().actions == {"skip": 5, "rescale": 5}
    assert not list(tmp_path.rglob("*.tmp"))
    assert_whole(reader)


def test_a_slow_disk_costs_resolution_but_not_peaks_or_memory(tmp_path, monkeypatch):
    awake, drain, sizes = threading.Event(), Backlog.drain, []

    def slow_drain(backlog, **options):
        awake.wait()
        sizes.append(backlog.size)
        return drain(backlog, **options)

    with SyntheticRun(tmp_path, layers=40, limits=Limits(backlog_bytes=50_000)) as run:
        monkeypatch.setattr(Backlog, "drain", slow_drain)
        for step in range(400):
            run.record(tensors={"amax": {5: 1e9}} if step == 150 else None)
        awake.set()
    assert 25_000 < max(sizes) <= 50_000
    reader = RunReader(tmp_path)
    assert reader.tensor_series("amax", start=150, stop=151).values[0, 5] == 1e9
    assert len(run.warnings) == 1
    assert f"{400 - len(reader.run_series('loss'))} steps were not recorded" in reader.problems()[0]


def test_a_deleted_directory_costs_one_warning_and_comes_back(tmp_path):
    path = tmp_path / "run"
    with SyntheticRun(path) as run:
        for _ in range(2):
            run.advance(10)
            shutil.rmtree(path)
            run.fault("overflow")
        run.advance(5)
        assert RunReader(path).alive()
    assert len(run.warnings) == 1
    assert RunReader(path).step_range() == range(21, 27)
    assert RunReader(path).health().actions == {"skip": 1, "rescale": 1}


def test_a_job_never_writes_into_its_successors_directory(tmp_path):
    with SyntheticRun(tmp_path / "run") as old:
        (tmp_path / "run").rename(tmp_path / "moved")
        with SyntheticRun(tmp_path / "run") as new:
            old.fault("overflow")
            new.advance(3)
    reader = RunReader(tmp_path / "run")
    assert (reader.incidents(), reader.step_range(), len(old.warnings)) == ([], range(3), 1)


def test_bad_values_and_a_raising_warn_never_reach_the_trainer(tmp_path):
    with SyntheticRun(tmp_path, warn=lambda message: run.warnings.append(message) or 1 / 0) as run:
        run.recorder.record(0, {}, {"amax": np.zeros(2)}, incident=False)
        run.recorder.event(0, "r", "alert", value=np.float32("nan"), odd=object(), deep={1: [np.inf]})
        run.advance(3)
    run.record()
    event = RunReader(tmp_path).events()[1]
    assert (event["value"], event["deep"], len(run.warnings)) == ("nan", {"1": ["inf"]}, 1)
    assert_whole(RunReader(tmp_path))


def test_the_lock_excludes_others_until_close(tmp_path):
    with SyntheticRun(tmp_path) as first:
        assert RunReader(tmp_path).alive()
        with pytest.raises(GuardError, match="another guard in this process"):
            SyntheticRun(tmp_path)
        first.advance(2)
    SyntheticRun(tmp_path).close()
    assert not first.warnings


def test_the_lock_dies_with_its_process_though_a_forked_worker_lives(tmp_path):
    code = f"""{PRELUDE}
run = SyntheticRun(sys.argv[1])
if not os.fork():
    sys.exit()  # a worker that ends must not close the run
os.wait()
if not os.fork():
    print(os.getpid(), flush=True)
time.sleep(60)
"""
    with script(code, tmp_path) as trainer:
        worker = int(trainer.stdout.readline())
        try:
            assert RunReader(tmp_path).alive()
            with pytest.raises(GuardError, match=f"another job .pid {trainer.pid}"):
                SyntheticRun(tmp_path)
            trainer.kill()
            trainer.wait()
            assert RunReader(tmp_path).health().status == "dead"
            SyntheticRun(tmp_path).close()
        finally:
            os.kill(worker, signal.SIGKILL)


def test_directories_that_cannot_be_used_say_why(tmp_path):
    run = build_run(tmp_path / "runs/a", steps=1)
    (tmp_path / "file").touch()
    for path, message in [
        ("absent", "does not exist"),
        ("file", "is a file"),
        ("runs", "Did you mean .*runs/a"),
    ]:
        with pytest.raises(GuardError, match=message):
            RunReader(tmp_path / path)
    for path in ("file", "file/below"):
        with pytest.raises(GuardError, match="not a directory"):
            SyntheticRun(tmp_path / path)
    journal = (run / "events.jsonl").read_bytes()
    for text, message in [
        ('{"format": 2}', "newer format 2"),
        ("{", "damaged"),
        ('{"format": "1"}', "damaged"),
    ]:
        (run / "run.json").write_text(text)
        for opener in (RunReader, SyntheticRun):
            with pytest.raises(GuardError, match=message):
                opener(run)
    assert (run / "events.jsonl").read_bytes() == journal


@pytest.mark.parametrize("damage", ["empty", "noise", "half", "wrong types"])
def test_any_damaged_file_leaves_the_rest_readable_and_writable(tmp_path, damage):
    original = build_run(tmp_path / "original", limits=Limits(**{**SMALL, "segment_bytes": 8000}))
    names = ["state.json", "session.json", "events.jsonl", "precision.jsonl", "signals/merged.rows"]
    names += [
        str(max(original.glob(f"{folder}/recent-*")).relative_to(original))
        for folder in ("signals", "tensors/*")
    ]
    for index, name in enumerate(names):
        path = shutil.copytree(original, tmp_path / str(index))
        old = (path / name).read_bytes()
        wrong = (
            b'{"step": "x", "run": 3, "totals": [], "layers": 1, "info": 2, "folds": [4], "started": []}\n'
        )
        new = {"empty": b"", "noise": random.Random(0).randbytes(3000), "half": old[: len(old) // 2]}
        (path / name).write_bytes(new.get(damage, wrong))
        reader = RunReader(path)
        json.dumps(reader.health().to_json(), allow_nan=False)
        assert list(reader.steps())
        assert reader.tensor_series("amax").values.size
        reader.precision()
        if damage == "noise" and name not in ("session.json", "precision.jsonl"):
            assert name in " ".join(reader.problems())
        build_run(path, first_step=300, steps=5)
        assert reader.step_range().stop == 305


def test_nothing_here_loads_torch():
    code = "import sys, fp8guard.record, fp8guard.daemon.service; print('torch' in sys.modules)"
    with script(code, stderr=sys.__stderr__) as process:
        assert process.stdout.read() == "False\n"
