"""Run a function on real gloo ranks, on loopback.

Ranks are forked from the test process, which has already paid for importing torch and Transformer
Engine. So the function may be a closure, and only its result has to be picklable.

    first, second = run_ranks(2, lambda rank: ...)

    with Job(2, train) as job:  # for a test that acts meanwhile
        job.kill()
"""

import datetime
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp  # here once, rather than in every rank
import torch.distributed.tensor


@dataclass(frozen=True)
class Failure:
    """How a rank ended, if it did not return."""

    kind: str  # the exception's class name, or `died`
    message: str
    trace: str = ""


def _rank_main(function, rank, size, folder, group_timeout):
    gc.freeze()  # a process group among the parent's garbage would wait for threads that no fork has
    with open(folder / f"{rank}.stack", "w") as stack:
        faulthandler.register(signal.SIGUSR2, stack)
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        try:
            dist.init_process_group(
                "gloo",
                init_method=(folder / "store").as_uri(),
                rank=rank,
                world_size=size,
                timeout=datetime.timedelta(seconds=group_timeout),
            )
            # If DDP holds the group last, it frees it with the GIL held, for which a gloo thread may wait.
            _group = dist.group.WORLD
            result = pickle.dumps(function(rank))
        except BaseException as error:
            result = pickle.dumps(Failure(type(error).__name__, str(error), traceback.format_exc()))
            returned = False
        else:
            returned = True
        (folder / f"{rank}.part").write_bytes(result)
        (folder / f"{rank}.part").rename(folder / f"{rank}.result")
        sys.stdout.flush()
        sys.stderr.flush()
        # Leaving early would cut a peer's last collective short. A failure should reach it at once.
        deadline = time.monotonic() + group_timeout
        while returned and len(list(folder.glob("*.result"))) < size and time.monotonic() < deadline:
            time.sleep(0.01)
        os._exit(0)


class Job:
    """`function(rank)` running on `size` ranks, inside an initialised default process group."""

    def __init__(self, size, function, *, group_timeout=60.0):
        if torch.cuda.is_available():
            pytest.skip(
                "CUDA does not survive a fork: hide the GPUs, as `make test` does, or see `make gpu-check`"
            )
        self._temporary = tempfile.TemporaryDirectory(prefix="ranks-")
        self._folder = folder = Path(self._temporary.name)
        fork = multiprocessing.get_context("fork")
        self._processes = [
            fork.Process(target=_rank_main, args=(function, rank, size, folder, group_timeout))
            for rank in range(size)
        ]
        for process in self._processes:
            process.start()

    @property
    def pids(self):
        return [process.pid for process in self._processes]

    def kill(self, number=signal.SIGKILL):
        """Send a signal to every rank that is still running."""
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def _result(self, rank):
        path = self._folder / f"{rank}.result"
        if path.exists():
            return pickle.loads(path.read_bytes())
        return Failure("died", f"exit code {self._processes[rank].exitcode}")

    def _unfinished(self, ranks):
        return [
            rank
            for rank in ranks
            if self._processes[rank].is_alive() and not (self._folder / f"{rank}.result").exists()
        ]

    def _wait(self, ranks, timeout):
        deadline = time.monotonic() + timeout
        while waiting := self._unfinished(ranks):
            if time.monotonic() > deadline:
                self.kill(signal.SIGUSR2)
                time.sleep(0.5)
                stacks = (f"rank {r}:\n{(self._folder / f'{r}.stack').read_text()}" for r in waiting)
                pytest.fail(f"ranks {waiting} hang after {timeout:g} s\n" + "\n".join(stacks), pytrace=False)
            multiprocessing.connection.wait([self._processes[rank].sentinel for rank in waiting], 0.02)
        return [self._result(rank) for rank in ranks]

    def outcome(self, rank, timeout=120.0):
        """One rank's result or Failure, whatever becomes of the others."""
        return self._wait([rank], timeout)[0]

    def outcomes(self, timeout=120.0):
        """Each rank's result or Failure. A hang fails the test with the stacks of the ranks that hang."""
        return self._wait(range(len(self._processes)), timeout)

    def results(self, timeout=120.0):
        """Each rank's result. A rank that raised or died fails the test."""
        outcomes = self.outcomes(timeout)
        failures = [
            f"rank {rank} {each.kind}: {each.trace or each.message}"
            for rank, each in enumerate(outcomes)
            if isinstance(each, Failure)
        ]
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return outcomes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        for process in self._processes:
            process.join()
        self._temporary.cleanup()


def run_ranks(size, function, *, timeout=120.0, group_timeout=60.0):
    with Job(size, function, group_timeout=group_timeout) as job:
        return job.results(timeout)


def as_under_torchrun(rank):
    """For one of two ranks. The group exists already, so nothing connects to this address."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
