"""Find the labelled numbers in a console line.

A line is split into its numbers and the text between them. That text is the same for every line that one
print statement wrote, so it is studied once.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp8guard.logs.names import TRAINING, UNITS, VALIDATION, VALUE_KEYS, Loss, Vocabulary, words
from fp8guard.logs.numbers import MULTIPLES
from fp8guard.logs.rows import Form, Shape

NUMBER = re.compile(
    r"(?=[-+.\dnNiI])(?<![\w.])"
    r"(?!(?<=\w\()1e-\d+\):)(?!(?<=\w\(1e-)\d+\):)"  # the unit in `lr(1e-3):` belongs to the label
    r"([-+]?(?:(?:\d+(?:,\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b))"
)
_LONGEST_LABEL = 120
_CODE = re.compile(
    r"^\s*(#|//|>>>|(assert|def|if|for|return)\s.*[(=<>]|(?!.*loss)[\w.]+ = 0$)"
    r"|\b(print\w*|logg\w+\.(?!py)\w+)\("
)
_SEPARATOR = re.compile(
    r"""(["']?\s*(?:[:=\uff1a]|->|\s-\s)?[\s"'\[#]*(?:(?:tensor|np\.float\d+|Array)\(\[?)?)$"""
)
_LABEL = re.compile(r"(?:[\w/.%@-]+ )*[\w/.%@-]+(?: ?\([\w/% -]+\))?$")
_NOISE = re.compile(r"^(?:.*(?:\b(?:info|debug|warning)| -) |(?:ms|s|sec|-) )", re.IGNORECASE)
_UNIT = re.compile(r" ?(%|[A-Za-z]+\b)(?![:=/])")
_TRAILING_LABEL = re.compile(r" ?([A-Za-z%][\w/% ]*?) *(?:[|,;)]|$)")
_BAR_TAIL = re.compile(r"\[|\[[=>.]+\].*|\u2501.*")  # tqdm's timer, or the bar of Keras
_MARKER = re.compile(r"(?<![\w./-])[A-Za-z]+(?![\w./-]|: *(?i:n/a|none))")
_QUOTED_VALUE = re.compile(r"""[:=]\s*["']([A-Za-z]+)["']|\b(?:split|mode|phase|stage)[:=] ?([A-Za-z]+)""")
_TEXT_FIELD = re.compile(r"""\b(\w+)["']?\s*[:=]\s*(?:["']([^"']+)["']|([A-Za-z][\w/.-]*)\b(?![:=]))""")
_MULTIPLE = re.compile(r"^[kKM]\b")
_NOT_COUNTING = re.compile("per|skipped|nan|total|max|warmup|of|every|num|save|log|best")
_PREPOSITIONS = {"at", "from", "after", "to", "on", "for", "until", "since", "in"}


class Field(NamedTuple):
    position: int  # among the line's numbers
    name: str
    scale: float = 1.0  # of a counter that is written like 1.2k


class Template(NamedTuple):
    shape: Shape
    positions: tuple[int, ...]
    scales: tuple[float, ...]
    has_loss: bool
    has_counter: bool


class ParsedLine(NamedTuple):
    templates: tuple[Template, ...]  # several where two prints ran together
    continues: bool  # it may be one of the lines below a step's heading
    indented: bool


def _label(text: str, follows_number: bool) -> str:
    """The label at the end of the text before a number."""
    if follows_number:
        text = re.sub(r"^(?:%|[A-Za-z]{1,3}\b(?= +\w))", "", text)  # the unit of that number
    text = text[-_LONGEST_LABEL:].replace("\t", "  ")
    separator = _SEPARATOR.search(text)
    assert separator is not None
    label = _LABEL.search(text[: separator.start()])
    return _NOISE.sub("", label[0]) if label and separator[0] else ""


def _later_starts(texts: Sequence[str]) -> Iterator[int]:
    """Where the line begins over again, because a second print broke into it."""
    opening, second = texts[0], texts[1].removesuffix(texts[0])
    if len(opening) > 3 and any(map(str.isalpha, opening)):
        for position in range(1, len(texts) - 1):
            if texts[position].endswith(opening) and texts[position + 1].startswith(second):
                yield position


class _Line:
    def __init__(self, texts: Sequence[str], vocabulary: Vocabulary) -> None:
        self._texts, self._vocabulary = texts, vocabulary
        self.labels = [_label(text, position > 0) for position, text in enumerate(texts[:-1])]
        self.form: Form = "line"
        self.starts = set(_later_starts(texts))
        for position in self.starts:
            self.labels[position] = self.labels[0]
        pairs = ((key, quoted or bare) for key, quoted, bare in _TEXT_FIELD.findall("0".join(texts)))
        if VALUE_KEYS.intersection(self.labels) and (metric := vocabulary.named_metric(pairs)):
            self.labels = [
                metric if label in VALUE_KEYS else label for label in self.labels
            ]  # name=loss value=2

    def fields(self) -> Iterator[Field]:
        if len(self.labels) == 2 and not self._texts[0] and self.labels[1].lower() in TRAINING | VALIDATION:
            yield from (Field(0, "step"), Field(1, f"{self.labels[1].lower()} loss"))  # 10 train 2.3
            return
        held_out = False
        marked = any(
            "".join(found).lower() in VALIDATION
            for text in self._texts
            for found in _QUOTED_VALUE.findall(text)
        )
        for position, label in enumerate(self.labels):
            counter = self._counter(position, label)
            # `[eval] step 5 loss 2` marks what follows. `eval time 3 loss 2` does not.
            text = self._texts[position]
            for word in _MARKER.findall(text if counter or not label else text.rpartition(label)[0]):
                held_out = word.lower() in VALIDATION or (held_out and word.lower() not in TRAINING)
            name = counter or self._name(position, label)
            if name and (marked or held_out) and TRAINING.isdisjoint(words(name)):
                name = self._vocabulary.held_out(name)
            if name and self._vocabulary.role(name):
                yield Field(position, name, self._scale(position) if counter else 1.0)

    def _scale(self, position: int) -> float:
        multiple = _MULTIPLE.match(self._texts[position + 1])
        return MULTIPLES[multiple[0].lower()] if multiple else 1.0

    def _counter(self, position: int, label: str) -> str | None:
        """Any text may stand before a counter, as it is often the first thing that a trainer prints."""
        *before, last = label.lower().split() or [""]
        previous = before[-1] if before else ""
        signal = self._vocabulary.signal(last)
        if (
            signal not in ("counter", "epoch")
            or _NOT_COUNTING.fullmatch(previous)
            or (last == "s" and before)
        ):
            return None
        if re.match(r" ?ms\b|s\b", self._texts[position + 1]):  # the time that a step took
            return None
        if signal == "counter" and previous in _PREPOSITIONS:
            self.form = "prose"
        return f"{previous} {last}" if previous in ("global", "micro") else last

    def _name(self, position: int, label: str) -> str | None:
        vocabulary, before, after = self._vocabulary, self._texts[: position + 1], self._texts[position + 1]
        if not label:
            if position and re.fullmatch(r"\s*[:=]\s*|\s+is\s+", before[-1]):  # loss at step 5: 2.3
                about = re.fullmatch(r"(.*loss) (?:at|after|@) \w+", self.labels[position - 1], re.IGNORECASE)
                return about[1].lower() if about else None
            trailing = _TRAILING_LABEL.match(after)  # 1200 tok/s
            signal = vocabulary.signal(trailing[1]) if trailing else None
            return (
                trailing[1] if trailing and signal in ("tokens_per_second", "mfu", "step_seconds") else None
            )
        if label.lower() in TRAINING | VALIDATION and "loss" in "".join(before).lower():
            return f"{label.lower()} loss"  # loss train: 2.3, val: 2.5
        if role := vocabulary.role(label):
            if role.signal in ("loss", "val_loss"):
                return None if role.order == Loss.UNNAMED else label
            if role.signal == "rank":  # `console` finds it, in all its spellings
                return None
        unit = _UNIT.match(after)
        if unit and unit[1].lower() in UNITS and vocabulary.role(with_unit := f"{label} ({unit[1]})"):
            return with_unit
        return label if role and role.signal != "counter" else None

    def progress(self, loss: int, counted: bool) -> Field | None:
        """The place in a bar, or in a bare `[10/500]`, for a line that is not `counted` otherwise."""
        texts = [*(_MULTIPLE.sub("", text).strip() for text in self._texts), ""]
        for position, label in enumerate(self.labels[:-1]):
            before, slash, after, next_after = texts[position : position + 4]
            is_date = "/" in (before, after) or (after, next_after) == ("", ":")
            if slash != "/" or is_date:
                continue
            if _BAR_TAIL.fullmatch(after) and (not before or "|" in before):
                if loss < position and (counted or "}" in "".join(texts[: position + 1])):
                    return None  # the bar was drawn after a finished print
                self.form = "bar"
            elif position > loss or self._vocabulary.role(label) or "epoch" in label.lower():
                continue
            return None if counted else Field(position, "progress", self._scale(position))
        return None


def _template(fields: Sequence[Field], form: Form, vocabulary: Vocabulary) -> Template:
    first = {field.name: field for field in reversed(fields)}
    names = tuple(dict.fromkeys(field.name for field in fields))
    return Template(
        Shape(names, form, rounded=any(field.scale > 1 for field in fields)),
        tuple(first[name].position for name in names),
        tuple(first[name].scale for name in names),
        any(map(vocabulary.is_loss, names)),
        any(vocabulary.signal(name) == "counter" for name in names),
    )


def study(texts: Sequence[str], vocabulary: Vocabulary) -> ParsedLine | None:
    """`texts` are the pieces around a line's numbers. None if the line has nothing of use."""
    if _CODE.search("0".join(texts)):
        return None
    line = _Line(texts, vocabulary)
    groups: list[list[Field]] = [[]]
    for field in line.fields():
        names = [other.name for other in groups[-1]] if vocabulary.signal(field.name) == "counter" else []
        if field.position in line.starts and groups[-1]:
            groups.append([])
        elif field.name in names:
            if any(map(vocabulary.is_loss, names)):
                groups.append([])
            else:
                groups[-1] = []
        groups[-1].append(field)
    if not any(vocabulary.is_loss(field.name) for field in groups[0]) and "loss=" in "".join(texts):
        progress = line.progress(len(texts), counted=False)  # a bar goes on, but its loss is no number
        groups[0][:0] = [progress] if progress and line.form == "bar" else []
    if not groups[0]:
        return None
    first = _template(groups[0], line.form, vocabulary)
    if first.has_loss:
        loss = next(position for position, name, _ in groups[0] if vocabulary.is_loss(name))
        if progress := line.progress(loss, first.has_counter):
            groups[0].insert(0, progress)
    indented = texts[0][:1].isspace() or re.search(r"[:\]](\s{3,}|\s*\t)", "".join(texts[:2])) is not None
    templates = tuple(_template(group, line.form, vocabulary) for group in groups)
    alone = len(groups[0]) == 1 and len(texts) <= 3
    return ParsedLine(
        templates, len(groups) == 1 and (alone or (indented and not templates[0].has_counter)), indented
    )
