"""Noticing new files: a poll that suffices, and file events that hurry it."""

import logging
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from rollout_spool.files import Folder

log = logging.getLogger(__name__)

_TICK_S = 0.03  # longer than a timestamp tick


@dataclass
class Pace:
    """How long to wait between polls: little after activity, more after quiet."""

    longest_s: float
    active_at: float = 0.0
    _event_at: float = -math.inf

    def heard_event(self, now: float) -> None:
        self._event_at = now

    def hears_events(self, now: float) -> bool:
        """Whether the other side seems to be on this host, where it announces itself."""
        return now - self._event_at < 1

    def delay(self, now: float) -> float:
        if self.hears_events(now):
            return min(0.02, self.longest_s)
        return min(max((now - self.active_at) / 10, 0.002), self.longest_s)


class Listing:
    """Lists a folder only if it may have changed, and never for more than a fifth of the time."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._stamp: float | None = None
        self._stamp_seen_at = self._listed_at = self._cost_s = 0.0

    def poll(self) -> list[str] | None:
        """The folder's names, or None if a new listing isn't due."""
        now = time.monotonic()
        since = now - self._listed_at
        if self._cost_s > 0.005 and since < 4 * self._cost_s:
            return None
        stamp = self._folder.stamp()
        if stamp != self._stamp:
            self._stamp, self._stamp_seen_at = stamp, now
        # A second change within one tick leaves the stamp as it was. List until the tick is over,
        # and now and then regardless, for filesystems whose tick is a second.
        settled = self._listed_at - self._cost_s > self._stamp_seen_at + _TICK_S
        if settled and since < max(1.0, 100 * self._cost_s):
            return None
        names = self._folder.names()
        self._listed_at = time.monotonic()
        self._cost_s = self._listed_at - now
        if self._cost_s > 1:  # a stalled mount, more likely than a long listing
            self._cost_s = min(self._cost_s, 0.001 * len(names))
        return names


def on_arrival(folder: Folder, wake: Callable[[str], None]) -> Callable[[], None]:
    """Call `wake` with each name that this host puts in `folder`. Returns a way to stop."""
    from watchdog.events import FileSystemEvent, FileSystemEventHandler
    from watchdog.observers import Observer
    from watchdog.observers.api import BaseObserver

    class Waker(FileSystemEventHandler):
        def dispatch(self, event: FileSystemEvent) -> None:
            if not event.is_directory:
                wake(os.path.basename(os.fsdecode(event.dest_path or event.src_path)))

    observer: BaseObserver
    if sys.platform == "linux":
        from watchdog.observers.inotify import InotifyEmitter
        from watchdog.observers.inotify_c import InotifyConstants as Flags
        from watchdog.observers.inotify_c import Mask

        class Arrivals(InotifyEmitter):
            # When a file moves out, as each claimed request does, watchdog holds back all events
            # for half a second to see where it went. So don't ask about departures.
            def get_event_mask_from_filter(self) -> Mask:
                return Mask(Flags.IN_CREATE | Flags.IN_MOVED_TO | Flags.IN_CLOSE_WRITE)

        observer = BaseObserver(Arrivals)
    else:
        observer = Observer()
    try:
        observer.schedule(Waker(), folder.path)
        observer.start()
    except OSError as error:
        log.info("no file events for %s (%s); polling alone", folder.path, error)
        return lambda: None
    return observer.stop
