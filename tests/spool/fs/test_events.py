"""File events are heard at once, whatever left the folder just before."""

import math
import os
import queue
import threading
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from watchdog.observers import Observer
from watchdog.utils import delayed_queue

from rollout_client.core import result_watcher
from rollout_client.core.availability import Availability
from rollout_spool.fs.watch import Listing, Wakeups
from rollout_spool.queue import claims
from tests.support.harness import until


class HeldFor:
    """Stands in for the clock of watchdog's queue, and adds up how long that holds events."""

    seconds = 0.0

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds


@pytest.fixture
def held(monkeypatch):
    monkeypatch.setattr(delayed_queue, "time", clock := HeldFor())
    return clock


@pytest.fixture
def watcher(site):
    return result_watcher.ResultWatcher(site.spool, Availability(lambda _: None, math.inf))


def claim_then_submit(site, **options):
    first = site.submit()
    (site.spool.claimed / "w").make()
    with closing(Wakeups(site.spool.requests)) as wakeups:
        assert claims.claim(site.spool, first, "w")
        site.submit("a", "b", **options)
        assert wakeups.sleep(60)


@pytest.mark.parametrize("options", [{}, {"request_id": "named"}])
def test_a_request_that_follows_a_claim_is_heard_without_delay(site, held, options):
    claim_then_submit(site, **options)
    assert held.seconds == 0


def test_with_watchdogs_default_events_it_would_be_held(site, held, monkeypatch):
    schedule = Observer.schedule
    monkeypatch.setattr(Observer, "schedule", lambda *args, event_filter: schedule(*args))
    claim_then_submit(site)
    until(lambda: held.seconds == 0.5)


def test_a_record_that_follows_a_collection_is_heard_without_delay(
    site, watcher, held, monkeypatch
):
    heard = queue.SimpleQueue()
    monkeypatch.setattr(Listing, "poll", lambda _: None)  # so only an event can tell
    for request_id in site.submit(), site.submit():
        watcher.expect(request_id, lambda *news: heard.put(news))
        until(lambda: inotify_watches(site.spool.results))
        assert claims.cancel(site.spool, request_id)
        assert heard.get(timeout=60) == (request_id, None)
        claims.remove_result(site.spool, request_id)
    assert held.seconds == 0


def test_a_wake_is_no_arrival(site):
    with closing(Wakeups(site.spool.requests)) as wakeups:
        wakeups.wake()
        assert not wakeups.sleep(3600)


def inotify_watches(folder):
    """How many of this process's inotify instances watch the folder."""
    watch, count = f" ino:{os.stat(folder.path).st_ino:x} ", 0
    for info in Path("/proc/self/fdinfo").iterdir():
        with suppress(OSError):  # it has been closed
            count += watch in info.read_text()
    return count


def test_an_idle_client_gives_back_its_threads_and_descriptors(site, watcher, monkeypatch):
    monkeypatch.setattr(result_watcher, "_LINGER_S", 0.1)
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    request_id = site.submit()
    for _ in range(2):
        watcher.expect(request_id, print)
        until(lambda: inotify_watches(site.spool.results))
        watcher.withdraw(request_id, print)
        until(lambda: set(threading.enumerate()) <= threads)
        until(lambda: psutil.Process().num_fds() <= descriptors)  # others hold some for a moment
