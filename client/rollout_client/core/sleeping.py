"""Sleep and wake, through the spool: a worker sleeps while sleep/<its id> exists."""

import sys
import time

from rollout_client.core.deadline import Deadline
from rollout_spool.errors import CollectTimeoutError, WorkerError
from rollout_spool.fs.layout import Spool, check_spool, spool_errors
from rollout_spool.queue.roster import Roster, Worker


def switch(spool: Spool, worker_id: str | None, *, asleep: bool, timeout: float | None) -> None:
    roster, deadline = Roster(spool), Deadline(timeout)

    def alive() -> list[Worker]:  # a dead worker holds no memory
        check_spool(spool)
        return [worker for worker in roster.look() if worker.alive]

    chosen = {w.worker_id for w in alive() if worker_id in (None, w.worker_id)}
    if not chosen:
        raise WorkerError(f"{spool.root} has no live worker{f' {worker_id}' if worker_id else ''}")
    if not asleep and (torch := sys.modules.get("torch")):
        torch.cuda.empty_cache()  # it holds the last step's memory, which the engine must now have
    with spool_errors(spool):
        for name in chosen:
            spool.put(spool.sleep, name, b"") if asleep else spool.sleep.remove(name)
    while True:
        workers = [worker for worker in alive() if worker.worker_id in chosen]
        waiting = [w for w in workers if w.serving and _is_asleep(w) != asleep]
        if not waiting:
            break
        if deadline.left == 0:
            state = "asleep" if asleep else "awake"
            message = f"worker {waiting[0].worker_id} is not {state} after {timeout} s"
            raise CollectTimeoutError(message)
        time.sleep(0.02)
    # A failed worker may take its GPU back at any time. But one worker awake is enough to go on.
    failed = [worker.status for worker in workers if worker.status and not worker.serving]
    if failed and (asleep or len(failed) == len(workers)):
        raise WorkerError(
            f"worker {failed[0].worker_id} cannot {'sleep' if asleep else 'wake'}, since it has "
            f"failed: {failed[0].cause}",
            "worker_failed",
            detail=spool.log_tail(failed[0].worker_id),
        )


def _is_asleep(worker: Worker) -> bool:
    return worker.status is not None and worker.status.state == "sleeping"
