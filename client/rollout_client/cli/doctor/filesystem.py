"""Tries, on the spool's own filesystem, each thing that the protocol leans on."""

import os
import stat
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from rollout_client.cli.doctor.finding import MOVE_THE_SPOOL, Finding
from rollout_client.cli.doctor.folders import check_space
from rollout_client.cli.doctor.meeting import Meeting
from rollout_client.cli.doctor.races import across_hosts, races
from rollout_client.core.deadline import Deadline
from rollout_spool.fs import mounts
from rollout_spool.fs.files import nonce
from rollout_spool.fs.layout import Spool

_SLOW_S = 0.05
_TIMINGS = 15
_LONGEST_TICK_S = 2.5
_LONGEST_TRIAL_S = 120.0
_WAIT_FOR_A_DOCTOR_S = 300.0


class _Broken(Exception):
    pass


def check_type(root: str) -> Finding:
    kind = mounts.type_at(root)
    if reason := mounts.why_unfit(kind):
        return Finding(
            "filesystem", "fail", f"{kind} cannot hold a spool: {reason}", MOVE_THE_SPOOL
        )
    if error_s := mounts.clock_error_s(kind):
        kind += f"; its timestamps are trusted to within {error_s / 60:.0f} minutes"
    return Finding("filesystem", "ok", kind)


def check_spool(spool: Spool, min_free_bytes: float) -> Iterator[Finding]:
    permissions = _permissions(spool)
    yield permissions
    yield check_space("spool space", spool.root, min_free_bytes, "Run `rollout-spool gc`")
    if permissions.verdict == "fail":
        return
    trials: dict[str, Callable[[Spool, list[str]], Finding]] = {
        "rename": _rename,
        "link": _link,
        "timestamps": _timestamps,
        "latency": _latency,
    }
    sound = True
    for check, trial in trials.items():
        names = [nonce(), nonce()]
        try:
            yield trial(spool, names)
        except (OSError, _Broken) as error:
            sound = False
            yield Finding(check, "fail", str(error), MOVE_THE_SPOOL)
        finally:
            for folder in (spool.tmp, spool.refused):
                for name in names:
                    with suppress(OSError):
                        folder.remove(name)
    if sound:
        name = nonce()
        rival = threading.Thread(target=list, args=[_meet(spool, name, races)], daemon=True)
        rival.start()
        yield from _meet(spool, name, races)
        rival.join(_LONGEST_TRIAL_S)


def check_with_peer(spool: Spool, name: str) -> Iterator[Finding]:
    """Together with the doctor that is given the same name on another host."""
    return _meet(spool, name, across_hosts)


def _meet(
    spool: Spool, name: str, trials: Callable[[Meeting], Iterator[Finding]]
) -> Iterator[Finding]:
    meeting = Meeting(spool, name)
    try:
        meeting.join(_WAIT_FOR_A_DOCTOR_S)
        findings = trials(meeting)
        while finding := Deadline(_LONGEST_TRIAL_S).run(next, findings, None):
            yield finding
    except OSError as error:
        detail = str(error) or f"the filesystem has not answered for {_LONGEST_TRIAL_S:.0f} s"
        advice = f"With --meet, start both doctors with one name. If you did: {MOVE_THE_SPOOL}"
        yield Finding("races", "fail", detail, advice)
    with suppress(TimeoutError):
        Deadline(_LONGEST_TRIAL_S).run(meeting.leave)


def _permissions(spool: Spool) -> Finding:
    check = "permissions"
    paths = [os.path.join(spool.root, name) for name in sorted(spool.top.subfolders())]
    for path in paths:
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            advice = (
                "Mount the spool read-write. For several users, give it a group that they share "
                "and run `chmod -R g+rwX` on it, with `g+s` on its folders."
            )
            return Finding(check, "fail", f"this user cannot write to {path}", advice)
    for path in [spool.root, *paths]:
        mode = os.stat(path).st_mode
        if mode & stat.S_IWOTH:
            detail = f"every user can write to {path}, and so forge results"
            return Finding(check, "warn", detail, f"Run `chmod -R o-w {spool.root}`.")
        if mode & stat.S_ISVTX and path != spool.root:
            detail = f"{path} is sticky, so one user cannot take another's files"
            return Finding(check, "warn", detail, f"Run `chmod -t {path}`.")
    return Finding(check, "ok", "this user can write every folder, and strangers cannot")


# Trial files cross from tmp/ to refused/, which no worker or client reads.


def _rename(spool: Spool, names: list[str]) -> Finding:
    name, other = names
    spool.tmp.write(name, b"first")
    inode = os.stat(os.path.join(spool.tmp.path, name)).st_ino
    if not spool.tmp.move(name, spool.refused, name) or spool.refused.read(name) != b"first":
        raise _Broken("a renamed file did not arrive whole")
    if spool.tmp.move(name, spool.refused, other):
        raise _Broken("one file could be renamed away twice, so two workers could claim it")
    if os.stat(os.path.join(spool.refused.path, name)).st_ino != inode:
        raise _Broken("a rename made a copy, so it is not atomic")
    return Finding("rename", "ok", "a file moves whole, and only once")


def _link(spool: Spool, names: list[str]) -> Finding:
    name, other = names
    spool.tmp.write(name, b"first")
    spool.tmp.write(other, b"second")
    if not spool.tmp.link(name, spool.refused, name):
        raise _Broken("a hard link to a free name was refused")
    if spool.tmp.link(other, spool.refused, name) or spool.refused.read(name) != b"first":
        raise _Broken("a hard link replaced a file, so a result could be overwritten")
    return Finding("link", "ok", "a hard link never replaces a file")


def _timestamps(spool: Spool, _: list[str]) -> Finding:
    first, deadline = spool.now(), time.monotonic() + _LONGEST_TICK_S
    while spool.now() == first:
        if time.monotonic() > deadline:
            raise _Broken("touching a folder leaves its time as it was, so workers would look dead")
        time.sleep(0.01)
    return Finding("timestamps", "ok", "touching a folder moves its time, as a heartbeat needs")


def _latency(spool: Spool, names: list[str]) -> Finding:
    timings = []
    for _ in range(_TIMINGS):
        began = time.monotonic()
        spool.put(spool.refused, names[0], bytes(4096))
        timings.append(time.monotonic() - began)
        spool.refused.remove(names[0])
    median = statistics.median(timings)
    detail = f"{median * 1000:.1f} ms to write, sync and rename (median of {_TIMINGS})"
    if median <= _SLOW_S:
        return Finding("latency", "ok", detail)
    advice = "Each request pays this a few times. Send larger requests, or use a faster disk."
    return Finding("latency", "warn", detail, advice)
