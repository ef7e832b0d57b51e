"""Event files as TensorBoard's own writer makes them."""

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

from fp8guard import GuardError
from fp8guard.logs import open_log
from tests.support.logs import RUN, curve

ENCODINGS = {
    "simple_value": lambda x: {"simple_value": x},
    "float_val": lambda x: {"tensor": TensorProto(dtype="DT_FLOAT", float_val=[x])},
    "double_val": lambda x: {"tensor": TensorProto(dtype="DT_DOUBLE", double_val=[x])},
    "content": lambda x: {"tensor": TensorProto(dtype="DT_FLOAT", tensor_content=np.float32(x).tobytes())},
    "half": lambda x: {"tensor": TensorProto(dtype="DT_HALF", half_val=[np.float16(x).view(np.uint16)])},
    "bfloat16": lambda x: {
        "tensor": TensorProto(dtype="DT_BFLOAT16", half_val=[np.float32(x).view(np.uint32) >> 16])
    },
}


def write_events(path, run, encode=ENCODINGS["simple_value"]):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = Summary.Value(tag="loss/text", tensor=TensorProto(dtype="DT_STRING", string_val=[b"loss 1"]))
    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=1.0, file_version="brain.Event:2").SerializeToString())
        writer.write(Event(summary=Summary(value=[text])).SerializeToString())
        for step, loss in run:
            scalars = [
                ("grad-norm", step, 0.5),
                ("lm loss vs samples", step * 64, 7.5),
                ("lm loss", step, loss),
            ]
            for tag, at, value in scalars + [("lm loss validation", step, 9)] * (step % 60 == 0):
                summary = Summary(value=[Summary.Value(tag=tag, **encode(value))])
                writer.write(Event(wall_time=1.0, step=at, summary=summary).SerializeToString())
    return path


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_scalars(tmp_path, encoding):
    run = [(0, 0.0), *RUN, (2**40, -1.5)]
    with open_log(write_events(tmp_path / "any name", run, ENCODINGS[encoding])) as log:
        assert curve(log) == run
        assert curve(log, "val_loss") == [(0, 9), (60, 9), (120, 9)]
        assert {point.run["grad_norm"] for point in log} == {0.5}


def test_a_file_that_is_still_being_written(tmp_path):
    path = write_events(tmp_path / "events", RUN[:5])
    path.write_bytes(path.read_bytes()[:-6])
    with open_log(path) as log:
        assert curve(log) == RUN[:4]
        assert "cut short" in log.notes[0]


def test_a_folder_holds_a_run_and_its_resumption(tmp_path):
    write_events(tmp_path / "a" / "events.1", RUN[:8])
    write_events(tmp_path / "a" / "events.2", RUN[6:])
    with open_log(tmp_path) as log:
        assert curve(log) == RUN[:8] + RUN[6:]
        assert [point.step for point in log if point.restart] == [70]
    write_events(tmp_path / "b" / "events.1", RUN)
    with pytest.raises(GuardError, match=r"not one run.*\n.*a\n.*b$"), open_log(tmp_path):
        pass


@pytest.mark.parametrize("offset", [2, -36], ids=["value", "header"])
def test_a_damaged_event_costs_that_event(tmp_path, offset):
    path = write_events(tmp_path / "events", RUN)
    data = bytearray(path.read_bytes())
    data[data.index(np.float32(RUN[4][1]).tobytes()) + offset] ^= 0x40
    path.write_bytes(data)
    with open_log(path) as log:
        assert curve(log) == RUN[:4] + RUN[5:]
        assert "checksum" in log.notes[0]
