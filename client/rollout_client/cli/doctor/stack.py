"""The user's own stack: workers with their settings, and scripts under their engine's Python."""

import json
import os
import subprocess
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rollout_client.pools.spawn import WorkerProcess, spawn_worker, worker_environment
from rollout_spool.errors import SetupError
from rollout_spool.launch.environment import engine_environment, engine_python
from rollout_spool.launch.gpus import GpuReservation
from rollout_spool.launch.settings import WorkerSettings

T = TypeVar("T")

_SCRIPT = Path(__file__).with_name("reference.py")
_LIFETIME_SETTINGS: dict[str, Any] = {"idle_exit_s": 0, "time_limit_s": 0, "trainer": None}


class Stack:
    def __init__(self, settings: WorkerSettings) -> None:
        self.settings = settings
        # As under `rollout-worker`, an engine may be named by a module on this path.
        self._kept = {"PYTHONPATH": os.environ.get("PYTHONPATH")}
        self.python = engine_python(settings)
        inherited = worker_environment(os.environ, self._kept)
        self.env = engine_environment(settings, self.python, inherited)
        with closing(GpuReservation(settings, self.env)) as gpus:  # so that all checks use the same
            self.gpu_warning = gpus.warning
            self.env |= gpus.env
            self._kept |= gpus.env

    def worker(self, spool: Path) -> WorkerProcess:
        settings = msgspec.structs.asdict(self.settings) | _LIFETIME_SETTINGS
        return spawn_worker(spool, env=self._kept, **settings)

    def ask(self, scratch: Path, task: str, answer: type[T], **arguments: Any) -> T:
        """Run one task of reference.py. The trainer's own venv may have no torch."""
        path = scratch / f"{task}.json"
        done = subprocess.run(
            [self.python, _SCRIPT, task, path],
            input=json.dumps(arguments | {"trusted": self.settings.trust_remote_code}).encode(),
            env=self.env | {"TMPDIR": str(scratch)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if done.returncode:
            lines = done.stdout.decode(errors="replace").strip().splitlines()
            cause = lines[-1] if lines and done.returncode > 0 else f"status {done.returncode}"
            raise SetupError(cause, "setup_failed", detail="\n".join(lines[-15:-1]))
        return msgspec.convert(json.loads(path.read_bytes()), answer)  # msgspec reads no NaN
