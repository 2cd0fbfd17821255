"""How a worker says that it is alive, and what it is doing.

The beat is the timestamp of the folder workers/<id>/, so it needs no free space and leaves no file
open on another host. The state is a file in that folder, replaced when it changes.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from typing import Any, Literal

import msgspec

from rollout_spool.files import is_gone
from rollout_spool.layout import Spool

log = logging.getLogger(__name__)

_STATE_FILE = "state.json"
State = Literal["starting", "loading", "idle", "busy", "sleeping", "draining", "stopped", "failed"]


class RecentError(msgspec.Struct, frozen=True):
    request_id: str
    code: str
    message: str


class WorkerStatus(msgspec.Struct, kw_only=True, frozen=True):
    worker_id: str
    host: str
    pid: int
    pid_space: str | None
    version: str
    lease_s: float
    state: str = "starting"  # a `State`; readers must bear with one from a later release
    exited: bool = False
    cause: str | None = None
    engine: str | None = None
    engine_reason: str | None = None
    engine_pid: int | None = None
    unsupported: dict[str, str] = {}  # request options that its engine refuses, and why
    weights_dir: str | None = None
    weights_id: str | None = None
    unloadable: tuple[str, ...] = ()  # ids of weights that this worker's engine failed to load
    requests_held: int = 0
    sequences_left: int = 0
    steps: int = 0
    tokens: int = 0
    served: int = 0
    errors: int = 0
    loads: int = 0
    engine_restarts: int = 0
    tokens_per_s: float = 0.0  # of the samples that finished in the last half minute
    recent_errors: tuple[RecentError, ...] = ()
    provenance: dict[str, Any] = {}  # versions, GPUs and settings; nothing from the environment


def read_status(spool: Spool, worker_id: str) -> WorkerStatus | None:
    try:
        data = (spool.workers / worker_id).read(_STATE_FILE)
        return None if data is None else msgspec.json.decode(data, type=WorkerStatus)
    except (OSError, msgspec.DecodeError):
        return None


def pid_space() -> str | None:
    """Equal for two processes only if a pid means the same to both."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot_id:
            return f"{boot_id.read().strip()}/{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


class Heartbeat:
    """Beats on a thread of its own. It stops for as long as `report` is `stuck_s` overdue.

    A worker whose loop is stuck, as on the hung mount of some checkpoint, must not pass for alive.
    """

    def __init__(self, spool: Spool, status: WorkerStatus, stuck_s: float) -> None:
        self.report(status)
        self._stuck_s = stuck_s
        self._spool = spool
        self._folder = spool.workers / status.worker_id
        self._interval = min(1.0, status.lease_s / 5)
        self._written: WorkerStatus | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)

    def report(self, status: WorkerStatus) -> None:
        self.status, self._reported_at = status, time.monotonic()

    def start(self) -> None:
        self._folder.make()
        self._publish()
        self._thread.start()

    def stop(self, last_status: WorkerStatus) -> None:
        self.report(last_status)
        self._stopping.set()
        self._thread.join()
        self._beat()

    def _run(self) -> None:
        while not self._stopping.wait(self._interval / 2):
            if time.monotonic() - self._reported_at < self._stuck_s:
                self._beat()

    def _beat(self) -> None:
        try:
            self._folder.touch()
            self._publish()
        except OSError as error:
            log.warning("cannot write the heartbeat: %s", error)
            if is_gone(error):  # cleared away while we were taken for dead
                self._written = None
                with suppress(OSError):
                    self._folder.make()

    def _publish(self) -> None:
        status = self.status
        if status != self._written:
            # Not synced: behind a checkpoint being saved, that can take longer than the lease.
            self._spool.put(self._folder, _STATE_FILE, msgspec.json.encode(status), sync=False)
            self._written = status
