"""Noticing new files: a poll that suffices, and file events that hurry it."""

import logging
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rollout_spool.fs.files import Folder

log = logging.getLogger(__name__)

_BESIDE_EVENTS_S = 0.02
_TICK_S = 0.03  # longer than a timestamp tick
_COARSE_TICK_S = 2.0  # likewise, on a filesystem that counts whole seconds


def poll_delay(quiet_s: float, since_event_s: float, longest_s: float) -> float:
    """How long to wait between polls: little after activity, more after quiet."""
    if hears_events(since_event_s):
        return min(_BESIDE_EVENTS_S, longest_s)
    return min(max(quiet_s / 10, 0.002), longest_s)


def hears_events(since_event_s: float) -> bool:
    """Whether the other side seems to be on this host, where file events announce its files."""
    return since_event_s < 1


class Listing:
    """Lists a folder only if it may have changed, and never for more than a fifth of the time.

    One that seems not to have changed is listed `every_s` all the same.
    """

    def __init__(self, folder: Folder, every_s: float = 1.0) -> None:
        self._folder = folder
        self._every_s = every_s
        self._stamp: float | None = None
        self._stamp_seen_at = self._listed_at = self._cost_s = 0.0

    def poll(self) -> list[str] | None:
        """The folder's names, or None if a new listing isn't due."""
        now = time.monotonic()
        if self._cost_s > 0.005 and now - self._listed_at < 4 * self._cost_s:
            return None
        if (names := self._folder.names_if(lambda stamp: self._is_due(stamp, now))) is None:
            return None
        self._listed_at = time.monotonic()
        self._cost_s = self._listed_at - now
        if self._cost_s > 1:  # a stalled mount, more likely than a long listing
            self._cost_s = min(self._cost_s, 0.001 * len(names))
        return names

    def _is_due(self, stamp: float, now: float) -> bool:
        if stamp != self._stamp:
            self._stamp, self._stamp_seen_at = stamp, now
        # A second change within one tick leaves the stamp as it was. List until the tick is over,
        # and now and then regardless, for filesystems whose tick is a second.
        settled_s = self._listed_at - self._cost_s - self._stamp_seen_at
        every_s = self._every_s if settled_s > _COARSE_TICK_S else 1.0
        return settled_s <= _TICK_S or now - self._listed_at >= max(every_s, 100 * self._cost_s)


class Wakeups:
    """Lets one thread sleep until a file arrives, a pipe is ready, or another thread wakes it.

    File events come only from this host, and only on Linux. If they fail, polling finds the files.
    """

    def __init__(self, folder: Folder) -> None:
        self.selector = selectors.DefaultSelector()  # register a pipe with what to call for it
        self._folder = folder
        self._arrived: list[str] = []
        self._wakes, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self.selector.register(self._wakes, selectors.EVENT_READ, lambda: self._wakes.recv(4096))
        self._events: Any = None
        with self._or_polling_alone():
            from inotify_simple import INotify, flags

            self._events = INotify()
            self.selector.register(self._events, selectors.EVENT_READ, self._read_events)
            self._events.add_watch(folder.path, flags.CREATE | flags.MOVED_TO | flags.CLOSE_WRITE)

    def wake(self) -> None:
        """From any thread, or a signal handler."""
        with suppress(OSError):  # plenty are pending already, or the sleeper has left
            self._waker.send(b".")

    def sleep(self, seconds: float) -> list[str]:
        """Returns the names that this host has put in the folder."""
        for key, _ in self.selector.select(seconds):
            key.data()
        arrived, self._arrived = self._arrived, []
        return arrived

    def close(self) -> None:
        for each in filter(None, (self.selector, self._events, self._waker, self._wakes)):
            each.close()

    def _read_events(self) -> None:
        with self._or_polling_alone():
            self._arrived += [event.name for event in self._events.read(timeout=0)]

    @contextmanager
    def _or_polling_alone(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.info("no file events for %s (%s); polling alone", self._folder.path, error)
            if self._events:
                self.selector.unregister(self._events)
                self._events.close()
                self._events = None
