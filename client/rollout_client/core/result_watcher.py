"""One thread that watches results/ for all of a client's waiting calls."""

import errno
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from rollout_client.core.availability import Availability, no_worker
from rollout_client.core.explainer import Explainer
from rollout_client.core.submission import unknown_request
from rollout_spool.errors import DiskError
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.fs.watch import Listing, hears_events, poll_delay
from rollout_spool.queue import claims
from rollout_spool.queue.roster import Roster, Worker, by_last_beat

if TYPE_CHECKING:
    from rollout_spool.fs.events import FileEvents

log = logging.getLogger(__name__)

_POLL_S = 0.05
_CHECK_EVERY_S = 0.5
_LINGER_S = 10.0
_OUT_OF_DESCRIPTORS_S = 5.0  # a shorter spell may be a burst of connections
_HOLDERS_A_CHECK = 8  # a search lists every worker's claims, so a large fleet is searched less

# Called with a request's id when its record appears, or with the error that ends the wait for it.
Notify = Callable[[str, Exception | None], None]


class ResultWatcher:
    """The thread starts when first needed and ends after a quiet spell, so nothing needs closing.

    It lists the folder rather than look up names: NFSv3 can go on denying a name that was looked
    up just before it appeared.
    """

    def __init__(self, spool: Spool, availability: Availability) -> None:
        self.availability = availability
        self.explainer = Explainer(spool)
        self._spool = spool
        self._lock = threading.Lock()
        self._waiting: dict[str, set[Notify]] = {}
        self._present: set[str] = set()
        self._running = False
        self._asleep = threading.Lock()  # the thread sleeps by acquiring it; releasing it wakes it
        self._trouble: tuple[int | None, float] | None = None  # an errno, and when it began
        self._active_at = self._event_at = self._search_at = -math.inf
        self._roster = Roster(spool)
        self._last_serving: list[str] = []

    def expect(self, request_id: str, notify: Notify, *, just_missed: bool = False) -> None:
        """Have `notify` called once, on any thread. `just_missed` discounts earlier sightings."""
        with self._lock:
            if just_missed:
                self._present.discard(request_id)
            if request_id in self._present:
                notify(request_id, None)
                return
            self._waiting.setdefault(request_id, set()).add(notify)
            self._active_at = now = time.monotonic()
            if not self._running:
                self._start()
            if not (just_missed or hears_events(now - self._event_at)):  # else an event will do
                self._wake()

    def withdraw(self, request_id: str, notify: Notify) -> None:
        with self._lock:
            self._waiting.get(request_id, set()).discard(notify)
            if not self._waiting.get(request_id, True):
                del self._waiting[request_id]

    def _finish(self, request_ids: Iterable[str], error: Exception | None = None) -> None:
        with self._lock:
            for request_id in request_ids:
                for notify in self._waiting.pop(request_id, ()):
                    notify(request_id, error)

    def _start(self) -> None:
        from rollout_spool.fs.events import ON_CREATE, FileEvents  # watchdog is slow to import

        events = FileEvents(self._spool.results, ON_CREATE, self._on_event)
        name = "rollout-watcher"
        threading.Thread(target=self._run, args=(events,), name=name, daemon=True).start()
        self._running = True

    def _wake(self) -> None:
        with suppress(RuntimeError):  # it has been woken already
            self._asleep.release()

    def _on_event(self, name: str) -> None:
        """Runs on watchdog's thread, and tells the caller from there to save a hand-over."""
        before, self._event_at = self._event_at, time.monotonic()
        self._seen([name], whole=False)
        if not hears_events(self._event_at - before):  # the thread may be in a long sleep
            self._wake()

    def _run(self, events: "FileEvents") -> None:
        listing, check_at = Listing(self._spool.results), 0.0
        with closing(events):
            events.start()
            while not self._retire():
                now = time.monotonic()
                delay = poll_delay(now - self._active_at, now - self._event_at, _POLL_S)
                hears = hears_events(now - self._event_at)  # then `expect` does not wake this
                self._asleep.acquire(timeout=delay if self._waiting or hears else _CHECK_EVERY_S)
                try:
                    with spool_errors(self._spool):
                        if (self._waiting or hears) and (names := listing.poll()) is not None:
                            self._seen(names, whole=True)
                        if self._waiting and time.monotonic() > check_at:
                            self._check_on(self.awaited())
                            check_at = time.monotonic() + _CHECK_EVERY_S
                    self._trouble = None
                except OSError as error:
                    self._cannot_read(error)
                    time.sleep(_CHECK_EVERY_S)
                except Exception as error:
                    self._finish(self.awaited(), error)

    def _cannot_read(self, error: OSError) -> None:
        """Wait for a filesystem to recover. Only the caller can free descriptors, so tell it."""
        now = time.monotonic()
        if not self._trouble or self._trouble[0] != error.errno:
            self._trouble = error.errno, now
            log.warning("%s; still waiting", error)
        lasted_s = now - self._trouble[1]
        if error.errno in (errno.EMFILE, errno.ENFILE) and lasted_s >= _OUT_OF_DESCRIPTORS_S:
            advice = "close some files or raise `ulimit -n`, then collect the request again"
            cause = OSError(error.errno, f"{os.strerror(error.errno)}; {advice}")
            self._finish(self.awaited(), DiskError.of(cause, self._spool.root))

    def awaited(self) -> list[str]:
        with self._lock:
            return list(self._waiting)

    def _retire(self) -> bool:
        with self._lock:
            if self._waiting or time.monotonic() - self._active_at < _LINGER_S:
                return False
            self._running = False
            self._present.clear()
            return True

    def _seen(self, names: list[str], *, whole: bool) -> None:
        """`whole` says that these are all the names in results/."""
        ids = set(self._spool.ids(names))
        with self._lock:
            if whole:
                self._present.clear()
            self._present |= ids
            ready = ids & self._waiting.keys()
        self._finish(ready)

    def _check_on(self, waiting: list[str]) -> None:
        """Fail the calls that would otherwise wait for ever."""
        workers = self._workers()
        if self.availability.gives_up(workers):
            claims.deliver(self._spool, claims.undelivered(self._spool))
            self._seen(self._spool.results.names(), whole=True)
            for request_id in waiting:
                self._finish([request_id], no_worker(self._spool, workers, request_id))
        elif waiting and time.monotonic() >= max(self._search_at, self.explainer.paid_at):
            # A wait for a worker that is on its way has been announced already.
            missing = self.explainer.review(quietly=bool(self.availability.awaited))
            for request_id in (waiting if missing is None else missing)[:1]:
                self._look_for(request_id)
            checks = len(claims.holders(self._spool)) // _HOLDERS_A_CHECK
            self._search_at = time.monotonic() + checks * _CHECK_EVERY_S

    def _workers(self) -> list[Worker]:
        """Reads workers until it finds one that serves just now. If none does, that is all."""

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
        """Fail a request that somebody else has collected or deleted. One is checked at a time."""
        waiters = self._waiting.get(request_id)
        missing = claims.find(self._spool, request_id) is None
        with self._lock:
            if waiters is None or waiters is not self._waiting.get(request_id):
                return  # that wait has ended, and a new request may have the id by now
            del self._waiting[request_id]
            if missing:
                for notify in waiters:
                    notify(request_id, unknown_request(self._spool, request_id))
            else:
                self._waiting[request_id] = waiters  # last in line for the next search
