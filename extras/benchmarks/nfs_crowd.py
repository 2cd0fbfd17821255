"""What runs inside the rig's guests for `nfs_scale`."""

import os
import threading
import time

import msgspec

from rollout_client import RolloutClient
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.heartbeat import STATE_FILE, WorkerStatus

_beating: list[str] = []


def _beat() -> None:
    while True:
        for path in _beating:
            os.utime(path)
        time.sleep(0.5)


def add_peers(root: str, total: int) -> None:
    """Stand-ins that do all that a peer can see of an idle worker, from one thread."""
    spool = Spool(root)
    if not _beating:
        threading.Thread(target=_beat, daemon=True).start()
    for number in range(len(_beating), total):
        name = f"peer{number}-0"
        fields = {"host": name, "pid": 1, "pid_space": None, "version": "0", "lease_s": 20}
        status = WorkerStatus(worker_id=name, state="idle", room=512, **fields)
        (folder := spool.workers / name).make()
        folder.write(STATE_FILE, msgspec.json.encode(status), sync=False)
        _beating.append(folder.path)
        (spool.claimed / name).make()


def wait_for_a_peer(root: str) -> None:
    """Leave a client waiting for a request that a stand-in holds."""
    (Spool(root).claimed / "peer0-0").write("held.0", b"{}")
    client = RolloutClient(root)
    threading.Thread(target=client.collect, args=("held",), daemon=True).start()
