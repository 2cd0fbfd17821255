"""Sleep and wake, through the spool: a worker sleeps while sleep/<its id> exists."""

import time

from rollout_client.deadline import Deadline
from rollout_spool.errors import CollectTimeoutError, WorkerError
from rollout_spool.layout import Spool
from rollout_spool.roster import Roster


def switch(spool: Spool, worker_id: str | None, *, asleep: bool, timeout: float | None) -> None:
    roster, deadline = Roster(spool), Deadline(timeout)
    chosen = {w.worker_id for w in roster.look() if w.alive and worker_id in (None, w.worker_id)}
    if not chosen:
        raise WorkerError(f"{spool.root} has no live worker{f' {worker_id}' if worker_id else ''}")
    for name in chosen:
        spool.put(spool.sleep, name, b"") if asleep else spool.sleep.remove(name)
    while waiting := [
        worker.worker_id
        for worker in roster.look()
        if worker.worker_id in chosen
        and worker.alive  # a dead worker holds no memory either
        and (worker.status is not None and worker.status.state == "sleeping") != asleep
    ]:
        if deadline.left == 0:
            state = "asleep" if asleep else "awake"
            raise CollectTimeoutError(f"worker {waiting[0]} is not {state} after {timeout} s")
        time.sleep(0.02)
