"""What has been drawn for a request that has not ended: the files in progress/<id>.saved/.

    <depth>.<nonce>   a log: one header, then frames of new tokens. Only its writer appends to it
    lost.<claim>      the worker that held this claim was taken for dead
    alone.<claim>     that worker ran the request with no other beside it
    crashed.<claim>   that worker's engine crashed while the request was in it
    failed.<worker>   this worker failed on the request, and then showed that it was healthy
    replayed.<calls>.<claim>   that agent worker went on from a journal with so many calls

A worker that takes a request over starts a log of its own, whose header names the log that it goes
on from and how many of its frames. So no token is written twice, and whatever a frozen worker adds
to its old log is never mixed in. Each line is a CRC-32 in hex, a space and JSON, and reading stops
at the first that fails. Nothing is synced: losing any of this costs work and nothing else.

A log without an origin only says how long the request has waited.
"""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import msgspec

from rollout_spool.fs.files import Folder, nonce
from rollout_spool.fs.layout import Spool
from rollout_spool.records.samples import Piece, Samples

T = TypeVar("T")

SUFFIX = ".saved"
Mark = Literal["alone", "crashed", "failed", "replayed"]

_PIECES_IN_A_FRAME = 256  # so that coding one never holds up a heartbeat


class SampleOrigin(msgspec.Struct, frozen=True):
    """Samples go on only under the origin that they began with."""

    seed: int
    weights_id: str | None  # None if the request follows its run: then each span names its own
    logprob_convention: str
    hf_overrides: dict[str, Any] = {}
    quantization: str | None = None


class Times(msgspec.Struct, omit_defaults=True):
    """Seconds since the request was written, as in `Provenance`. What is left over was queued."""

    wall: float = 0.0
    load: float = 0.0
    restart: float = 0.0
    swap: float = 0.0
    draw: float = 0.0
    restart_cause: str | None = None


class _Header(msgspec.Struct):
    request: str
    origin: SampleOrigin | None
    worker_id: str
    claim: str
    losses: int  # how many claims had been lost before this one
    parent: tuple[str, int] | None  # a log, and how many of its frames


class _Frame(msgspec.Struct, omit_defaults=True):
    starts: int  # how often an engine has begun on the request under this claim
    pieces: list[Piece] = []
    prompt_token_ids: list[list[int]] | None = None
    times: Times | None = None  # under this claim and those before it


@dataclass
class _Log:
    header: _Header
    frames: list[_Frame]


@dataclass
class Saved:
    """All that earlier workers left of a request."""

    origin: SampleOrigin | None = None
    samples: Samples = field(default_factory=Samples)
    prompt_token_ids: list[list[int]] | None = None
    workers: list[str] = field(default_factory=list)  # those that drew these samples, in order
    attempts: int = 0
    losses: int = 0
    losses_without_progress: int = 0
    losses_alone: int = 0  # of those, how many with no other request on the worker's engine
    met_crash: bool = False
    failed_on: frozenset[str] = frozenset()  # the ids of healthy workers
    last_log: tuple[str, int] | None = None
    depth: int = 0
    times: Times = field(default_factory=Times)


def request_key(digest: str, mtime_ns: int) -> str:
    """Renames keep a file's mtime. It tells a request from an earlier one with the same bytes."""
    return f"{digest}:{mtime_ns}"


def _folder(spool: Spool, request_id: str) -> Folder:
    return spool.progress / f"{request_id}{SUFFIX}"


def exists(spool: Spool, request_id: str) -> bool:
    return bool(spool.progress.has(f"{request_id}{SUFFIX}"))


def size(spool: Spool, request_id: str) -> int:
    """It grows with each save, and is far cheaper to learn than what was saved."""
    folder = _folder(spool, request_id)
    return sum(info.st_size for name in folder.names() if (info := folder.stat(name)))


def remove(spool: Spool, request_id: str) -> None:
    with suppress(OSError):  # a frozen worker may be writing there; `gc` gets what is left
        spool.progress.remove_tree(f"{request_id}{SUFFIX}")


def mark(spool: Spool, request_id: str, kind: Mark, whose: str) -> None:
    (folder := _folder(spool, request_id)).make()
    folder.writer(f"{kind}.{whose}", append=True).close()


def losses_at(spool: Spool, request_id: str, calls: int) -> int:
    """How many agent workers were lost after they went on from a journal with so many calls."""
    names, prefix = _folder(spool, request_id).names(), f"replayed.{calls}."
    claims = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return sum(f"lost.{claim}" in names for claim in claims)


def mark_lost(spool: Spool, request_id: str, claim: str) -> bool:
    """False means that somebody else has done so."""
    try:
        (folder := _folder(spool, request_id)).make()
        folder.writer(f"lost.{claim}").close()
    except OSError as error:  # a full disk must not keep the claim from being requeued
        return not isinstance(error, FileExistsError)
    return True


def mark_failed(spool: Spool, request_id: str, name: str, why: bytes) -> None:
    """Add `name` to the request's `failed_on`."""
    (folder := _folder(spool, request_id)).make()
    spool.put(folder, f"failed.{name}", why, sync=False)


def why_failed(spool: Spool, request_id: str, name: str, kind: type[T]) -> T | None:
    return _folder(spool, request_id).read_json(f"failed.{name}", kind)


def read(spool: Spool, request_id: str, key: str) -> Saved:
    folder, names = _folder(spool, request_id), list[str]()
    with suppress(OSError):
        names = folder.names() if spool.progress.has(folder.parts[-1]) else []
    if not names:
        return Saved()
    lost, alone, crashed, failed = (
        {name.removeprefix(kind) for name in names if name.startswith(kind)}
        for kind in ("lost.", "alone.", "crashed.", "failed.")
    )
    logs = {
        name: log
        for name in names
        if name.partition(".")[0].isdecimal() and (log := _read_log(folder, name, key))
    }
    # The deepest log wins. To take the one with the most tokens would favour long samples.
    begun = (name for name, log in logs.items() if log.header.origin)
    newest_first = sorted(begun, key=lambda name: (_depth(name), name), reverse=True)
    saved = next((found for name in newest_first if (found := _replay(logs, name))), Saved())
    starts = dict.fromkeys(lost, 1)
    for log in logs.values():
        claim = log.header.claim
        starts[claim] = max([starts.get(claim, 0), *(frame.starts for frame in log.frames)])
    fruitful = (log for log in logs.values() if any(frame.pieces for frame in log.frames))
    saved.attempts, saved.losses = sum(starts.values()), len(lost)
    saved.losses_without_progress = len(lost) - max((f.header.losses for f in fruitful), default=0)
    saved.losses_alone = len(lost & alone)
    saved.met_crash, saved.failed_on = bool(crashed), frozenset(failed)
    saved.depth = max(map(_depth, logs), default=0)
    timed = ((f.times, log.header) for log in logs.values() for f in log.frames if f.times)
    if last := max(timed, key=lambda pair: pair[0].wall, default=None):
        saved.times, header = last
        if header.claim in lost:
            _add_loss(saved.times, folder, header, spool.clock_error_s)
    return saved


def _add_loss(times: Times, folder: Folder, header: _Header, clock_error_s: float) -> None:
    """From a lost worker's last save until it was taken for dead, by the file server's clock."""
    with suppress(OSError, ValueError):
        if lost := folder.stat(f"lost.{header.claim}"):
            written_ns = int(header.request.rpartition(":")[2])
            age_s = (lost.st_mtime_ns - written_ns) / 1e9 - clock_error_s
            times.restart += max(0.0, age_s - times.wall)
            times.restart_cause = f"its worker, {header.worker_id}, was lost"


def _depth(name: str) -> int:
    return int(name.partition(".")[0])


def _read_log(folder: Folder, name: str, key: str) -> _Log | None:
    log = None
    with suppress(OSError, ValueError), folder.reader(name) as file:
        for line in file:
            checksum, data = line[:8], memoryview(line)[9:-1]
            if checksum != b"%08x" % zlib.crc32(data):
                break
            if log:
                log.frames.append(msgspec.json.decode(data, type=_Frame))
            elif (header := msgspec.json.decode(data, type=_Header)).request == key:
                log = _Log(header, [])
            else:
                break
    return log


def _replay(logs: dict[str, _Log], name: str) -> Saved | None:
    """The samples as of the end of a log, or None if what it goes on from is damaged."""
    log = logs[name]
    saved = Saved(log.header.origin, last_log=(name, len(log.frames)))
    chain = [log]
    while parent := chain[-1].header.parent:
        older, count = logs.get(parent[0]), parent[1]
        if older is None or len(older.frames) < count or len(chain) > len(logs):
            return None
        chain.append(_Log(older.header, older.frames[:count]))
    for link in reversed(chain):
        for frame in link.frames:
            saved.prompt_token_ids = frame.prompt_token_ids or saved.prompt_token_ids
            if frame.pieces and link.header.worker_id not in saved.workers:
                saved.workers.append(link.header.worker_id)
            for piece in frame.pieces:
                try:
                    saved.samples.add(piece)
                except ValueError:
                    return None
    return saved


class Writer:
    """Saves the progress made under one claim. It creates nothing until it is asked to."""

    def __init__(
        self, spool: Spool, request_id: str, key: str, worker_id: str, claim: str, saved: Saved
    ) -> None:
        self._spool, self._request_id, self._folder = spool, request_id, _folder(spool, request_id)
        self._key, self._worker_id, self._claim = key, worker_id, claim
        self._losses, self._depth = saved.losses, saved.depth
        self._last_log = saved.last_log
        self._origin = saved.origin
        self._has_prompts = saved.prompt_token_ids is not None
        self._appending = False
        self._marked_alone = saved.losses_alone > 0

    def mark(self, kind: Mark) -> None:
        whose = self._worker_id if kind == "failed" else self._claim
        mark(self._spool, self._request_id, kind, whose)
        self._marked_alone |= kind == "alone"

    def start_afresh(self) -> None:
        """Have the next save replace all that was saved before, and not add to it."""
        self._last_log, self._has_prompts, self._appending = None, False, False

    def save(
        self,
        origin: SampleOrigin | None,
        prompts: list[list[int]] | None,
        pieces: list[Piece],
        starts: int,
        times: Times | None = None,
    ) -> None:
        """Add new pieces. If this raises, none of them counts as saved, and it may be repeated."""
        if origin != self._origin:
            self._origin = origin
            self.start_afresh()
        frames = [_Frame(starts, [], None if self._has_prompts else prompts, times)]
        for start in range(0, len(pieces), _PIECES_IN_A_FRAME):
            frames.append(_Frame(starts, pieces[start : start + _PIECES_IN_A_FRAME]))
        records: list[msgspec.Struct] = [*frames]
        if self._appending and self._last_log:
            name, count = self._last_log
        else:
            self._depth += 1
            name, count = f"{self._depth}.{nonce()}", 0
            who = self._worker_id, self._claim, self._losses
            records.insert(0, _Header(self._key, origin, *who, self._last_log))
            self._spool.progress.make()  # somebody may have cleared it away
            self._folder.make()
        self._appending = False  # after a write that was cut short, go on in a new log
        # Closing the file is what sends it to an NFS server.
        with self._folder.writer(name, append=True) as file:
            file.writelines(_lines(records))
        self._appending, self._last_log = True, (name, count + len(frames))
        self._has_prompts |= prompts is not None
        if pieces and self._marked_alone:  # it made progress, so stop blaming it for lost hosts
            self._marked_alone = False
            for name in self._folder.names():
                if name.startswith("alone."):
                    self._folder.remove(name)


def _lines(records: list[msgspec.Struct]) -> Iterator[bytes]:
    for record in records:
        data = msgspec.json.encode(record)
        yield from (b"%08x " % zlib.crc32(data), data, b"\n")
