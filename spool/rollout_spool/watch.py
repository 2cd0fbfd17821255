"""Noticing new files: a poll that suffices, and file events that hurry it."""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from rollout_spool.files import Folder

log = logging.getLogger(__name__)

_TICK_S = 0.03  # longer than a timestamp tick


@dataclass
class PollBackoff:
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
        settled = self._listed_at - self._cost_s > self._stamp_seen_at + _TICK_S
        return not settled or now - self._listed_at >= max(1.0, 100 * self._cost_s)


def on_arrival(folder: Folder, wake: Callable[[str], None]) -> Callable[[], None]:
    """Call `wake` with each name that this host puts in `folder`. Returns a way to stop."""
    try:
        return (_by_inotify if sys.platform == "linux" else _by_observer)(folder.path, wake)
    except OSError as error:
        log.info("no file events for %s (%s); polling alone", folder.path, error)
        return lambda: None


def _by_observer(path: str, wake: Callable[[str], None]) -> Callable[[], None]:
    from watchdog.events import FileSystemEvent, FileSystemEventHandler
    from watchdog.observers import Observer

    class Waker(FileSystemEventHandler):
        def dispatch(self, event: FileSystemEvent) -> None:
            if not event.is_directory:
                wake(os.path.basename(os.fsdecode(event.dest_path or event.src_path)))

    observer = Observer()
    observer.schedule(Waker(), path)
    observer.start()
    return observer.stop


def _by_inotify(path: str, wake: Callable[[str], None]) -> Callable[[], None]:
    """With watchdog's bindings, but not its observer.

    That passes each event through four threads, and when a file moves out, as each claimed request
    does, holds back all events for half a second to see where it went.
    """
    from watchdog.observers import inotify_c as inotify

    flags, fd = inotify.InotifyConstants, inotify.InotifyFD._create_inotify_fd()
    mask = flags.IN_CREATE | flags.IN_MOVED_TO | flags.IN_CLOSE_WRITE
    if (watch := inotify.inotify_add_watch(fd, os.fsencode(path), mask)) < 0:
        os.close(fd)
        raise OSError("inotify refuses to watch it")

    def listen() -> None:
        while True:
            for _, kind, _, name in inotify.InotifyFD._parse_event_buffer(os.read(fd, 2**16)):
                if kind & flags.IN_IGNORED:  # the watch has ended
                    return
                wake(os.fsdecode(name))

    def stop() -> None:
        inotify.inotify_rm_watch(fd, watch)
        thread.join()
        os.close(fd)

    thread = threading.Thread(target=listen, name="rollout-events", daemon=True)
    thread.start()
    return stop
