"""Delivery to a local Slack-like receiver, through outages and restarts."""

import errno
import shutil
import time
from types import SimpleNamespace

import pytest

from fp8guard import GuardError
from fp8guard.daemon import notifier
from fp8guard.daemon.settings import Settings
from fp8guard.daemon.watch import Runs
from fp8guard.daemon.webhook import Webhook
from tests.support.daemons import eventually, webhook
from tests.support.runs import SyntheticRun, build_run


@pytest.fixture
def hook():
    with webhook() as server:
        yield server


def daemon(root, hook, **settings):
    """A fresh daemon's notifier. Each call of the result is one round, without the pauses between them."""
    runs = Runs(Settings(root=root, **settings))
    one = notifier.Notifier(Webhook(hook.url), runs)

    def poll(*, final=True):
        runs.refresh()
        one.poll(final=final)
        return one

    return poll


def test_each_stage_is_sent_once_however_often_the_daemon_restarts(tmp_path, hook):
    with SyntheticRun(tmp_path / "a", ranks=2) as run:
        run.fault("overflow", 2)
        daemon(tmp_path, hook)()
        run.fault("overflow", 2)
        daemon(tmp_path, hook)()
        assert len(hook.messages) == 1
        assert "a: incident\n\nStep 0: overflow in blocks.0.mlp.up" in hook.messages[0]
        assert "on rank 1" in hook.messages[0]
        run.recover()
        run.advance(5)
        run.fault("spike")
    for _ in range(2):
        daemon(tmp_path, hook)()
    assert len(hook.messages) == 2
    assert all(
        text in hook.messages[1] for text in ("Steps 0 to 1", "Step 7: loss-spike", "The run finished")
    )


def test_two_daemons_do_not_both_send(tmp_path, hook):
    with SyntheticRun(tmp_path) as run:
        polls = [daemon(tmp_path, hook), daemon(tmp_path, hook)]
        for _ in range(2):
            run.fault("overflow")
            run.recover()
            for poll in polls:
                poll()
            polls.reverse()
    assert len(hook.messages) == 2


@pytest.mark.parametrize("status", [500, 429, 302])
def test_an_outage_costs_one_warning_and_no_message(tmp_path, hook, caplog, status, no_sleep):
    poll, hook.status = daemon(build_run(tmp_path), hook), status
    poll()
    assert poll(final=False).failures == 1  # it backs off
    assert poll().failures == 2
    hook.status = 200
    assert poll().delivered == 1
    assert hook.messages[0].count("recovered") == 3
    assert caplog.text.count(f"HTTP {status}") == 1
    assert "SECRET" not in caplog.text


def test_a_receiver_that_asks_for_a_pause_gets_it(tmp_path, hook, caplog, no_sleep):
    hook.status, hook.retry_after, hook.body = 429, "30", b"rate_limited"
    assert not daemon(build_run(tmp_path, steps=2), hook)().refused
    assert (hook.requests, no_sleep) == (3, [30, 30])
    assert "HTTP 429 (rate_limited)" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize(
    ("body", "said"), [(b"channel_is_archived", " (channel_is_archived)"), (b"no /services/SECRET", "")]
)
def test_a_refusal_is_not_repeated_for_an_hour_and_loses_nothing(
    tmp_path, hook, caplog, monkeypatch, body, said
):
    hook.status, hook.body = 410, body
    poll, now = daemon(build_run(tmp_path, steps=2), hook), [time.monotonic()]
    monkeypatch.setattr(notifier, "time", SimpleNamespace(monotonic=lambda: now[0], time=time.time))
    assert poll().refused and poll().refused and hook.requests == 1
    assert f"HTTP 410{said}. Will retry in 60 min" in caplog.text and "SECRET" not in caplog.text
    hook.status, now[0] = 200, now[0] + 3601
    assert not poll(final=False).refused and len(hook.messages) == 1


def test_a_message_that_is_refused_holds_up_no_other_run(tmp_path, hook):
    poll, hook.status = daemon(build_run(tmp_path / "a", steps=2).parent, hook), 400
    assert poll().refused and poll().failures == 1
    hook.status = 200
    with SyntheticRun(tmp_path / "b", name="mine") as run:
        run.fault("overflow")
        eventually(lambda: poll().delivered)
    assert [message.split(": ")[1] for message in hook.messages] == ["mine"]


def test_stalls_and_deaths_are_sent_even_if_no_daemon_saw_them(tmp_path, hook):
    with SyntheticRun(tmp_path / "live", started=time.time() - 100) as run:
        run.advance(3)
        daemon(run.path, hook)()
        seen, unseen = (shutil.copytree(run.path, tmp_path / name) for name in ("seen", "unseen"))
    daemon(seen, hook)()
    for path in (seen, unseen):
        with SyntheticRun(path, first_step=3):
            daemon(path, hook)()
    stall, death, restart = hook.messages
    assert "has taken no step" in stall
    assert "died at step 2" in death
    assert "died without closing the run, and was restarted" in restart


def test_a_storm_is_one_message_and_names_cannot_ping_anyone(tmp_path, hook):
    faults = {step: ("overflow", 0) for step in range(0, 600, 20)}
    daemon(build_run(tmp_path, steps=600, faults=faults, layers=["<!channel> @here"]), hook)()
    (message,) = hook.messages
    assert "21 earlier notices" in message
    assert "&lt;!channel&gt;" in message
    assert "@here" not in message


def test_a_run_that_ended_long_ago_is_not_announced(tmp_path, hook):
    build_run(tmp_path, started=time.time() - 10 * 86400)
    for _ in range(2):
        daemon(tmp_path, hook)()
    assert hook.messages == []


def test_a_full_disk_neither_stops_nor_repeats_messages(tmp_path, hook, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with SyntheticRun(tmp_path) as run:
        poll = daemon(tmp_path, hook)
        poll()
        monkeypatch.setattr(notifier, "write_json", full)
        for _ in range(3):
            run.fault("overflow")
            poll()
    assert len(hook.messages) == 1


@pytest.mark.parametrize(
    "url", ["hooks.example/SECRET", "file:///SECRET", "http://[/SECRET", "http://x/SECRET\n"]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(GuardError, match="not an http") as caught:
        Webhook(url)
    assert "SECRET" not in str(caught.value)
