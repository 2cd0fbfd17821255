"""From files in requests/ to claimed jobs. What cannot become a job is answered here."""

import errno
import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rollout_spool.checkpoints import manifest, weights
from rollout_spool.errors import CancelledError, RequestError, RolloutError
from rollout_spool.fs.files import is_gone
from rollout_spool.fs.layout import Spool
from rollout_spool.fs.watch import Listing
from rollout_spool.queue import claims, progress
from rollout_spool.queue.claims import RequestFile
from rollout_spool.records import request, request_head
from rollout_spool.records.request import Request
from rollout_spool.records.request_head import Head
from rollout_spool.records.strict_json import MalformedJSONError
from rollout_worker.supervisor.intake import sessions
from rollout_worker.supervisor.intake.backlog import Backlog, Waiting
from rollout_worker.supervisor.intake.reading_list import ReadingList
from rollout_worker.supervisor.jobs.job import Job
from rollout_worker.supervisor.jobs.result_writer import ResultWriter

log = logging.getLogger(__name__)

SLOW_WRITER_S = 3.0  # how long a file that is not yet JSON may stand still
_RETRY_S = 0.1
_READING_BUDGET_S = 0.02  # a long queue is read in slices, between other duties
_SESSION_LASTS_S = 600.0


def deadline_error(request_id: str, asked: Request | Head) -> CancelledError:
    message = f"request {request_id} was not finished within its deadline_s of {asked.deadline_s}"
    return CancelledError(message, "deadline_exceeded")


@dataclass
class _Parsed:
    """A request file, as far as it could be read."""

    stat: os.stat_result | None = None
    head: Head | None = None
    digest: str | None = None  # this and `content`, only if all of it was read
    content: Request | None = None
    error: RolloutError | None = None
    time_left: float = math.inf


class Intake:
    def __init__(
        self,
        spool: Spool,
        worker_id: str,
        results: ResultWriter,
        is_awake: Callable[[str], bool],
        clock: Callable[[], float],
    ) -> None:
        self.backlog = Backlog(worker_id)
        self._spool = spool
        self._worker_id = worker_id
        self._results = results
        self._is_awake = is_awake
        self._clock = clock
        self._real_root = os.path.realpath(spool.root)
        self._claims = spool.claimed / worker_id
        self._claims_listing = Listing(self._claims)
        self._listing = Listing(spool.requests)
        self._listed: set[str] = set()
        self.glimpsed: set[str] = set()  # listed by a patient scan, and left for the next
        self._unread = ReadingList()
        self._session_at = -math.inf  # when it last claimed a session's turn
        self._read_whole: deque[str] = deque(maxlen=64)  # claimed once, and found incomplete
        self.news: list[Waiting] = []  # what has been read since the last scan began
        self._read_again: dict[str, float] = {}
        self._unfinished: dict[str, tuple[object, float]] = {}  # id -> its state, and since when
        self._unreadable: set[str] = set()
        self._parsed: dict[str, Request] = {}  # by digest, from this scan: most are claimed at once

    @property
    def has_unread(self) -> bool:
        """Of those whose turn has come."""
        return self._unread.is_due(self._clock())

    @property
    def is_empty(self) -> bool:
        return not (self.glimpsed or self._unread or self._unfinished or self.backlog.entries)

    def sequences_waiting(self, weights_key: str) -> int:
        """An estimate, which takes the unread requests to be like the others."""
        unread_share = len(self._unread) / max(1, len(self.backlog.entries))
        return round(self.backlog.sequences(weights_key) * (1 + unread_share))

    def scan(self, fleet_size: int = 1, *, force: bool = False, patient: bool = False) -> None:
        """Bring the backlog up to date with this worker's share of the reading.

        A `patient` scan takes up only those requests that the scan before it also saw.
        """
        self._parsed.clear()
        self.news.clear()
        now = self._clock()
        names = self._spool.requests.names() if force else self._listing.poll()
        new = self.glimpsed
        if names is not None:
            ids = set(self._spool.ids(names))
            for request_id in self._listed - ids:
                self._forget(request_id)
            new = ids - self._listed
        self.glimpsed = new - self.glimpsed if patient else set()
        new = new - self.glimpsed
        has_sessions = now - self._session_at < _SESSION_LASTS_S  # any may be a turn of ours
        self._unread.add(new, now, 1 if has_sessions else fleet_size)
        self._listed |= new
        for request_id in [key for key, due in self._read_again.items() if due <= now]:
            del self._read_again[request_id]
            self._unread.add([request_id], now)
        until = time.monotonic() + _READING_BUDGET_S
        while time.monotonic() < until and (next_id := self._unread.pop(now)) is not None:
            self._peek(next_id)

    def read_ahead(self) -> bool:
        """Read one more request, before its turn. False means that all have been read."""
        if (request_id := self._unread.pop(math.inf)) is not None:
            self._peek(request_id)
        return request_id is not None

    def claim(self, entry: Waiting) -> Job | None:
        self._forget(entry.request_id)
        if file := claims.claim(self._spool, entry.request_id, self._worker_id):
            return self.open_job(file, entry.seen_at, entry.owner)
        self._claims.make()  # gone, if we were taken for dead
        return None

    def own_claims(self) -> set[RequestFile] | None:
        """What lies in this worker's folder, or None if that has not changed."""
        try:
            names = self._claims_listing.poll()
        except OSError as error:
            if not is_gone(error):
                raise
            self._claims.make()
            names = []
        return None if names is None else set(claims.listed_in(self._claims, names))

    def open_job(self, file: RequestFile, seen_at: float, owner: str | None = None) -> Job | None:
        """The job for a claim of ours, with whatever earlier workers saved of it."""
        try:
            parsed = self._read(file, whole=True)
        except OSError as error:
            log.warning("cannot read request %r: %s", file.request_id, error)
            parsed = _Parsed()
        if isinstance(parsed.error, MalformedJSONError) and self._was_just_written(parsed):
            self._read_whole.append(file.request_id)
        elif parsed.error:
            self._results.fail(file, parsed.digest, parsed.error)
            return None
        if not (parsed.content and parsed.digest and parsed.stat):  # the queue will deal with it
            self._results.hand_back(file, None)
            return None
        asked, spool = parsed.content, self._spool
        if asked.session:
            self._session_at = self._clock()
        if asked.session and owner != self._worker_id:
            sessions.take(spool, asked.session, self._worker_id)
        key = progress.request_key(parsed.digest, parsed.stat.st_mtime_ns)
        saved = progress.read(spool, file.request_id, key)
        location = weights.locate(asked.weights_dir, spool.root)
        return Job(
            file,
            asked,
            parsed.digest,
            location,
            self._weights_key(asked, location),
            saved,
            progress.Writer(spool, file.request_id, key, self._worker_id, file.claim_id, saved),
            images_folder=spool.images.path,
            seen_at=seen_at,
            written_at=parsed.stat.st_mtime,
            expires_at=time.monotonic() + parsed.time_left,
        )

    def _weights_key(self, asked: Request | Head, location: str) -> str:
        """The same on every host. The followers of a run all have one."""
        if not (asked.follow and os.path.isabs(location)):
            return weights.portable(location, self._spool)
        return manifest.run_of(location).removeprefix(self._real_root + os.sep)

    def _session_owner(self, asked: Head) -> str | None:
        owner = sessions.owner(self._spool, asked.session) if asked.session else None
        return owner if owner and (owner == self._worker_id or self._is_awake(owner)) else None

    def _forget(self, request_id: str) -> None:
        self.backlog.discard(request_id)
        self._listed.discard(request_id)
        self._unread.discard(request_id)
        self._unreadable.discard(request_id)
        self._read_again.pop(request_id, None)
        self._unfinished.pop(request_id, None)

    def _peek(self, request_id: str) -> None:
        file, now = claims.waiting(self._spool, request_id), self._clock()
        try:
            if not request_id.isprintable() or len(request_id.encode()) > 200:
                claims.refuse(self._spool, file, "its name is too long, or is not text")
                return
            parsed = self._read(file, whole=request_id in self._read_whole)
        except OSError as error:
            self._cannot_read(file, error)
            return
        if isinstance(parsed.error, MalformedJSONError) and self._may_grow(request_id, parsed):
            self._read_again[request_id] = now + _RETRY_S
        elif parsed.error:
            self._results.fail(file, parsed.digest, parsed.error)
            self._forget(request_id)
        elif (asked := parsed.head) and parsed.stat:
            if parsed.content and parsed.digest:
                self._parsed[parsed.digest] = parsed.content
            self._unfinished.pop(request_id, None)
            if parsed.time_left < math.inf:
                self._read_again[request_id] = now + parsed.time_left
            key = self._weights_key(asked, weights.locate(asked.weights_dir, self._spool.root))
            place = -asked.priority, parsed.stat.st_mtime, request_id
            self.news.append(Waiting(*place, key, asked.sequences, now, self._session_owner(asked)))
            self.backlog.add(self.news[-1])

    def _cannot_read(self, file: RequestFile, error: OSError) -> None:
        if is_gone(error):
            self._forget(file.request_id)
            return
        self._read_again[file.request_id] = self._clock() + 1
        if error.errno in (errno.EINVAL, errno.ENXIO):
            claims.refuse(self._spool, file, "it is not a regular file")
        elif file.request_id not in self._unreadable:
            self._unreadable.add(file.request_id)
            log.warning("cannot read request %r, so it stays queued: %s", file.request_id, error)

    def _was_just_written(self, parsed: _Parsed) -> bool:
        """Unlike `_may_grow`, this keeps counting while a file goes from worker to worker."""
        return parsed.stat is not None and self._spool.now() - parsed.stat.st_mtime < SLOW_WRITER_S

    def _may_grow(self, request_id: str, parsed: _Parsed) -> bool:
        state, since = self._unfinished.get(request_id, (None, 0.0))
        if state != (seen := (parsed.digest, parsed.stat and parsed.stat.st_size)):
            since = self._clock()
            self._unfinished[request_id] = seen, since
        return self._clock() - since < SLOW_WRITER_S

    def _read(self, file: RequestFile, *, whole: bool) -> _Parsed:
        """Unless `whole`, only the head of a large file."""
        parsed = _Parsed()
        try:
            request.check_id(file.request_id)
            with file.folder.reader(file.name) as stream:
                parsed.stat = os.fstat(stream.fileno())
                request.check_size(parsed.stat.st_size)
                if whole or parsed.stat.st_size <= request_head.HEAD_BYTES:
                    data = stream.read(parsed.stat.st_size + 1)
                    parsed.digest = request.digest(data)
                    parsed.content = self._parsed.pop(parsed.digest, None) or request.parse(data)
                head = Head.of(parsed.content) if parsed.content else request_head.read(stream)
            if head.deadline_s is not None:
                parsed.time_left = parsed.stat.st_mtime + head.deadline_s - self._spool.now()
                if parsed.time_left <= 0:
                    raise deadline_error(file.request_id, head)
            parsed.head = head
        except RolloutError as error:
            parsed.error = error
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            parsed.error = RequestError("the request is a symbolic link; copy the file instead")
        return parsed
