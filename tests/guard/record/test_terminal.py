"""Users' names stay text in the terminal."""

import pytest

from fp8guard.cli.main import main
from tests.support.daemons import serving
from tests.support.runs import SyntheticRun

NAME = "a\x1b[2J\x9b\r\nforged\u202e"


def assert_escaped(text):
    assert r"a\x1b[2J\x9b\r\nforged\u202e" in text
    assert all(char.isprintable() for char in text.replace("\n", ""))


@pytest.mark.parametrize(
    "arguments",
    [
        ["status", NAME],
        ["status", "."],
        ["status", f"{NAME}/absent"],
        ["explain", NAME],
        ["explain", "."],
        ["ctl", NAME, "stop"],
        ["serve", f"{NAME}/absent"],
    ],
)
def test_output_and_errors(tmp_path, monkeypatch, capsys, arguments):
    monkeypatch.chdir(tmp_path)
    with SyntheticRun(tmp_path / NAME, layers=[NAME]) as run:
        run.advance(2)
        run.act(NAME, ["bf16", "stop"], [NAME], NAME, cause=NAME, evidence=NAME)
        run.close("stopped")
    main(arguments)
    assert_escaped("".join(capsys.readouterr()))


def test_the_daemons_log(tmp_path, caplog):
    caplog.set_level("INFO", "fp8guard.daemon")
    (tmp_path / NAME).mkdir()
    with serving(tmp_path / NAME):
        assert_escaped("".join(caplog.messages))
