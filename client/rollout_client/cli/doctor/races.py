"""Trials that take two: races for one name, and what one host sees of another's changes.

Two threads can run the races. But one kernel orders their calls, so only two hosts show the rest.
"""

import errno
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial

from rollout_client.cli.doctor.finding import MOVE_THE_SPOOL, Finding
from rollout_client.cli.doctor.meeting import Meeting
from rollout_spool.fs.files import Folder

_ROUNDS, _RACES_IN_A_ROUND = 4, 10
_SHOWS_WITHIN_S = 5.0


def races(meeting: Meeting) -> Iterator[Finding]:
    contests = {
        "rename race": (_claim, "two workers could claim one request"),
        "link race": (_deliver, "a request could get two records"),
        "folder race": (_commit, "two trainers could publish under one number"),
    }
    for check, (enter, harm) in contests.items():
        winners = [count for turn in range(_ROUNDS) for count in _race(meeting, enter, turn)]
        if wrong := sum(count != 1 for count in winners):
            detail = f"{wrong} of {len(winners)} races did not have exactly one winner, so {harm}"
            yield Finding(check, "fail", detail, MOVE_THE_SPOOL)
        else:
            yield Finding(check, "ok", f"each of {len(winners)} races had one winner")


_Entry = Callable[[Meeting, str], Callable[[], bool]]  # gets ready, and returns the attempt


def _race(meeting: Meeting, enter: _Entry, turn: int) -> list[int]:
    names = [f"{enter.__name__}.{turn}.{number}" for number in range(_RACES_IN_A_ROUND)]
    attempts = [enter(meeting, name) for name in names]
    meeting.exchange()
    meeting.arena.has(*names)  # so that this host remembers what the other is about to change
    meeting.exchange()
    won = [_wins(attempt) for attempt in attempts]
    return [ours + theirs for ours, theirs in zip(won, meeting.exchange(won), strict=True)]


def _wins(attempt: Callable[[], bool]) -> bool:
    try:
        return attempt()
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False


def _claim(meeting: Meeting, name: str) -> Callable[[], bool]:
    if meeting.leads:
        meeting.arena.write(name, b"request", sync=False)
    return partial(meeting.arena.move, name, meeting.own, f"own{name}")


def _deliver(meeting: Meeting, name: str) -> Callable[[], bool]:
    meeting.own.write(f"own{name}", b"record", sync=False)
    return partial(meeting.own.link, f"own{name}", meeting.arena, name)


def _commit(meeting: Meeting, name: str) -> Callable[[], bool]:
    (version := meeting.own / f"own{name}").make()
    version.write(meeting.own.parts[-1], b"manifest", sync=False)
    return partial(meeting.own.move, f"own{name}", meeting.arena, name)


def across_hosts(meeting: Meeting) -> Iterator[Finding]:
    host, mount = socket.gethostname(), meeting.spool.real_root
    their_host, their_mount = meeting.exchange([host, mount])
    if (their_host, their_mount) == (host, mount):
        advice = "Run the other doctor on another host."
        yield Finding("hosts", "warn", f"both doctors are on {host}, on one mount", advice)
    else:
        yield Finding("hosts", "ok", f"met the doctor of {their_host}, which has {their_mount}")
    yield from races(meeting)
    yield _replaced_file(meeting)
    yield _clocks(meeting)


def _replaced_file(meeting: Meeting) -> Finding:
    """As a worker's status is replaced, by content of the same size."""
    spool, arena, shown = meeting.spool, meeting.arena, True
    for content in b"one", b"two", b"six":
        if meeting.leads:
            spool.put(arena, "status", content)
        meeting.exchange()
        shown &= _shows(arena, content)
        shown &= meeting.exchange(shown)
    if shown:
        return Finding("caching", "ok", "a file that one host replaces shows on the other")
    detail = f"a replaced file still showed its old content after {_SHOWS_WITHIN_S:.0f} s"
    return Finding("caching", "fail", detail, f"Mount it without caching. {MOVE_THE_SPOOL}")


def _shows(arena: Folder, content: bytes) -> bool:
    deadline = time.monotonic() + _SHOWS_WITHIN_S
    while not (shown := arena.read("status") == content) and time.monotonic() < deadline:
        time.sleep(0.01)
    return shown


def _clocks(meeting: Meeting) -> Finding:
    """Each side stamps a folder between two exchanges, so on one clock they lie close together."""
    (folder := meeting.own / "clock").make()
    began = time.monotonic()
    meeting.exchange()
    folder.touch()
    apart_s = abs((stamp := folder.stamp()) - meeting.exchange(stamp))
    allowed_s, took_s = meeting.spool.clock_error_s, time.monotonic() - began
    detail = (
        f"the two hosts' stamps are {apart_s:.0f} s apart, and {allowed_s:.0f} s is allowed for"
    )
    if apart_s <= allowed_s + max(took_s, meeting.exchange(took_s)) + 1:
        return Finding("clocks", "ok", detail)
    return Finding("clocks", "fail", detail, "Set the hosts' clocks, as with NTP.")
