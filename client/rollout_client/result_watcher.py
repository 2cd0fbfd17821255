"""One thread that watches results/ for all of a client's waiting calls."""

import logging
import math
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from rollout_spool import claims
from rollout_spool.errors import RequestError, WorkerError
from rollout_spool.layout import Spool
from rollout_spool.roster import LONGEST_GAP_S, Roster, Worker
from rollout_spool.watch import Listing, PollBackoff, on_arrival

log = logging.getLogger(__name__)

_POLL_S = 0.05
_CHECK_EVERY_S = 0.5
_LINGER_S = 10.0


def unknown_request(spool: Spool, request_id: str) -> RequestError:
    return RequestError(
        f"{spool.root} has no request {request_id}: it was never submitted, or has been collected",
        "unknown_request",
        request_id=request_id,
    )


def no_worker(spool: Spool, workers: list[Worker], request_id: str) -> WorkerError:
    """Says what became of the worker that was heard from last."""
    advice = "start one with spawn_worker() or rollout-worker; the request stays queued"
    if not workers:
        return WorkerError(f"no worker serves {spool.root}: {advice}", request_id=request_id)
    last, status = workers[-1], workers[-1].status
    code, fate = "no_worker", "died, or is cut off"
    if status and status.state == "failed":
        code, fate = "worker_failed", f"failed: {status.cause}"
    elif status and status.state == "stopped":
        fate = f"stopped: {status.cause}"
    return WorkerError(
        f"no worker serves {spool.root}. The last, {last.worker_id}, {fate}. Then {advice}",
        code,
        detail=spool.log_tail(last.worker_id),
        request_id=request_id,
    )


class ResultWatcher:
    """The thread starts when first needed and ends after a quiet spell, so nothing needs closing.

    It lists the folder rather than look up names: NFSv3 can go on denying a name that was looked
    up just before it appeared.
    """

    def __init__(self, spool: Spool, worker_wait_s: float) -> None:
        self._spool = spool
        self._worker_wait_s = worker_wait_s
        self._lock = threading.Lock()
        self._nudge = threading.Event()
        self._waiting: dict[str, list[Future[None]]] = {}
        self._present: set[str] = set()
        self._thread: threading.Thread | None = None
        self._backoff = PollBackoff(_POLL_S)
        self._checked_at = -math.inf
        self._unserved_s = 0.0
        self._roster = Roster(spool)

    def expect(self, request_id: str) -> "Future[None]":
        """Done when the request seems to have a record. Fails if it will not get one."""
        future: Future[None] = Future()
        with self._lock:
            if request_id in self._present:
                future.set_result(None)
                return future
            self._waiting.setdefault(request_id, []).append(future)
            self._backoff.active_at = time.monotonic()
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="rollout-watcher", daemon=True
                )
                self._thread.start()
        if not self._backoff.hears_events(time.monotonic()):  # else the next event will do
            self._nudge.set()
        return future

    def forget(self, request_id: str) -> None:
        """Its record is no longer there."""
        with self._lock:
            self._present.discard(request_id)

    def _arrived(self, name: str) -> None:
        self._backoff.heard_event(time.monotonic())
        for request_id in self._spool.ids([name]):
            with self._lock:
                self._present.add(request_id)
            self._finish(request_id)

    def _finish(self, request_id: str, error: BaseException | None = None) -> None:
        with self._lock:
            futures = self._waiting.pop(request_id, [])
        for future in futures:
            with suppress(InvalidStateError):  # the caller gave up
                future.set_exception(error) if error else future.set_result(None)

    def _run(self) -> None:
        stop_events = on_arrival(self._spool.results, self._arrived)
        listing = Listing(self._spool.results)
        while (waiting := self._still_waiting()) is not None:
            try:
                if waiting and (names := listing.poll()) is not None:
                    self._deliver(names)
                if waiting and time.monotonic() - self._checked_at > _CHECK_EVERY_S:
                    self._check_on(waiting)
            except OSError as error:
                log.warning("cannot read the spool; still waiting: %s", error)
                time.sleep(_CHECK_EVERY_S)
            except Exception as error:
                for request_id in waiting:
                    self._finish(request_id, error)
            self._nudge.wait(self._backoff.delay(time.monotonic()) if waiting else _CHECK_EVERY_S)
            self._nudge.clear()
        stop_events()

    def _still_waiting(self) -> list[str] | None:
        """None tells the thread to end."""
        with self._lock:
            for request_id, futures in list(self._waiting.items()):
                futures[:] = [future for future in futures if not future.cancelled()]
                if not futures:
                    del self._waiting[request_id]
            if not self._waiting and time.monotonic() - self._backoff.active_at > _LINGER_S:
                self._thread = None
                self._present.clear()
                return None
            return list(self._waiting)

    def _deliver(self, names: list[str]) -> None:
        present = set(self._spool.ids(names))
        with self._lock:
            ready = present & self._waiting.keys()
            self._present = present
        for request_id in ready:
            self._finish(request_id)

    def _check_on(self, waiting: list[str]) -> None:
        """Fail the calls that would otherwise wait for ever."""
        workers = self._roster.look()
        gap_s, self._checked_at = time.monotonic() - self._checked_at, time.monotonic()
        if gap_s > LONGEST_GAP_S:
            self._unserved_s = 0.0
        elif any(worker.serving for worker in workers):
            self._unserved_s = 0.0
            self._look_for(waiting[0])
        else:
            self._unserved_s += gap_s
        if self._unserved_s > self._worker_wait_s:
            self._unserved_s = 0.0
            claims.deliver(self._spool, claims.undelivered(self._spool))
            self._deliver(self._spool.results.names())
            for request_id in waiting:
                self._finish(request_id, no_worker(self._spool, workers, request_id))

    def _look_for(self, request_id: str) -> None:
        """Somebody else may have collected it, or deleted it. Each takes its turn to be sought."""
        if claims.find(self._spool, request_id) is None:
            self._finish(request_id, unknown_request(self._spool, request_id))
        with self._lock:
            if request_id in self._waiting:
                self._waiting[request_id] = self._waiting.pop(request_id)
