"""The real NVML binding, against a fake library and, where there is one, a real GPU."""

from contextlib import closing

import pytest

from fp8guard.record import Recorder
from fp8guard.record.inbox import Inbox
from tests.support.daemons import eventually, serve_process
from tests.support.nvml import build_fake_nvml
from tests.support.runs import SyntheticRun

UNKNOWN, RESET_REQUIRED = 999, 16
HEALTHY = {
    "gpu_temperature": 61,
    "gpu_power_fraction": 0.5,
    "gpu_memory_fraction": 0.25,
    "gpu_utilization": 0.97,
    "gpu_throttled": 0,
    "gpu_ecc_errors": 0,
    "gpu_xid_errors": 0,
    "gpu_fatal_xid_errors": 0,
    "gpu_remap_pending": 0,
    "gpu_remap_failed": 0,
    "gpu_lost": 0,
}


def test_readings_reach_metrics_and_the_trainer_that_uses_the_gpu(tmp_path):
    fake = build_fake_nvml(tmp_path)
    fake.set(0, uncorrected=5, throttle=0x4)  # old errors and the power cap are not faults
    fake.set(1, temperature=95, power=None)  # another job's GPU
    with (
        SyntheticRun(tmp_path / "run") as run,
        closing(Inbox(run.path, pytest.fail)) as inbox,
        serve_process(run.path, env=fake.env) as daemon,
    ):
        assert eventually(inbox.readings) == HEALTHY
        scrape = daemon.scrape()
        assert [s.labels["uuid"] for s in scrape.find("gpu_rank_info", run="run", rank="0")] == ["GPU-fake-0"]
        assert scrape.value("gpu_power_watts", gpu="0") == 350
        assert scrape.value("gpu_power_watts", gpu="1") is None
        assert scrape.value("gpu_energy_joules_total", gpu="1") == 9000
        assert scrape.value("gpu_ecc_errors_total", gpu="0", kind="uncorrected") == 5

        fake.set(0, uncorrected=6, throttle=0x40, remap_pending=1, xid=94, xids=2)
        faults = {"gpu_ecc_errors": 1, "gpu_throttled": 1, "gpu_remap_pending": 1, "gpu_xid_errors": 2}
        eventually(lambda: inbox.readings() == HEALTHY | faults)
        assert daemon.scrape().value("gpu_last_xid") == 94

        fake.set(0, lost=1)
        eventually(
            lambda: inbox.readings() == {"gpu_lost": 1, "gpu_xid_errors": 2, "gpu_fatal_xid_errors": 0}
        )
        assert daemon.scrape().value("gpu_temperature_celsius", gpu="0") is None


def test_a_node_daemon_with_an_old_driver_and_a_gpu_lost_before_it_started(tmp_path):
    fake = build_fake_nvml(tmp_path, old_driver=True)
    fake.set(0, throttle=0x80)
    fake.set(1, lost=1)
    with (
        SyntheticRun(tmp_path / "run", ranks=2) as run,
        closing(Inbox(run.path, pytest.fail)) as inbox,
        serve_process(run.path, "--gpus-only", env=fake.env) as daemon,
    ):
        run.advance(3)
        readings, scrape = eventually(inbox.readings), daemon.scrape()
    assert readings.pop("gpu_lost") == readings.pop("gpu_throttled") == 1
    assert readings.items() < HEALTHY.items()
    assert {"gpu_temperature", "gpu_memory_fraction"} <= readings.keys()
    assert "gpu_xid_errors" not in readings
    assert scrape.value("gpu_lost", gpu="1") == 1
    assert all(sample.name.startswith(("fp8guard_gpu_", "fp8guard_daemon_")) for sample in scrape.samples)


def test_without_a_driver_readings_are_absent(tmp_path):
    fake = build_fake_nvml(tmp_path)
    fake.set(0, no_driver=1)
    with SyntheticRun(tmp_path / "run") as run, serve_process(run.path, env=fake.env) as daemon:
        assert "no GPU readings" in daemon.process.stderr.readline()
        assert not [sample for sample in daemon.scrape().samples if "gpu" in sample.name]


def test_a_failed_gpu_never_reads_ok_and_is_let_go_for_its_reset(tmp_path):
    fake = build_fake_nvml(tmp_path)
    fake.set(0, power_error=UNKNOWN)  # one call of a sound GPU
    fake.set(1, lost=UNKNOWN)  # before the daemon starts
    # Under Kubernetes the trainer's pod, the daemon's pod and the node all have different names.
    ranks = [{"rank": rank, "host": "trainer-pod", "gpu_uuid": f"GPU-fake-{rank}"} for rank in range(2)]
    recorder = Recorder(tmp_path / "run", info={"ranks": ranks}, tensors=[], warn=pytest.fail)
    with serve_process(recorder.path, env=fake.env | {"FP8GUARD_NODE": "node-7"}) as daemon:

        def lost():
            return [sample.value for sample in daemon.scrape().find("gpu_lost", host="node-7")]

        eventually(lambda: lost() == [0, 1])
        assert daemon.scrape().value("gpu_rank_info", gpu="1", rank="1") == 1
        for errors in ((UNKNOWN, 0), (0, RESET_REQUIRED), (0, 0)):
            for gpu, error in enumerate(errors):
                fake.set(gpu, lost=error)
            eventually(lambda errors=errors: lost() == [bool(error) for error in errors])

        fake.set(0, xid=48, xids=1, recovery_action=1)
        eventually(lambda: daemon.scrape().value("gpu_xids_total", gpu="0", **{"class": "fatal"}) == 1)
        fake.set(0, xid=45, xids=3)
        fake.set(1, xid=79, xids=1)
        eventually(lambda: lost() == [0, 1])
        scrape = daemon.scrape()
        codes = {s.labels["xid"]: s.labels["class"] for s in scrape.find("gpu_xid_timestamp_seconds")}
        assert codes == {"48": "fatal", "45": "application", "79": "fatal"}
        assert (
            scrape.value("gpu_last_xid", gpu="0") == 48 and scrape.value("gpu_recovery_action", gpu="0") == 1
        )

        assert fake.held
        recorder.close("failed")
        eventually(lambda: not fake.held)
        assert lost() == [0, 1] and daemon.scrape().value("gpu_xid_errors_total", gpu="0") == 3


@pytest.mark.gpu
def test_the_real_driver_knows_the_gpu_that_torch_uses(tmp_path):
    import torch

    held = torch.ones(2**28, dtype=torch.uint8, device="cuda")
    device = torch.cuda.get_device_properties(held.device)
    info = {"ranks": [{"rank": 0, "gpu_uuid": str(device.uuid)}]}
    recorder = Recorder(tmp_path, info=info, tensors=[], warn=pytest.fail)
    with closing(Inbox(tmp_path, pytest.fail)) as inbox, serve_process(tmp_path) as daemon:
        readings, scrape = eventually(inbox.readings), daemon.scrape()
    recorder.close("finished")
    (mine,) = scrape.find("gpu_rank_info")
    gpu = {"uuid": mine.labels["uuid"]}
    assert scrape.value("gpu_memory_used_bytes", **gpu) >= held.numel()
    assert scrape.value("gpu_memory_capacity_bytes", **gpu) == pytest.approx(device.total_memory, rel=0.1)
    assert 0 < readings["gpu_temperature"] < 120
    assert readings["gpu_lost"] == 0
