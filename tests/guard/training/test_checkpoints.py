"""What one process saves, trusts, rotates and loads."""

import collections
import copy
import enum
import io
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import fp8guard
from fp8guard.cli.main import main
from fp8guard.record import RunReader
from fp8guard.record.checkpoints import CheckpointRecord
from fp8guard.rules.verdict import Verdict
from fp8guard.training import launcher
from fp8guard.training.checkpoint import folder, writer
from fp8guard.training.distributed import host_memory
from fp8guard.training.restarts import Restarts
from fp8guard.training.state import serialization
from tests.fixtures.checkpoint_format_1 import train as train_the_fixture
from tests.support.restartable import Script
from tests.support.toys import Net, Toy, differing, interventions, journal

FIXTURE = Path(__file__).parents[2] / "fixtures/checkpoint-format-1"


def rule(when, action, more=""):
    return f"rules:\n  - {{name: r, when: '{when}', action: {action}, {more}}}"


def saved(run_dir):
    return [int(name.rpartition("-")[2]) for _, name in reversed(folder.published(run_dir / "checkpoints"))]


def events(run_dir, **fields):
    return [event for event in journal(run_dir) if fields.items() <= event.items()]


def spoil(toy, guard, steps=1):
    for _ in range(steps):
        decision = guard.step(toy.backward() * float("nan"))
    return decision


def resumed(attach, toy=None, **options):
    toy = toy or Toy()
    guard = attach(toy, **options)
    toy.step = guard.resume()
    return toy, guard


@pytest.mark.te
@pytest.mark.parametrize("until", [1, 6, 14])
def test_a_resumed_run_continues_bit_for_bit(tmp_path, until):
    (tmp_path / "whole").mkdir()
    _, expected = Script(tmp_path / "whole").run(until=16)
    Script(tmp_path).run(until=until)
    start, state = Script(tmp_path, seed=1).run(until=16)
    assert (start, differing(expected, state)) == (until, [])
    assert interventions(tmp_path / "run") == interventions(tmp_path / "whole/run")


def test_checkpoints_change_no_bit_and_rotate(attach, run_dir):
    plain = Toy()
    plain.plain(22)
    expected = plain.state()
    toy, guard = resumed(attach, checkpoint_every=5, keep_checkpoints=2)
    assert toy.step == 0
    toy.guarded(guard, 22)
    guard.close()
    assert differing(expected, toy.state()) == []
    assert [event["checkpoint_step"] for event in events(run_dir, kind="checkpoint")] == [5, 10, 15, 20, 22]
    assert saved(run_dir) == [20, 22] and len(list((run_dir / "checkpoints").iterdir())) == 2
    assert json.loads((run_dir / "state.json").read_text())["checkpoint_step"] == 22


def test_a_state_that_trouble_followed_is_never_resumed(attach, run_dir):
    toy = Toy()
    guard = attach(toy, rule("nonfinite", "skip"), checkpoint_every=5, snapshot_every=0)
    toy.guarded(guard, 11)
    spoil(toy, guard, 2)
    guard.close()
    assert saved(run_dir) == [5] and resumed(attach)[0].step == 5


def test_a_run_that_is_never_calm_is_told_so_and_piles_nothing_up(attach, run_dir, capsys):
    toy = Toy()
    guard = attach(toy, rule("nonfinite", "skip"), checkpoint_every=2)
    spoil(toy, guard)
    for _ in range(7):
        toy.guarded(guard, 1)
        spoil(toy, guard)
    assert saved(run_dir) == [] and capsys.readouterr().err.count("cannot keep the checkpoint") == 1
    toy.guarded(guard, 3)
    assert saved(run_dir)


def test_corrupt_weights_are_not_saved_and_are_rolled_back(attach, run_dir):
    toy = Toy()
    guard = attach(toy, rule("corrupt_state", "rollback"), checkpoint_every=5, snapshot_every=0)
    toy.guarded(guard, 9)
    toy.optimizer.state[toy.model.head.bias]["exp_avg_sq"][0] = 1e36  # the loss shows nothing
    assert [decision.actions for decision in toy.guarded(guard, 2)] == [(), ("rollback",)]
    guard.close()
    toy, _ = resumed(attach)
    assert toy.optimizer.state[toy.model.head.bias]["exp_avg_sq"].max() < 1
    assert (toy.step, toy.optimizer.state[toy.model.head.bias]["step"]) == (11, 5)


def test_steps_go_on_while_a_snapshot_is_written_and_leave_it_alone(attach, run_dir, monkeypatch):
    disk, write_data = threading.Event(), writer._Writer.write_data
    monkeypatch.setattr(writer._Writer, "write_data", lambda *args: disk.wait(60) and write_data(*args))
    toy = Toy()
    guard = attach(toy, rule("step == 9", "checkpoint"))
    toy.guarded(guard, 5)
    expected = toy.learned()
    toy.guarded(guard, 25)
    assert saved(run_dir) == []
    disk.set()
    guard.close()
    toy, _ = resumed(attach)
    assert (toy.step, differing(expected, toy.learned())) == (5, [])


def test_the_checkpoint_action_escalates_when_nothing_is_trusted(attach, run_dir):
    toy = Toy()
    spoil(toy, attach(toy, rule("step == 1", "checkpoint")), 2)
    (event,) = events(run_dir, rule="r")
    assert event["action"] == "alert" and "no snapshot is trusted yet" in event["message"]


@pytest.mark.parametrize("snapshot_every", [0, 5])
def test_an_operator_can_ask_for_a_checkpoint(attach, run_dir, snapshot_every):
    toy = Toy()
    guard = attach(toy, snapshot_every=snapshot_every)
    toy.guarded(guard, 8)
    answers = []
    operator = threading.Thread(target=lambda: answers.append(main(["ctl", str(run_dir), "checkpoint"])))
    operator.start()
    while operator.is_alive():
        toy.guarded(guard, 1)
        operator.join(0.2)
    guard.close()
    assert answers == [0] and len(saved(run_dir)) == 1


def test_stop_saves_the_newest_trusted_state(attach, run_dir):
    toy = Toy()
    guard = attach(toy, rule("nonfinite", "stop"), checkpoint_every=100)
    toy.guarded(guard, 11)
    with pytest.raises(fp8guard.TrainingStopped):
        spoil(toy, guard)
    assert saved(run_dir) == [5]


@pytest.mark.te
@pytest.mark.parametrize("free_bytes", [None, 1])
def test_a_rollback_uses_the_disk_without_snapshots(attach, run_dir, monkeypatch, free_bytes):
    monkeypatch.setattr(host_memory, "available", lambda: free_bytes)
    toy = Toy()
    guard = attach(toy, rule("nonfinite", "rollback"), checkpoint_every=5, snapshot_every=free_bytes or 0)
    toy.guarded(guard, 5)
    expected = toy.state()
    toy.guarded(guard, 6)  # the checkpoint of step 10 is not trusted yet
    assert spoil(toy, guard).actions == ("rollback",)
    assert differing(expected, toy.state()) == ["rng"] and guard.steps == 12
    assert events(run_dir, action="rollback")[0]["checkpoint"] == "000001-step-5"


def test_failed_rollbacks_go_on_from_memory_to_disk_and_past_damage(attach, run_dir):
    toy = Toy()
    rules = rule("nonfinite", "rollback") + "\nbudgets: {rollback: {limit: 10, within: 100}}"
    guard = attach(toy, rules, checkpoint_every=4, snapshot_every=4, keep_checkpoints=9)
    toy.guarded(guard, 24)
    (run_dir / "checkpoints/000003-step-12/.metadata").unlink()
    spoil(toy, guard, 5)
    went = [(event["restored_step"], "checkpoint" in event) for event in events(run_dir, action="rollback")]
    assert went == [(20, False), (16, False), (8, True), (4, True), (4, True)]
    guard.close()
    toy, _ = resumed(attach)  # not what the rollbacks undid
    assert (toy.step, toy.optimizer.state[toy.model.head.bias]["step"]) == (29, 4)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", "flipped"),
        (".metadata", "cut"),
        ("chunks.json", "flipped"),
        ("manifest.json", "flipped"),
        ("manifest.json", "missing"),
    ],
)
def test_damage_is_reported_and_the_checkpoint_before_is_used(attach, run_dir, name, damage):
    toy = Toy()
    with attach(toy, checkpoint_every=2) as guard:
        toy.guarded(guard, 2)
        expected = toy.learned()
        toy.guarded(guard, 1)
    file = run_dir / "checkpoints/000002-step-3" / name
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink()
    if damage != "missing":
        file.write_bytes(content[: 100 if damage == "cut" else None])
    toy, _ = resumed(attach)
    assert (toy.step, differing(expected, toy.learned())) == (2, [])
    (alert,) = events(run_dir, rule="checkpoint-damaged")
    assert "000002-step-3" in alert["reason"] and name in alert["reason"]


def changed(name, module):
    def build():
        net = Net()
        setattr(net, name, module)
        return net

    return Toy(1, model=build)


def with_sgd():
    toy = Toy(1)
    toy.optimizer = torch.optim.SGD(toy.model.parameters(), 0.1)
    return toy


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (lambda: changed("head", torch.nn.Linear(32, 9)), r"head.\w+ is \(8,.* there and \(9,.* here"),
        (lambda: changed("head", torch.nn.Linear(32, 8).double()), "float32 there and torch.float64 here"),
        (lambda: changed("tail", torch.nn.Linear(8, 8)), "it lacks tail.weight"),
        (lambda: changed("head", None), "it holds head.bias, head.weight, which the model lacks"),
        (with_sgd, "trained with AdamW, not SGD"),
    ],
)
def test_a_checkpoint_of_another_model_is_an_error_that_changes_nothing(attach, run_dir, other, complaint):
    toy = Toy()
    with attach(toy, checkpoint_every=5) as guard:
        toy.guarded(guard, 1)
    toy = other()
    guard, before = attach(toy), toy.state()
    with pytest.raises(fp8guard.GuardError, match=complaint):
        guard.resume()
    assert (differing(before, toy.state()), guard.steps, saved(run_dir)) == ([], 0, [1])


def test_a_run_that_forgets_to_resume_removes_and_loads_nothing_older(attach, run_dir, capsys):
    for steps in (3, 1):
        toy = Toy()
        with attach(toy, checkpoint_every=9, keep_checkpoints=1, snapshot_every=0) as guard:
            toy.guarded(guard, steps)
            with pytest.raises(fp8guard.GuardError, match="nothing to roll back to"):
                guard.rollback()
    assert "Call guard.resume()" in capsys.readouterr().err and saved(run_dir) == [3, 1]


def test_a_newer_format_is_refused(attach, run_dir):
    (newer := run_dir / "checkpoints/000001-step-1").mkdir(parents=True)
    folder.write_manifest(newer, {"format": 2})
    with pytest.raises(fp8guard.GuardError, match="newer format 2"):
        resumed(attach)


class Notes:
    def __init__(self):
        self.state = {"seen": np.zeros(2), "sum": torch.zeros(2), "device": object()}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_the_scaler_and_extra_state_are_resumed_without_pickle(attach, capsys):
    def start():
        toy, notes, ema = Toy(), Notes(), torch.nn.Linear(2, 2)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(toy.optimizer, [2, 4])
        options = {"scaler": scaler, "scheduler": scheduler, "state": {"notes": notes, "ema": ema}}
        return toy, attach(toy, checkpoint_every=9, **options), notes, ema, scaler, scheduler

    toy, guard, notes, ema, scaler, _ = start()
    notes.state |= {"seen": np.ones(2), "sum": torch.ones(2)}
    torch.nn.init.ones_(ema.weight)
    for _ in range(3):
        scaler.scale(loss := toy.loss()).backward()
        guard.step(loss)
    guard.close()
    assert "leave out objects['notes']['device']" in capsys.readouterr().err
    toy, guard, notes, ema, scaler, scheduler = start()
    assert guard.resume() == 3 and (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (8, 1)
    assert notes.state["seen"].tolist() == notes.state["sum"].tolist() == ema.weight[0].tolist() == [1, 1]
    assert type(notes.state["device"]) is object and scheduler.milestones == collections.Counter([2, 4])
    assert toy.optimizer.param_groups[0]["lr"] == pytest.approx(3e-4)


def test_quantized_optimizer_state_is_resumed(tmp_path):
    optim = pytest.importorskip("torchao.optim")

    def train(run_dir, until):
        torch.manual_seed(0)
        model = torch.nn.Linear(64, 64, bias=False)
        optimizer = optim.AdamW8bit(model.parameters())
        with fp8guard.attach(model, optimizer, None, run_dir, checkpoint_every=9, expect_fp8=False) as guard:
            for _ in range(guard.resume(), until):
                (loss := model(torch.randn(64)).square().sum()).backward()
                guard.step(loss)
        return model.state_dict()

    with torch.compiler.set_stance("force_eager"):
        train(tmp_path / "a", 2)
        assert differing(train(tmp_path / "a", 4), train(tmp_path / "b", 4)) == []


def test_plain_data_survives_a_safe_load():
    Colour, Pair = enum.Enum("Colour", "red blue"), collections.namedtuple("Pair", "a b")
    state = {
        np.int64(3): [np.float32(0.1), b"\xff", {1, 2}, (None, 2**80)],
        "window": collections.deque([1.5], 4),
        "odd": [Colour.blue, Pair(1, 2), collections.OrderedDict(a=1)],
    }
    file = io.BytesIO()
    torch.save(serialization.encode(state, pytest.fail), file)
    file.seek(0)
    back = serialization.decode(torch.load(file, weights_only=True), {"odd": [Colour.red, Pair(0, 0)]})
    assert back == state and repr(list(back.values())) == repr(list(state.values()))


def as_an_earlier_release_saved(path):
    """With torch's index alone, whatever that now holds."""
    manifest = folder.read_manifest(path)
    (path / "chunks.json").unlink()
    del manifest["files"]["chunks.json"]
    manifest["files"][".metadata"] = folder.fingerprint(path / ".metadata")
    folder.write_manifest(path, manifest)


def test_an_index_opens_whose_enums_were_pickled_by_name(attach, monkeypatch):
    """As Python 3.11.2 pickles them, which is Debian 12's."""
    toy = Toy()
    with monkeypatch.context() as patch, attach(toy, checkpoint_every=5) as guard:
        patch.setattr(enum.Enum, "__reduce_ex__", lambda self, _: (getattr, (type(self), self.name)))
        toy.guarded(guard, 1)
    as_an_earlier_release_saved(guard.run_dir / "checkpoints/000001-step-1")
    assert resumed(attach)[0].step == 1


@pytest.mark.parametrize(
    ("index", "named"),
    [
        (b"ccollections\nCounter\n.", "collections.Counter"),
        (b"cbuiltins\ngetattr\n(ctorch\nSize\nVnumel\ntR.", "attribute 'numel'"),
    ],
)
def test_an_index_that_names_other_code_is_damage(attach, run_dir, index, named):
    toy = Toy()
    with attach(toy, checkpoint_every=5) as guard:
        toy.guarded(guard, 1)
    path = run_dir / "checkpoints/000001-step-1"
    (path / ".metadata").write_bytes(index)
    as_an_earlier_release_saved(path)
    assert resumed(attach)[0].step == 0
    assert named in events(run_dir, rule="checkpoint-damaged")[0]["reason"]


def test_sigterm_saves_and_then_reaches_the_handler_that_close_restores(attach, run_dir):
    seen = []

    def own(*_):
        seen.append(saved(run_dir))

    before = signal.signal(signal.SIGTERM, own)
    try:
        toy = Toy()
        guard = attach(toy, checkpoint_every=100)
        for _ in range(2):
            toy.guarded(guard, 2)
            os.kill(os.getpid(), signal.SIGTERM)
        guard.close()
        assert seen == [[3], [3, 4]] and signal.getsignal(signal.SIGTERM) is own
        attach(toy)
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.te
def test_the_guards_state_can_ride_in_another_checkpoint(tmp_path):
    (tmp_path / "whole").mkdir()
    _, expected = Script(tmp_path / "whole").run(until=16)
    script = Script(tmp_path)

    def owners():
        return script.optimizer, script.scheduler, guard

    def save(step):
        if step == 9:
            weights = {name: t for name, t in script.model.state_dict().items() if "_extra_state" not in name}
            torch.save([weights, torch.get_rng_state(), guard.state_dict()], tmp_path / "own.pt")
            theirs.extend(copy.deepcopy(owner.state_dict()) for owner in owners()[:2])

    theirs = []
    with script.attach(checkpoint_every=None) as guard:
        script.train(guard, until=10, after_step=save)
    script = Script(tmp_path, seed=1)
    with script.attach(checkpoint_every=None) as guard:
        weights, rng, own = torch.load(tmp_path / "own.pt", weights_only=True)
        script.model.load_state_dict(weights, strict=False)
        for owner, state in zip(owners(), [*theirs, own], strict=True):
            owner.load_state_dict(state)
        torch.set_rng_state(rng)
        script.train(guard, until=16)
        assert differing(expected, script.state()) == []
        for wrong, complaint in (({}, "not a guard's"), ({"version": 9}, "newer"), ({"version": 1}, "lacks")):
            with pytest.raises(fp8guard.GuardError, match=complaint):
                guard.load_state_dict(wrong)


def test_a_run_directory_of_format_1_still_opens(tmp_path):
    shutil.copytree(FIXTURE, run_dir := tmp_path / "run")
    assert RunReader(run_dir).health().to_json()["status"] == "finished"
    start, model, seen = train_the_fixture(run_dir, epochs=2)
    _, expected, all_seen = train_the_fixture(tmp_path / "afresh", epochs=2)
    assert start == 9 and seen == all_seen[-len(seen) :]
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_an_exception_saves_the_newest_trusted_snapshot(attach, run_dir):
    toy = Toy()
    with pytest.raises(ZeroDivisionError), attach(toy, checkpoint_every=100, snapshot_every=4) as guard:
        toy.guarded(guard, 11)
        raise ZeroDivisionError
    assert saved(run_dir) == [8]


def test_a_run_that_ends_on_an_unusual_step_saves_its_final_weights_as_suspect(attach, run_dir, capsys):
    toy = Toy()
    guard = attach(toy, rule("nonfinite", "skip"), checkpoint_every=4, keep_checkpoints=1, snapshot_every=0)
    toy.guarded(guard, 9)
    spoil(toy, guard)
    toy.guarded(guard, 1)
    guard.close()
    assert verdicts(run_dir, capsys) == [(4, "good"), (11, "suspect")]
    assert resumed(attach)[0].step == 11


def verdicts(run_dir, capsys):
    capsys.readouterr()
    assert main(["checkpoints", str(run_dir), "--json"]) == 0
    return [(row["step"], row["verdict"]) for row in json.loads(capsys.readouterr().out)]


def test_a_resume_reads_only_the_newest_few_and_can_still_go_back_to_any(
    attach, run_dir, monkeypatch, capsys
):
    toy = Toy()
    with attach(toy, checkpoint_every=1, keep_checkpoints=100, snapshot_every=0) as guard:
        toy.guarded(guard, 24)
    (run_dir / "checkpoints.json").unlink()  # as in a directory from an earlier release
    (run_dir / "checkpoints.jsonl").unlink()
    assert verdicts(run_dir, capsys) == [(step, "good") for step in range(1, 25)]
    read, read_manifest = set(), folder.read_manifest
    monkeypatch.setattr(folder, "read_manifest", lambda path: read.add(path) or read_manifest(path))
    toy, guard = resumed(attach, checkpoint_every=100, keep_checkpoints=23)
    assert toy.step == 24 and len(read) == 16
    toy.guarded(guard, 1)
    guard.close()
    assert saved(run_dir) == list(range(3, 26))
    guard = attach(toy)
    with pytest.raises(fp8guard.GuardError, match="no checkpoint of step 2"):
        guard.resume(2)
    assert guard.resume(step=4) == 4
    toy.guarded(guard, 1)
    guard.close()
    assert verdicts(run_dir, capsys) == [(step, "good" if step <= 4 else "bad") for step in range(3, 26)]
    assert resumed(attach)[0].step == 4


@pytest.mark.parametrize(
    ("signal", "asked"), [("loss", "ShutdownWorkload"), ("layer_rank_error", "ExcludeThisNode")]
)
def test_a_stop_tells_the_fault_tolerant_launcher(attach, run_dir, monkeypatch, signal, asked):
    sent, toy = [], Toy()
    monkeypatch.setenv("FT_LAUNCHER_IPC_SOCKET", str(run_dir / "unused"))
    monkeypatch.setattr(launcher, "ask_fault_tolerant_launcher", lambda action, *_: sent.append(action))
    monkeypatch.setattr(Restarts, "review", lambda *_: ([Verdict("r", ("stop",), signals=(signal,))], []))
    with pytest.raises(fp8guard.TrainingStopped):
        toy.guarded(attach(toy), 1)
    assert sent == [asked] and (CheckpointRecord.read(run_dir).stopped is None) == (
        asked == "ExcludeThisNode"
    )
