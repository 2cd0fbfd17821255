"""Removes what nobody will come for, beside live workers, clients and other sweeps.

A request that has not ended is never touched, whatever its age. Every age is the difference of two
times from the file server.
"""

import math
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from rollout_spool import claims, retention, tickets
from rollout_spool.errors import RolloutError, SetupError
from rollout_spool.files import Folder, ignoring_gone
from rollout_spool.layout import Spool
from rollout_spool.roster import Roster

# Nothing younger is ever removed: it may be a file on its way into place, or a result on its way to
# a client. It is several times the longest stall that NFS was seen to cause.
MIN_AGE_S = 600.0

_TICK_S = 0.001
_LOG = re.compile(r"(.+)\.log(\.1)?", re.DOTALL)

_Stats = dict[str, os.stat_result]


@dataclass(frozen=True)
class Removal:
    kind: str
    name: str
    bytes: int = 0
    age_s: float = 0.0
    error: str | None = None  # why it is still there


@dataclass(frozen=True)
class _Item:
    """Files that go together. `remove` returns False if they turn out to be in use again."""

    kind: str
    name: str
    bytes: int
    changed_at: float
    remove: Callable[[], bool] | None  # None for a checkpoint


def sweep(
    spool: Spool,
    older_than_s: float,
    *,
    max_bytes: float = math.inf,
    keep_checkpoints: int | None = None,
    dry_run: bool = False,
) -> list[Removal]:
    """Remove what has been of no use for `older_than_s`, and for at least `MIN_AGE_S`.

    Younger things go too, oldest first, while all that could be removed exceeds `max_bytes`.
    Published versions are among them only with `keep_checkpoints`, the number to keep of each run.
    What cannot be removed is reported, and does not stop the sweep.
    """
    now, removals = spool.now(), list[Removal]()
    items = [*_requests(spool), *_refused(spool), *_workers(spool), *_trainers(spool)]
    keep = sys.maxsize if keep_checkpoints is None else keep_checkpoints
    versions: list[_Item] = []
    with _reported(removals, "checkpoint", "of any run"):
        versions = sorted(_checkpoints(spool, keep), key=lambda version: version.name)
    due = _due(items + versions, now, older_than_s, max_bytes)
    for item in due:
        with _reported(removals, item.kind, item.name):
            if item.remove and (dry_run or item.remove()):
                removals.append(Removal(item.kind, item.name, item.bytes, now - item.changed_at))
    with _reported(removals, "checkpoint", "of any run"):
        # Only `prune` can remove one safely. It also clears what a dead publisher left behind.
        newest = max((item.changed_at for item in due if item.remove is None), default=-math.inf)
        age_s = spool.now() - newest - _TICK_S
        pruned = retention.prune(spool, keep, older_than_s=age_s, dry_run=dry_run)
        names = {"/".join(folder.parts[1:]) for folder in pruned}
        removals += [
            Removal(v.kind, v.name, v.bytes, now - v.changed_at)
            for v in versions
            if v.name in names
        ]
    return removals


def _due(items: list[_Item], now: float, older_than_s: float, max_bytes: float) -> list[_Item]:
    due, left = [], sum(item.bytes for item in items)
    for item in sorted(items, key=lambda item: item.changed_at):
        age_s = now - item.changed_at
        if age_s < MIN_AGE_S or (age_s < older_than_s and left <= max_bytes):
            break
        due.append(item)
        left -= item.bytes
    return due


@contextmanager
def _reported(removals: list[Removal], kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RolloutError) as error:
        removals.append(Removal(kind, name, error=str(error)))


def _checkpoints(spool: Spool, keep: int) -> Iterator[_Item]:
    for folder in retention.prune(spool, keep, dry_run=True):
        with ignoring_gone():
            size = sum(info.st_size for info in _files(folder).values())
            yield _Item("checkpoint", "/".join(folder.parts[1:]), size, folder.stamp(), None)


def _item(kind: str, name: str, files: list[os.stat_result], remove: Callable[[], bool]) -> _Item:
    size = sum(info.st_size for info in files if not stat.S_ISDIR(info.st_mode))
    return _Item(kind, name, size, max(info.st_mtime for info in files), remove)


def _stats(folder: Folder) -> _Stats:
    return {name: info for name in folder.names() if (info := folder.stat(name))}


def _files(folder: Folder) -> _Stats:
    return {name: info for name, info in _stats(folder).items() if not stat.S_ISDIR(info.st_mode)}


def _requests(spool: Spool) -> Iterator[_Item]:
    """Tickets with their results, results without one, and what writers left half done."""
    # Tickets are listed last, so that none is missed that names a file listed here.
    temporary, records = _files(spool.tmp), _files(spool.settling)
    results = _by_id(spool, _files(spool.results))
    issued = _by_id(spool, _files(spool.tickets))
    unfinished = _unfinished(spool)
    for request_id, info in issued.items():
        parts = _parts(spool, request_id, info)
        staged = [temporary.pop(part.staged or "", None) for part in parts]
        ids = [part.request_id for part in parts]
        answered = {part_id: results.pop(part_id) for part_id in ids if part_id in results}
        if not any(staged) and unfinished.isdisjoint(ids):
            remove = partial(_remove_ticket, spool, request_id, info, parts, answered)
            yield _item(
                "result" if answered else "ticket", request_id, [info, *answered.values()], remove
            )
    for request_id, info in results.items():
        if request_id not in unfinished:
            yield _item(
                "result", request_id, [info], partial(_remove_result, spool, request_id, info)
            )
    for name, info in temporary.items():
        yield _item("temp file", name, [info], partial(_remove_file, spool.tmp, name, info))
    for name, info in records.items():
        # Until its request has ended, a stalled writer may yet make this the request's one answer.
        request_id = name.removesuffix(".record").rpartition(".")[0]
        if name.endswith(".record") and request_id not in unfinished:
            yield _item(
                "stray record", name, [info], partial(_remove_file, spool.settling, name, info)
            )


def _by_id(spool: Spool, files: _Stats) -> _Stats:
    return {request_id: files[spool.file_name(request_id)] for request_id in spool.ids([*files])}


def _unfinished(spool: Spool) -> set[str]:
    ids: set[str] = set()
    for _ in range(2):  # as in `claims.find`: in the order in which files move, and once more
        ids.update(spool.ids(spool.requests.names()))
        for worker_id in claims.holders(spool):
            ids.update(place.request_id for place in claims.held_by(spool, worker_id))
        ids.update(stem.rpartition(".")[0] for stem in claims.undelivered(spool))
    return ids


def _parts(spool: Spool, request_id: str, info: os.stat_result) -> list[tickets.RequestSummary]:
    try:
        ticket = tickets.read(spool, request_id) if stat.S_ISREG(info.st_mode) else None
    except SetupError:  # damaged, so no client can use it either
        return []
    return ticket.parts if ticket else []


def _unchanged(folder: Folder, name: str, seen: os.stat_result) -> bool:
    """While a long sweep goes on, a request can be collected and its id used again."""
    info = folder.stat(name)
    return info is not None and (info.st_ino, info.st_mtime) == (seen.st_ino, seen.st_mtime)


def _remove_file(folder: Folder, name: str, seen: os.stat_result) -> bool:
    if unchanged := _unchanged(folder, name, seen):
        folder.remove(name)
    return unchanged


def _remove_result(spool: Spool, request_id: str, seen: os.stat_result) -> bool:
    if unchanged := _unchanged(spool.results, spool.file_name(request_id), seen):
        claims.remove_result(spool, request_id)
    return unchanged


def _remove_ticket(
    spool: Spool,
    request_id: str,
    seen: os.stat_result,
    parts: list[tickets.RequestSummary],
    answered: _Stats,
) -> bool:
    if not _unchanged(spool.tickets, spool.file_name(request_id), seen):
        return False
    # A part may have ended between our listing of results/ and that of the queue.
    unanswered = {spool.file_name(p.request_id) for p in parts if p.request_id not in answered}
    if unanswered and not unanswered.isdisjoint(spool.results.names()):
        return False
    tickets.discard(spool, request_id)  # first: left alone, it would stand for a lost request
    for part_id, info in answered.items():
        _remove_result(spool, part_id, info)
    return True


def _refused(spool: Spool) -> Iterator[_Item]:
    for name, info in _stats(spool.refused).items():  # a folder in requests/ is refused too
        yield _item("refused file", name, [info], partial(_remove_whole, spool.refused, name))


def _remove_whole(folder: Folder, name: str) -> bool:
    folder.remove_tree(name)
    return True


def _workers(spool: Spool) -> Iterator[_Item]:
    """Each dead worker's record with its logs, and logs whose record is gone."""
    logs: dict[str, _Stats] = {}
    for name, info in _files(spool.logs).items():
        if match := _LOG.fullmatch(name):
            logs.setdefault(match[1], {})[name] = info
    for worker in Roster(spool).look():
        own = logs.pop(worker.worker_id, {})
        if not worker.alive and (folder := spool.workers.stat(worker.worker_id)):
            files = [folder, *own.values(), *_files(spool.workers / worker.worker_id).values()]
            remove = partial(_remove_worker, spool, worker.worker_id, worker.stamp, own)
            yield _item("worker", worker.worker_id, files, remove)
    for own in logs.values():
        for name, info in own.items():
            yield _item("log", name, [info], partial(_remove_file, spool.logs, name, info))


def _remove_worker(spool: Spool, worker_id: str, stamp: float, logs: _Stats) -> bool:
    if not _remove_if_silent(spool.workers, worker_id, stamp):
        return False
    for name, info in logs.items():
        _remove_file(spool.logs, name, info)
    return True


def _trainers(spool: Spool) -> Iterator[_Item]:
    for name, info in _stats(spool.trainers).items():
        if stat.S_ISDIR(info.st_mode):
            with ignoring_gone():
                stamp = (spool.trainers / name).stamp()
                remove = partial(_remove_if_silent, spool.trainers, name, stamp)
                yield _Item("trainer", name, 0, stamp, remove)


def _remove_if_silent(folder: Folder, name: str, stamp: float) -> bool:
    """One that wakes up even later makes its folder again."""
    with ignoring_gone():
        if (folder / name).stamp() == stamp:
            return _remove_whole(folder, name)
    return False
