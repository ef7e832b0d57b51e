"""Small training logs, written for the tests."""

import json

from fp8guard.cli.main import main
from fp8guard.logs import open_log

STEPS = list(range(10, 130, 10))
LOSSES = [round(5.125 - 0.25 * index, 3) for index in range(len(STEPS))]
RUN = list(zip(STEPS, LOSSES, strict=True))


def printed(line, after=None):
    """`line` for each step of RUN, and `after` below every fourth."""
    return "".join(
        text.format(step=step, loss=loss, index=index) + "\n"
        for index, (step, loss) in enumerate(RUN, 1)
        for text in ([line, after] if after and index % 4 == 0 else [line])
    )


def saved(folder, content, name="log"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_with_notes(folder, content, **options):
    with open_log(saved(folder, content), **options) as log:
        return list(log), log.notes


def read(folder, content, **options):
    return read_with_notes(folder, content, **options)[0]


def curve(points, signal="loss"):
    return [(point.step, point.run[signal]) for point in points if signal in point.run]


def command_json(capsys, *arguments):
    """A command's output, which must be strict JSON."""
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=int)
