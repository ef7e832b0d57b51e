"""What the trackers' own clients wrote, as {key: {step: value}}. Nothing here leaves the machine."""

import json
import struct
from collections import defaultdict

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "DO_NOT_TRACK": "true",
}
_BLOCK = 32768


def offline(folder):
    """Where the clients keep their files. `conftest.py` sets `OFFLINE` for every test."""
    places = {f"WANDB_{name}": str(folder / "wb") for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")}
    return places | {"MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri()}


def read_tensorboard(run_dir):
    """The scalars, and the latest of each text."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_dir / "tensorboard"), {"scalars": 0, "tensors": 0}).Reload()
    tags = events.Tags()
    series = {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in tags["scalars"]}
    texts = {
        tag.removesuffix("/text_summary"): events.Tensors(tag)[-1].tensor_proto.string_val[0].decode()
        for tag in tags["tensors"]
    }
    return series, texts


def read_mlflow(run_id):
    import mlflow

    client = mlflow.MlflowClient()
    data = client.get_run(run_id).data
    history = {key: client.get_metric_history(run_id, key) for key in data.metrics}
    return {key: {each.step: each.value for each in points} for key, points in history.items()}, data.tags


def wandb_records(folder):
    """The records of the one offline run under `folder`. Its file is a LevelDB log, after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = {found.resolve() for found in folder.glob("**/offline-run-*/*.wandb")}
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := _BLOCK - at % _BLOCK) < 7:
            at += left
            continue
        _, size, part = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):  # whole, or the last piece
            yield Record.FromString(record)
            record = b""


def read_wandb(folder):
    """Each key by the axis that was defined for it, and the summary."""

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    records, series = list(wandb_records(folder)), defaultdict(dict)
    axes = {each.metric.name: each.metric.step_metric for each in records if each.HasField("metric")}
    for row in (values(each.history.item) for each in records if each.HasField("history")):
        for key, value in row.items():
            series[key][row[axes.get(key) or "_step"]] = value
    return series, values(item for each in records for item in each.summary.update)
