"""What many tests share: waiting on conditions, and a spool with scripted workers."""

import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from rollout_client import RolloutClient, spawn_worker
from rollout_client.cli.engine_setup import TESTED_VLLM
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.heartbeat import read_status
from tests.support import scripted

REPO = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_PYTHON = Path(os.environ.get("TEST_VLLM_VENV", REPO / ".cache/vllm")) / "bin/python"
# The official wheel over the CPU build's compiled operations, as vllm_rig.py builds it.
OFFICIAL_RELEASE = os.environ.get("TEST_VLLM_RELEASE", TESTED_VLLM.partition("==")[2])
OFFICIAL_PYTHON = REPO / f".cache/vllm-{OFFICIAL_RELEASE}/bin/python"


def missing(reason):
    """A component is absent: a failure in CI, a skip elsewhere."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return value


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def all_gone(processes):
    def gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


def plant_worker(spool, worker_id, **fields):
    """The record of a worker on another host, which beats only if the test makes it."""
    fields = {"host": "far", "pid": 1, "pid_space": None, "version": "0", "lease_s": 20} | fields
    folder = spool.workers / worker_id
    folder.make()
    spool.put(folder, "state.json", json.dumps({"worker_id": worker_id, **fields}).encode())
    return folder


class Site(ExitStack):
    """A spool, a client, checkpoints `a` and `b`, and scripted workers on demand."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.root = folder / "spool"
        self.spool = Spool(self.root)
        self.client = RolloutClient(self.root)
        self.a = scripted.save(folder / "a", 1)
        self.b = scripted.save(folder / "b", 2)
        self.gate = folder / "gate"
        self.gated = f"until {self.gate}"  # a prompt that runs until `gate.touch()`
        self._journal = folder / "journal"
        self._journal.touch()

    def worker(self, engine_args=None, env=None, engine=scripted.NAME, **settings):
        worker = spawn_worker(
            self.root,
            engine=engine,
            engine_args={"journal": str(self._journal), **(engine_args or {})},
            env={"PYTHONPATH": str(REPO), **(env or {})},
            **settings,
        )
        self.callback(worker.stop, drain=False)
        return worker

    def submit(self, *prompts, **fields):
        fields = {"weights_dir": self.a, "max_tokens": 3} | fields
        return self.client.submit(list(prompts or ["hello"]), **fields)

    def generate(self, *prompts, **fields):
        fields = {"weights_dir": self.a, "max_tokens": 3, "timeout": 60} | fields
        return self.client.generate(list(prompts or ["hello"]), **fields)

    def collect(self, request_id, **options):
        return self.client.collect(request_id, **{"timeout": 60} | options)

    def by_hand(self, request_id, content=None, **fields):
        """Write a request in place, as a shell would."""
        fields = {"weights_dir": str(self.a), "prompts": ["hello"], "max_tokens": 3} | fields
        path = self.root / "requests" / f"{request_id}.json"
        path.write_bytes(json.dumps(fields).encode() if content is None else content)
        return request_id

    def record(self, request_id):
        path = self.root / "results" / f"{request_id}.json"
        until(path.exists)
        return json.loads(path.read_bytes())

    def status(self, worker):
        return read_status(self.spool, worker.worker_id)

    def journal(self, event):
        lines = self._journal.read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def until_running(self, prompt, times=1):
        until(lambda: [entry["prompt"] for entry in self.journal("add")].count(prompt) >= times)

    def files(self, *folders):
        folders = folders or ("tickets", "requests", "claimed", "settling", "results", "refused")
        # Unlike `rglob`, a walk passes over a folder that is removed as it goes.
        walked = (each for folder in folders for each in os.walk(self.root / folder))
        paths = (Path(parent, name) for parent, _, names in walked for name in names)
        return sorted(str(path.relative_to(self.root)) for path in paths)
