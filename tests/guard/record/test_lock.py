"""Readers cannot keep a trainer out, and other trainers can, those of release 0.1 included."""

import contextlib
import fcntl
import json
import os
import socket
import time

import pytest

from fp8guard import GuardError
from fp8guard.record import RunReader, lock
from fp8guard.record.jsonfiles import write_json
from tests.support.daemons import script
from tests.support.runs import SyntheticRun, build_run

TRAINER = """import os, sys
from tests.support.runs import SyntheticRun
os.umask(0o022)
run = SyntheticRun(sys.argv[1])
run.advance(3)
run.close() if sys.argv[2] == "closed" else os.kill(os.getpid(), 9)
"""


@contextlib.contextmanager
def holding(paths, kind=fcntl.LOCK_EX):
    with contextlib.ExitStack() as stack:
        for path in paths:
            fcntl.flock(stack.enter_context(path.open("rb")), kind | fcntl.LOCK_NB)
        yield


def as_released(path, **changes):
    """Make the lock and the state those that release 0.1 leaves."""
    state = {**json.loads((path / "state.json").read_text()), **changes}
    write_json(path / "state.json", state)
    write_json(path / "lock", {"host": state["host"], "pid": state["pid"]})
    (path / "lock.private").unlink(missing_ok=True)


@pytest.mark.parametrize("kind", [fcntl.LOCK_SH, fcntl.LOCK_EX])
@pytest.mark.parametrize("ending", ["closed", "killed"])
@pytest.mark.parametrize("released", [False, True])
def test_a_reader_that_locks_all_it_can_read_blocks_no_restart(tmp_path, monkeypatch, kind, ending, released):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0)
    with script(TRAINER, tmp_path, ending) as trainer:
        trainer.wait()
    if released:
        as_released(tmp_path)
    readable = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_mode & 0o044]
    assert tmp_path / "lock" in readable
    with holding(readable, kind), SyntheticRun(tmp_path, first_step=3) as run:
        run.advance(2)
        assert lock.is_locked(tmp_path / "lock")
        assert (tmp_path / "lock").stat().st_mode & 0o044
        with pytest.raises(GuardError, match="in use"):
            SyntheticRun(tmp_path)
    assert (RunReader(tmp_path).step_range(), run.warnings) == (range(5), [])


@pytest.mark.parametrize("host", [socket.gethostname(), "elsewhere"])
def test_a_live_trainer_of_the_release_is_seen_and_keeps_others_out(tmp_path, host):
    as_released(build_run(tmp_path, steps=3), status="running", host=host, pid=os.getppid(), heartbeat=0)
    with holding([tmp_path / "lock"]):
        assert RunReader(tmp_path).alive()
        with pytest.raises(GuardError, match=f"pid {os.getppid()} on {host}"):
            SyntheticRun(tmp_path)
    assert not RunReader(tmp_path).alive()


def test_a_trainer_that_lost_its_private_file_is_known_by_its_heartbeat(tmp_path, monkeypatch):
    with SyntheticRun(tmp_path) as run:
        (tmp_path / "lock.private").unlink()
        monkeypatch.setattr(time, "sleep", lambda _: run.recorder.flush())
        with pytest.raises(GuardError, match="in use"):
            SyntheticRun(tmp_path)


def test_a_readers_lock_does_not_keep_a_dead_trainer_alive(tmp_path):
    with script(TRAINER, tmp_path, "killed") as trainer:
        trainer.wait()
    as_released(tmp_path, heartbeat=time.time() - 100)
    with holding([tmp_path / "lock"]):
        assert RunReader(tmp_path).health().status == "dead"
