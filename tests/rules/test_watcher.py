"""Live reload. `Edits` is polled by hand, so that only one test depends on the clock."""

import ast
import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from fp8guard.rules import RuleError, load_rules
from fp8guard.rules.ruleset import RuleSet
from fp8guard.rules.syntax import parse_condition
from fp8guard.rules.watcher import SETTLED, SETTLED_IF_DRASTIC, Edits, RuleWatcher

FIRST = "rules:\n  - {name: a, when: loss > 1, action: skip}\n"
OLD = FIRST + "  - name: b\n    action: alert\n    when: loss > 25\n"
NEW = OLD.replace("25", "30")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rules.yaml").write_text(OLD)
    return tmp_path / "rules.yaml"


def results(edits, polls=2 * SETTLED_IF_DRASTIC):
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


STOP = (
    "budgets: {skip: {limit: 20}}\nrules:\n  - name: a\n    action: stop\n    when: loss > 100\n    for: 30\n"
)
LET = "rules: [{name: a, when: loss > limit, action: skip}]\nlet:\n  limit: 100\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("old", [STOP, LET], ids=["stop", "let"])
def test_a_save_that_stalls_anywhere_applies_no_harmful_rule(path, old, encoding):
    path.write_text(old, encoding)
    rules, new = load_rules(path), "# edited\n" + old
    for end in range(len(new) - 12, len(new) - 1):
        path.write_text(old, encoding)
        edits = Edits(rules)
        path.write_text(new[:end], encoding)
        assert not any(isinstance(result, RuleSet) for result in results(edits, SETTLED_IF_DRASTIC))


def test_a_save_that_stays_inside_a_threshold_is_refused_until_it_ends(path):
    path.write_text(STOP)
    edits, new = Edits(load_rules(path)), STOP.replace("20", "30")
    path.write_text(new[: new.index("loss > 1") + 8])
    assert ["half saved" in str(result) for result in results(edits)] == [True]
    path.write_text(new)
    assert results(edits) == [load_rules(path)]


@pytest.mark.parametrize(
    ("addition", "drastic"),
    [
        ("  - {name: c, when: loss > 9, action: alert}\n", False),
        ("  - name: c\n    action: alert\n    when: loss > 9", False),
        ("  - {name: c, when: loss > 9, action: stop, mode: observe}\n", False),
        ("  - {name: c, when: loss > 9, action: rollback}\n", True),
        ("    escalate: {after: 1, within: 9, to: stop}\n", True),
        ("budgets: {rollback: {limit: 0}}\n", True),
    ],
)
def test_an_edit_that_can_roll_back_or_stop_waits_longer(path, addition, drastic):
    edits = Edits(load_rules(path))
    path.write_text(OLD + addition)
    early, late = results(edits, SETTLED + 1), results(edits)
    assert ((late, early) if drastic else (early, late)) == ([load_rules(path)], [])


def test_a_changed_let_is_an_edit(path):
    path.write_text(LET)
    edits = Edits(load_rules(path))
    path.write_text(LET.replace("100", "50"))
    assert [rules.rules[0].lets for rules in results(edits)] == [(("limit", "50"),)]


@pytest.mark.parametrize("part", ["loader.Loader.load", "watcher.read_bytes"])
def test_an_unexpected_error_is_reported_once_and_the_edit_is_tried_again(path, monkeypatch, part):
    edits = Edits(load_rules(path))
    path.write_text(NEW)
    with monkeypatch.context() as patch:
        patch.setattr(f"fp8guard.rules.{part}", lambda *_: 1 / 0)
        assert ["ZeroDivisionError" in str(result) for result in results(edits)] == [True]
    assert results(edits) == [load_rules(path)]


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


def test_two_threads_can_parse_at_once():
    text, others = "loss > 2 * mean(loss, 64) + 3 * std(loss, 64)", []

    def parse_in_another_thread(*_):
        """Only a garbage collection can pause a thread inside `ast.parse`."""
        if sys._getframe(1).f_code is ast.parse.__code__ and len(others) < 20:
            others.append(pool.submit(parse_condition, text, {}))
            wait(others, timeout=0.02)

    thresholds = gc.get_threshold()
    with ThreadPoolExecutor(1) as pool:
        gc.callbacks.append(parse_in_another_thread)
        gc.set_threshold(1, 10**6, 10**6)
        try:
            own = parse_condition(text, {})
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(parse_in_another_thread)
    assert others and own.usable and all(other.result().usable for other in others)
