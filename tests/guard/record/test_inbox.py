"""Commands from `fp8guard ctl` to the trainer, and GPU readings."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from fp8guard.cli.control import send
from fp8guard.cli.main import main
from fp8guard.record import RunReader
from fp8guard.record.inbox import Inbox
from fp8guard.record.jsonfiles import write_json
from tests.support.daemons import eventually
from tests.support.runs import SyntheticRun, build_run


@pytest.fixture
def inbox(tmp_path):
    warnings = []
    with SyntheticRun(tmp_path), closing(Inbox(tmp_path, warnings.append)) as inbox:
        yield inbox
    assert warnings == []


@pytest.mark.parametrize(("ok", "outcome", "code"), [(True, "applied", 0), (False, "refused", 1)])
def test_ctl_waits_for_the_answer(tmp_path, inbox, capsys, ok, outcome, code):
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(main, ["ctl", str(tmp_path), "bf16", "*.mlp.*", "head", "--json"])
        (command,) = eventually(inbox.take)
        assert (command.name, command.layers) == ("bf16", ("*.mlp.*", "head"))
        inbox.acknowledge(command, 7, ok, "two layers")
        assert sent.result() == code
    reply = json.loads(capsys.readouterr().out)
    assert (reply["outcome"], reply["step"], reply["message"]) == (outcome, 7, "two layers")
    assert inbox.take() == []


def test_the_answer_to_stop_arrives_though_the_run_ends(tmp_path, inbox):
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(send, RunReader(tmp_path), "stop")
        inbox.acknowledge(eventually(inbox.take)[0], 3, True, "stopping")
        inbox.close()
        assert sent.result().outcome == "applied"


def test_commands_keep_their_order_while_the_trainer_is_busy(tmp_path, inbox):
    names = ["disarm", "checkpoint", "arm"]
    assert {send(RunReader(tmp_path), name, timeout=0).outcome for name in names} == {"queued"}
    taken = []
    eventually(lambda: taken.extend(inbox.take()) or len(taken) == 3)
    assert [command.name for command in taken] == names


def test_a_command_that_the_run_never_reached_is_refused(tmp_path, inbox):
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(send, RunReader(tmp_path), "rollback")
        eventually(lambda: inbox._commands)
        inbox.close()
        assert sent.result().outcome == "refused"


def test_leftover_and_damaged_commands_never_fire(tmp_path):
    with SyntheticRun(tmp_path):
        folder = tmp_path / "inbox"
        folder.mkdir()
        write_json(folder / "listener.json", {"token": "of a process that was then killed"})
        assert send(RunReader(tmp_path), "stop", timeout=0).outcome == "queued"
    (folder / "torn.command").write_text('{"name": "st')
    with SyntheticRun(tmp_path), closing(Inbox(tmp_path, pytest.fail)) as inbox:
        eventually(lambda: len(list(folder.glob("*.reply"))) == 2)
        assert send(RunReader(tmp_path), "from-a-later-release").outcome == "refused"
        assert inbox.take() == []


def test_the_inbox_comes_back_after_it_is_deleted(tmp_path, inbox):
    shutil.rmtree(tmp_path / "inbox")
    eventually((tmp_path / "inbox/listener.json").exists)
    send(RunReader(tmp_path), "arm", timeout=0)
    assert eventually(inbox.take)[0].name == "arm"


def test_ctl_names_what_is_wrong(tmp_path, capsys):
    build_run(tmp_path, steps=5)
    assert main(["ctl", str(tmp_path), "stop"]) == 2
    assert "no live trainer to command. The run finished at step 4." in capsys.readouterr().err
    assert main(["ctl", str(tmp_path), "rollback", "mlp"]) == 2
    assert "acts on the whole run" in capsys.readouterr().err


def test_readings_are_the_worst_of_the_fresh_nodes(tmp_path, inbox, monkeypatch):
    now = time.time()
    for node, age, temperature, utilization in [("old", 100, 99, 0.0), ("a", 0, 60, 0.2), ("b", 1, 80, 0.9)]:
        signals = {"gpu_temperature": temperature, "gpu_utilization": utilization, "loss": 0}
        write_json(tmp_path / f"inbox/{node}.gpu", {"time": now - age, "signals": signals})
    eventually(lambda: inbox.readings() == {"gpu_temperature": 80, "gpu_utilization": 0.2})
    monkeypatch.setattr(time, "time", lambda: now + 20)
    assert inbox.readings() == {}


def test_a_job_whose_directory_was_moved_does_not_take_its_successors_commands(tmp_path):
    path = tmp_path / "run"
    with SyntheticRun(path), closing(Inbox(path, pytest.fail)) as old:
        path.rename(tmp_path / "moved")
        with SyntheticRun(path), closing(Inbox(path, pytest.fail)) as new:
            taken = []
            for _ in range(4):
                send(RunReader(path), "arm", timeout=0.3)
            eventually(lambda: taken.extend(new.take()) or len(taken) == 4)
            assert old.take() == []
