"""Live reload. `Edits` is polled by hand, so that only one test depends on the clock."""

import time

import pytest

from fp8guard.rules import RuleError, RuleWatcher, load_rules
from fp8guard.rules.watcher import SETTLED, Edits

FIRST = "rules:\n  - {name: a, when: loss > 1, action: skip}\n"
OLD = FIRST + "  - name: b\n    action: alert\n    when: loss > 25\n"
NEW = OLD.replace("25", "30")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rules.yaml").write_text(OLD)
    return tmp_path / "rules.yaml"


def results(edits, polls=30):
    return [result for _ in range(polls) if (result := edits.poll()) is not None]


def test_an_edit_is_reported_once_and_a_comment_not_at_all(path):
    edits = Edits(load_rules(path))
    path.write_text(OLD + "# note\n")
    assert results(edits) == []
    path.write_text(NEW)
    assert results(edits) == [load_rules(path)]


def test_an_edit_between_loading_and_watching_is_not_lost(path):
    rules = load_rules(path)
    path.write_text(NEW)
    assert results(Edits(rules)) == [load_rules(path)]


def test_no_stage_of_a_slow_save_is_reported(path):
    edits = Edits(load_rules(path))
    path.unlink()
    assert results(edits, SETTLED + 2) == []
    for stage in ("", "rules:\n", FIRST, OLD[:-2]):
        path.write_text(stage)
        assert results(edits, SETTLED + 2) == []
    path.write_text(NEW)
    assert results(edits) == [load_rules(path)]


@pytest.mark.parametrize("broken", [None, "", "rules: [", OLD.replace("loss", "los"), OLD[:-2]])
def test_a_file_that_stays_broken_gives_one_error_until_it_is_mended(path, broken):
    rules = load_rules(path)
    edits = Edits(rules)
    path.unlink() if broken is None else path.write_text(broken)
    [error] = results(edits)
    assert isinstance(error, RuleError) and "rules.yaml" in str(error)
    path.write_text(OLD)
    assert results(edits) == [rules]


def test_deleting_the_last_rule_is_an_edit(path):
    edits = Edits(load_rules(path))
    path.write_text(FIRST)
    assert [len(rules.rules) for rules in results(edits)] == [1]


def test_shortening_a_last_line_that_had_no_newline_is_an_edit(path):
    path.write_text(OLD[:-1])
    edits = Edits(load_rules(path))
    path.write_text(OLD[:-2])
    assert [rules.rules[1].when for rules in results(edits)] == ["loss > 2"]


def test_newly_extended_files_are_watched_even_before_they_exist(path):
    edits, base = Edits(load_rules(path)), path.with_name("base.yaml")
    path.write_text("extends: base.yaml\n")
    assert [type(result) for result in results(edits)] == [RuleError]
    for text in (NEW, OLD):
        base.write_text(text)
        assert results(edits) == [load_rules(base)]


def test_the_thread_keeps_a_good_edit_that_a_broken_one_follows(path):
    watcher = RuleWatcher(load_rules(path), interval=0.002)
    for count, text in enumerate((NEW, "rules: ["), 1):
        path.write_text(text)
        deadline = time.monotonic() + 20
        while len(watcher._results) < count and time.monotonic() < deadline:
            time.sleep(0.005)
    watcher.close()
    assert watcher.take().rules[1].when == "loss > 30"
    assert isinstance(watcher.take(), RuleError)
    assert watcher.take() is None


def test_a_pack_has_nothing_to_watch():
    watcher = RuleWatcher(load_rules("olmo"))
    assert watcher.take() is None
    watcher.close()
