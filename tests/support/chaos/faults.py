"""A worker's place in a chaos run, and what can be done to it."""

import glob
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from rollout_spool.fs.layout import Spool
from rollout_spool.queue import orders
from rollout_spool.queue.heartbeat import read_status
from tests.support import sick
from tests.support.chaos.agent import PLAY
from tests.support.harness import BIN, REPO
from tests.support.nfs_rig import Rig
from tests.support.processes import descendant, kill_descendant

LEASE_S = 3


def names_in(folder: str) -> list[str]:
    return [name for _, _, names in os.walk(folder) for name in names if name[0] != "."]


def status_of(root: str, worker_id: str) -> Any:
    return read_status(Spool(root), worker_id)


def engine_pid(root: str, worker_id: str) -> int | None:
    status = status_of(root, worker_id)
    # A worker whose first engine dies as it starts gives up, which is no fault to recover from.
    return status.engine_pid if status and status.engine else None


def fill_temp_folder(pid: int, supervisor: int, tmp_dir: str, seconds: float) -> None:
    """For a while the engine's process can write no file as large as a checkpoint."""
    with suppress(ProcessLookupError), descendant(pid, supervisor) as pidfd:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
        for copy in glob.glob(f"{tmp_dir}/*mirror*/*/*/"):  # so that its next load has to write one
            shutil.rmtree(copy, ignore_errors=True)
        if not select.select([pidfd], [], [], seconds)[0]:  # it has not exited meanwhile
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def state_of_agent_worker(root: str, pid: int) -> str | None:
    queue = orders.queue_of(Spool(root), PLAY)
    statuses = (read_status(queue, name) for name in queue.workers.names())
    return next((it.state for it in statuses if it and it.pid == pid and not it.exited), None)


def signal_players(worker: int, number: int) -> None:
    for child in psutil.Process(worker).children():
        with suppress(ProcessLookupError), descendant(child.pid, worker) as pidfd:
            signal.pidfd_send_signal(pidfd, number)


class LocalHost:
    """This machine, with the methods of a guest of the NFS rig."""

    def call(self, function: Callable[..., Any], *args: Any, timeout: float = 0) -> Any:
        return function(*args)

    def spawn(self, argv: list[str], env: dict[str, str]) -> Any:
        log = tempfile.TemporaryFile()  # noqa: SIM115
        process: Any = subprocess.Popen(argv, env=os.environ | env, stderr=log)
        process.signal = process.send_signal
        process.output = lambda: os.pread(log.fileno(), 2**20, 0).decode()
        return process


class Slot:
    """A place that always has a worker in it, but for the moments after a fault."""

    def __init__(
        self,
        host: Any,
        root: str,
        observer: Any,
        observed_root: str,
        scratch: str,
        symptom: str = "",
    ) -> None:
        """With a `symptom`, its worker is sick from the start."""
        self.host, self.root, self.scratch = host, root, scratch
        self.observer, self.observed_root = observer, observed_root
        self.card = f"{scratch}/card-{os.urandom(6).hex()}"
        if symptom:
            host.call(sick.infect, self.card, symptom)
        self.start()

    def start(self) -> None:
        self.worker_id = f"w{os.urandom(6).hex()}"
        flags = [f"--spool={self.root}", f"--worker-id={self.worker_id}", f"--lease-s={LEASE_S}"]
        flags += [f"--engine={sick.SIMULATED}", "--max-sequences=32", "--drain-s=0.1"]
        self.tmp_dir = f"{self.scratch}/{self.worker_id}"
        flags += ["--progress-every-s=0.5", f"--tmp-dir={self.tmp_dir}", "--stall-s=5"]
        flags += ["--load-timeout-s=15"]  # an engine may hang in a step while it loads
        flags += [f"--engine-args={json.dumps({'sick_while': self.card})}"]
        command = [sys.executable, "-m", "rollout_worker", *flags]
        self.process = self.host.spawn(command, {"PYTHONPATH": str(REPO)})

    def wait_for_engine(self) -> int:
        while not (pid := self.observer.call(engine_pid, self.observed_root, self.worker_id)):
            time.sleep(0.05)
        return int(pid)

    def status(self) -> Any:
        return self.observer.call(status_of, self.observed_root, self.worker_id)

    def claims(self) -> set[str]:
        return set(self.observer.call(names_in, f"{self.observed_root}/claimed/{self.worker_id}"))

    def recovery_s(self) -> float | None:
        """How long until the claims that it holds now have been requeued or answered."""
        began, held = time.monotonic(), self.claims()
        while held & self.claims():
            time.sleep(0.02)
        return time.monotonic() - began if held else None

    def kill_engine(self) -> None:
        with suppress(ProcessLookupError):
            self.host.call(kill_descendant, self.wait_for_engine(), self.process.pid)

    def be_sick(self, symptom: str) -> float | None:
        self.host.call(sick.infect, self.card, symptom)
        seconds = self.recovery_s()
        time.sleep(1.5)
        self.host.call(sick.cure, self.card)
        if symptom == "hang":  # or the hang would count towards the next fault's recovery
            self.kill_engine()
        # Until it is well, it cannot be the one that is left to recover others.
        while (status := self.status()) is None or status.state == "failed":
            time.sleep(0.05)
        return seconds

    def suffer(self, fault: str, rig: Rig | None) -> float | None:
        pid = self.wait_for_engine()
        if fault == "kill engine":
            self.kill_engine()
            return self.recovery_s()
        if fault == "clean temp":
            self.host.call(shutil.rmtree, self.tmp_dir, True)
            return None
        if fault == "fill temp":
            self.host.call(fill_temp_folder, pid, self.process.pid, self.tmp_dir, 2)
            return None
        if fault.startswith("sick: "):
            return self.be_sick(fault.removeprefix("sick: "))
        if fault == "freeze":
            self.process.signal(signal.SIGSTOP)
            seconds = self.recovery_s()
            self.process.signal(signal.SIGCONT)
            return seconds
        if fault == "partition" and rig:
            with rig.partition(self.host):
                return self.recovery_s()
        if fault == "crash host":
            self.host.crash()
        else:
            self.process.signal(signal.SIGKILL if fault == "kill worker" else signal.SIGTERM)
        seconds = self.recovery_s()
        if fault == "crash host":
            self.host.boot()
        self.process.wait()
        self.start()
        self.wait_for_engine()  # until then it cannot be the one that is left to recover others
        return seconds


class AgentSlot:
    """A place that always has an agent worker in it, but for the moments after a fault."""

    FAULTS = ("kill agent worker", "kill player", "freeze agent worker", "terminate agent worker")

    def __init__(self, host: Any, root: str) -> None:
        self.host, self.root = host, root
        self.start()

    def start(self) -> None:
        command = [str(BIN / "rollout-spool"), "agent", PLAY, f"--spool={self.root}"]
        command += [f"--lease-s={LEASE_S}", "--drain-s=0.1", "--max-rollouts=16"]
        env = {"PYTHONPATH": str(REPO), "LEDGER": f"{self.root}/ledger"}
        self.process = self.host.spawn(command, env)

    def state(self) -> str:
        assert self.process.poll() is None, self.process.output()
        return self.host.call(state_of_agent_worker, self.root, self.process.pid) or "starting"

    def suffer(self, fault: str) -> bool:
        """Returns whether it was playing rollouts."""
        pid = self.process.pid
        while (state := self.state()) == "starting":
            time.sleep(0.2)
        if fault == "kill player":
            self.host.call(signal_players, pid, signal.SIGKILL)
        elif fault == "freeze agent worker":  # for long enough to lose its claims
            self.process.signal(signal.SIGSTOP)
            self.host.call(signal_players, pid, signal.SIGSTOP)
            time.sleep(LEASE_S + 2)
            self.host.call(signal_players, pid, signal.SIGCONT)
            self.process.signal(signal.SIGCONT)
        else:
            self.process.signal(signal.SIGKILL if fault.startswith("kill") else signal.SIGTERM)
            self.process.wait()
            self.start()
        return state == "busy"
