"""One thread that watches results/ for all of a client's waiting calls."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from rollout_client.core.availability import Availability, naming_a_deleted_spool, no_worker
from rollout_client.core.submission import unknown_request
from rollout_spool.fs.layout import Spool
from rollout_spool.fs.watch import Listing, PollBackoff, on_arrival
from rollout_spool.queue import claims
from rollout_spool.queue.roster import Roster, Worker, by_last_beat

log = logging.getLogger(__name__)

_POLL_S = 0.05
_CHECK_EVERY_S = 0.5
_LINGER_S = 10.0
_HOLDERS_A_CHECK = (
    8  # a search lists every worker's claims, so a large fleet is searched less often
)


class ResultWatcher:
    """The thread starts when first needed and ends after a quiet spell, so nothing needs closing.

    It lists the folder rather than look up names: NFSv3 can go on denying a name that was looked
    up just before it appeared.
    """

    def __init__(self, spool: Spool, worker_wait_s: float) -> None:
        self._spool = spool
        self.availability = Availability(spool, worker_wait_s)
        self._lock = threading.Lock()
        self._nudge = threading.Event()
        self._waiting: dict[str, list[Future[None]]] = {}
        self._present: set[str] = set()
        self._thread: threading.Thread | None = None
        self._backoff = PollBackoff(_POLL_S)
        self._roster = Roster(spool)
        self._last_serving: list[str] = []
        self._search_at = 0.0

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
        future.add_done_callback(lambda done: self._withdraw(request_id, done))
        if not self._backoff.hears_events(time.monotonic()):  # else the next event will do
            self._nudge.set()
        return future

    def forget(self, request_id: str) -> None:
        """Its record is no longer there."""
        with self._lock:
            self._present.discard(request_id)

    def _withdraw(self, request_id: str, future: "Future[None]") -> None:
        with self._lock:
            if future in (futures := self._waiting.get(request_id, [])):
                futures.remove(future)
                if not futures:
                    del self._waiting[request_id]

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
        events = on_arrival(self._spool.results, self._arrived)
        listing, check_at = Listing(self._spool.results), 0.0
        while not self._retire():
            try:
                with naming_a_deleted_spool(self._spool):
                    if self._waiting and (names := listing.poll()) is not None:
                        self._deliver(names)
                    if self._waiting and time.monotonic() > check_at:
                        self._check_on(self._awaited())
                        check_at = time.monotonic() + _CHECK_EVERY_S
            except OSError as error:
                log.warning("cannot read the spool; still waiting: %s", error)
                time.sleep(_CHECK_EVERY_S)
            except Exception as error:
                for request_id in self._awaited():
                    self._finish(request_id, error)
            delay = self._backoff.delay(time.monotonic())
            self._nudge.wait(delay if self._waiting else _CHECK_EVERY_S)
            self._nudge.clear()
        events.stop()

    def _awaited(self) -> list[str]:
        with self._lock:
            return list(self._waiting)

    def _retire(self) -> bool:
        with self._lock:
            if self._waiting or time.monotonic() - self._backoff.active_at < _LINGER_S:
                return False
            self._thread = None
            self._present.clear()
            return True

    def _deliver(self, names: list[str]) -> None:
        present = set(self._spool.ids(names))
        with self._lock:
            ready = present & self._waiting.keys()
            self._present = present
        for request_id in ready:
            self._finish(request_id)

    def _check_on(self, waiting: list[str]) -> None:
        """Fail the calls that would otherwise wait for ever."""
        workers = self._workers()
        if self.availability.gives_up(workers):
            claims.deliver(self._spool, claims.undelivered(self._spool))
            self._deliver(self._spool.results.names())
            for request_id in waiting:
                self._finish(request_id, no_worker(self._spool, workers, request_id))
        elif waiting and time.monotonic() >= self._search_at:
            self._look_for(waiting[0])
            checks = len(claims.holders(self._spool)) // _HOLDERS_A_CHECK
            self._search_at = time.monotonic() + checks * _CHECK_EVERY_S

    def _workers(self) -> list[Worker]:
        """As far as the first that is known to serve just now: so all of them, if none does."""

        def candidates() -> Iterator[str]:
            yield from self._last_serving
            yield from claims.holders(self._spool)  # the likeliest to be alive
            yield from self._spool.workers.names()

        def serves(worker: Worker) -> bool:
            return worker.serving and worker.beating

        workers = by_last_beat(self._roster.search(candidates(), serves))
        self._last_serving = [worker.worker_id for worker in workers if serves(worker)]
        return workers

    def _look_for(self, request_id: str) -> None:
        """Somebody else may have collected it, or deleted it. Each takes its turn to be sought."""
        if claims.find(self._spool, request_id) is None:
            self._finish(request_id, unknown_request(self._spool, request_id))
        with self._lock:
            if request_id in self._waiting:
                self._waiting[request_id] = self._waiting.pop(request_id)
