"""The daemon and `fp8guard ctl` against a real guarded trainer."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import fp8guard
from fp8guard.cli.main import main
from fp8guard.record import RunReader
from tests.support.daemons import Client, eventually, webhook
from tests.support.toys import Toy


def test_an_operator_drives_a_run_and_watches_it(tmp_path, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    daemon, toy = Client(f"http://127.0.0.1:{port}/"), Toy()

    def ctl(*words):
        sent = pool.submit(main, ["ctl", str(tmp_path), *words, "--json"])
        try:
            while not sent.done():
                toy.guarded(guard, 1)
                time.sleep(0.1)
        finally:
            sent.result()
        return json.loads(capsys.readouterr().out.splitlines()[-1])["outcome"]

    with ThreadPoolExecutor() as pool, webhook() as hook:
        monkeypatch.setenv("FP8GUARD_WEBHOOK_URL", hook.url)
        with fp8guard.attach(
            toy.model, toy.optimizer, run_dir=tmp_path, port=port, snapshot_every=2
        ) as guard:
            toy.guarded(guard, 40)
            commands = [["disarm"], ["arm"], ["rescale"], ["bf16", "first"], ["rollback"], ["checkpoint"]]
            assert [ctl(*words) for words in commands] == ["applied"] * len(commands)
            assert ctl("bf16", "no.such.layer") == "refused"
            eventually(lambda: daemon.scrape().value("layer_fp8", layer="first") == 0)
            assert ctl("fp8") == "applied"

            guard.step(toy.backward() * float("nan"))
            eventually(lambda: daemon.scrape().value("nonfinite_steps_total") == 1)
            scrape = daemon.scrape()
            assert scrape.value("run_status", status="incident") == scrape.value("incidents_total") == 1
            for action in ("skip", "rescale", "bf16", "fp8", "rollback", "checkpoint"):
                assert scrape.value("actions_total", action=action) == 1
            assert scrape.value("overflow_ratio", layer="first", tensor="weight") > 0
            assert scrape.find("run_info", mode="enforce")[0].labels["recipe"]
            assert daemon.request("")[0] == 200
            with pytest.raises(fp8guard.TrainingStopped):
                ctl("stop")
    reader = RunReader(tmp_path)
    assert (reader.health().status, [span.layer for span in reader.precision()]) == ("stopped", ["first"])
    assert "The run was stopped" in hook.messages[-1]
