"""Resolve named expressions, each after those that it reads."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from fp8guard.rules.syntax import FAULTY, Let, Parsed, parse_let

LetTexts = tuple[tuple[str, str], ...]  # each name with its expression

_NAME = re.compile(r"""(?<![\w.'"])[A-Za-z_]\w*""")


def names_in(text: str) -> list[str]:
    return _NAME.findall(text)


def rename(text: str, names: Mapping[str, str]) -> str:
    return _NAME.sub(lambda found: names.get(found[0], found[0]), text)


def reached(expressions: Iterable[str], texts: Mapping[str, str]) -> LetTexts:
    """The lets that these expressions read, directly or through other lets."""
    found: dict[str, str] = {}
    waiting = list(expressions)
    while waiting:
        for name in names_in(waiting.pop()):
            if name in texts and name not in found:
                found[name] = texts[name]
                waiting.append(texts[name])
    return tuple(sorted(found.items()))


@lru_cache(maxsize=64)  # the rules of one file often read the same lets
def resolve(lets: LetTexts) -> dict[str, Parsed[Let]]:
    """A cycle is the mistake of its last member in `lets`."""
    texts = dict(lets)
    reads = {name: [other for other in names_in(text) if other in texts] for name, text in lets}
    parsed: dict[str, Parsed[Let]] = {}
    while True:
        try:
            order = list(TopologicalSorter(reads).static_order())
            break
        except CycleError as error:
            cycle = error.args[1][:0:-1]
            start = cycle.index(name := max(cycle, key=list(texts).index))
            path = " > ".join([*cycle[start:], *cycle[:start], name])
            parsed[name] = Parsed(
                FAULTY, [(0, f"`{name}` reads itself: {path}. Break the cycle.")], {}, False
            )
            reads[name] = []
    known = dict.fromkeys(parsed, FAULTY)
    for name in order:
        if name not in parsed:
            parsed[name] = parse_let(texts[name], known)
            known[name] = parsed[name].tree if parsed[name].usable else FAULTY
    return parsed


def definitions(lets: LetTexts) -> dict[str, Let]:
    return {name: parsed.tree if parsed.usable else FAULTY for name, parsed in resolve(lets).items()}
