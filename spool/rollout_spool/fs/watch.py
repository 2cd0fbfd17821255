"""Noticing new files: a poll that suffices, and file events that hurry it."""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from rollout_spool.fs.files import Folder

log = logging.getLogger(__name__)

_SOON_S = 0.02
_TICK_S = 0.03  # longer than a timestamp tick
_COARSE_TICK_S = 2.0  # likewise, on a filesystem that counts whole seconds


@dataclass
class PollBackoff:
    """How long to wait between polls: little after activity, more after quiet."""

    longest_s: float
    active_at: float = 0.0
    standing_by: bool = False  # others listen for file events, and will say if there is work
    _event_at: float = -math.inf
    _hurried_at: float = -math.inf

    def heard_event(self, now: float) -> None:
        self._event_at = now

    def hears_events(self, now: float) -> bool:
        """Whether the other side seems to be on this host, where it announces itself."""
        return now - self._event_at < 1

    def stand_by(self) -> None:
        self.standing_by, self._event_at = True, -math.inf

    def hurry(self, now: float) -> None:
        """The next poll is to come soon, but not those after it."""
        self._hurried_at = now

    def delay(self, now: float) -> float:
        if self.hears_events(now) or now - self._hurried_at < _SOON_S:
            return min(_SOON_S, self.longest_s)
        if self.standing_by:
            return self.longest_s
        return min(max((now - self.active_at) / 10, 0.002), self.longest_s)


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


@dataclass(frozen=True)
class FileEvents:
    """The controls of a watch. Only on Linux does a pause hold events back."""

    stop: Callable[[], object] = lambda: None
    pause: Callable[[], object] = lambda: None
    resume: Callable[[], object] = lambda: None


def on_arrival(
    folder: Folder, wake: Callable[[str], None], *, bell: Folder | None = None
) -> FileEvents:
    """Call `wake` with each name that this host puts in `folder`.

    On Linux it is also called, pause or not, when this host touches `bell`.
    """
    try:
        if sys.platform == "linux":
            return _by_inotify(folder.path, wake, bell.path if bell else None)
        return _by_observer(folder.path, wake)
    except OSError as error:
        log.info("no file events for %s (%s); polling alone", folder.path, error)
        return FileEvents()


def _by_observer(path: str, wake: Callable[[str], None]) -> FileEvents:
    from watchdog.events import FileSystemEvent, FileSystemEventHandler
    from watchdog.observers import Observer

    class Waker(FileSystemEventHandler):
        def dispatch(self, event: FileSystemEvent) -> None:
            if not event.is_directory:
                wake(os.path.basename(os.fsdecode(event.dest_path or event.src_path)))

    observer = Observer()
    observer.schedule(Waker(), path)
    observer.start()
    return FileEvents(observer.stop)


def _by_inotify(path: str, wake: Callable[[str], None], bell: str | None) -> FileEvents:
    """With watchdog's bindings, but not its observer.

    That passes each event through four threads, and when a file moves out, as each claimed request
    does, holds back all events for half a second to see where it went.
    """
    from watchdog.observers import inotify_c as inotify

    flags, fd = inotify.InotifyConstants, inotify.InotifyFD._create_inotify_fd()

    def ask_for(mask: int) -> inotify.WatchDescriptor:
        if bell:  # each time, since the folder may have been made anew
            inotify.inotify_add_watch(fd, os.fsencode(bell), flags.IN_ATTRIB)
        return inotify.inotify_add_watch(fd, os.fsencode(path), mask)

    arrivals = flags.IN_CREATE | flags.IN_MOVED_TO | flags.IN_CLOSE_WRITE
    if (watch := ask_for(arrivals)) < 0:
        os.close(fd)
        raise OSError("inotify refuses to watch it")

    def listen() -> None:
        while True:
            for source, kind, _, name in inotify.InotifyFD._parse_event_buffer(os.read(fd, 2**16)):
                if not kind & flags.IN_IGNORED:
                    wake(os.fsdecode(name))
                elif source == watch:  # it has ended
                    return

    def stop() -> None:
        inotify.inotify_rm_watch(fd, watch)
        thread.join()
        os.close(fd)

    thread = threading.Thread(target=listen, name="rollout-events", daemon=True)
    thread.start()
    return FileEvents(stop, lambda: ask_for(flags.IN_DELETE_SELF), lambda: ask_for(arrivals))
