"""Other users' readers cannot keep a trainer out, and other trainers can."""

import contextlib
import errno
import fcntl
import json
import shutil
import time

import pytest

from fp8guard import GuardError
from fp8guard.record import RunReader, reader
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


@pytest.mark.parametrize("kind", [fcntl.LOCK_SH, fcntl.LOCK_EX])
@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_another_user_who_locks_all_they_can_read_blocks_no_restart(tmp_path, kind, ending):
    with script(TRAINER, tmp_path, ending) as trainer:
        trainer.wait()
    assert RunReader(tmp_path).health().status == {"closed": "finished", "killed": "dead"}[ending]
    readable = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_mode & 0o044]
    with holding(readable, kind), SyntheticRun(tmp_path, first_step=3) as run:
        run.advance(2)
        assert RunReader(tmp_path).alive()
        with pytest.raises(GuardError, match="in use"):
            SyntheticRun(tmp_path)
    assert (RunReader(tmp_path).step_range(), run.warnings) == (range(5), [])


@pytest.mark.parametrize(("age", "alive"), [(1, True), (100, False)])
def test_a_reader_that_cannot_open_the_lock_goes_by_the_heartbeat(tmp_path, monkeypatch, age, alive):
    state = json.loads((build_run(tmp_path, steps=3) / "state.json").read_text())
    write_json(tmp_path / "state.json", {**state, "status": "running", "heartbeat": time.time() - age})
    monkeypatch.setattr(reader, "is_locked", lambda path: None)
    assert RunReader(tmp_path).alive() == alive


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_records_and_blocks_no_restart(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with SyntheticRun(tmp_path / "first") as first:
        first.advance(3)
        assert RunReader(tmp_path / "first").alive()
        killed = shutil.copytree(tmp_path / "first", tmp_path / "killed")
    with SyntheticRun(killed, first_step=3) as second:
        second.advance(2)
    assert (RunReader(killed).step_range(), first.warnings + second.warnings) == (range(5), [])
