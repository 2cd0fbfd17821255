"""From files in requests/ to claimed jobs. What cannot become a job is answered here."""

import errno
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from rollout_spool import claims, manifest, request, weights
from rollout_spool.claims import RequestFile
from rollout_spool.errors import CancelledError, RequestError, RolloutError, WeightsError
from rollout_spool.files import is_gone
from rollout_spool.layout import Spool
from rollout_spool.request import Request
from rollout_spool.strict_json import MalformedJSONError
from rollout_spool.watch import Listing
from rollout_spool.weights import Weights
from rollout_worker.supervisor.backlog import Backlog, Waiting
from rollout_worker.supervisor.job import Job, line_of
from rollout_worker.supervisor.result_writer import ResultWriter

log = logging.getLogger(__name__)

SLOW_WRITER_S = 3.0  # how long a file that is not yet JSON may stand still
NFS_LAG_S = 2.0  # how long weights may be absent or other than stamped
_RETRY_S = 0.1
_READING_BUDGET_S = 0.02  # a long queue is read in slices, between other duties


def deadline_error(request_id: str, asked: Request) -> CancelledError:
    message = f"request {request_id} was not finished within its deadline_s of {asked.deadline_s}"
    return CancelledError(message, "deadline_exceeded")


@dataclass
class _File:
    """A request file, as far as it could be read."""

    stat: os.stat_result | None = None
    digest: str | None = None
    content: Request | None = None
    error: RolloutError | None = None
    time_left: float = math.inf


class Intake:
    def __init__(
        self, spool: Spool, worker_id: str, outbox: ResultWriter, clock: Callable[[], float]
    ) -> None:
        self.backlog = Backlog()
        self._spool = spool
        self._worker_id = worker_id
        self._outbox = outbox
        self._clock = clock
        self._listing = Listing(spool.requests)
        self._listed: set[str] = set()
        self._unread: list[str] = []
        self._read_again: dict[str, float] = {}
        self._unfinished: dict[str, tuple[object, float]] = {}  # id -> its state, and since when
        self._unreadable: set[str] = set()
        self._parsed: dict[str, Request] = {}  # by digest, from this scan: most are claimed at once

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    @property
    def is_empty(self) -> bool:
        return not (self._unread or self._unfinished or self.backlog.entries)

    def scan(self, *, force: bool = False) -> None:
        """Bring the backlog up to date with the queue."""
        self._parsed.clear()
        names = self._spool.requests.names() if force else self._listing.poll()
        if names is not None:
            ids = set(self._spool.ids(names))
            for request_id in self._listed - ids:
                self._forget(request_id)
            self._unread[:0] = sorted(ids - self._listed, reverse=True)
            self._listed = ids
        now = self._clock()
        for request_id in [key for key, due in self._read_again.items() if due <= now]:
            del self._read_again[request_id]
            self._unread.append(request_id)
        until = time.monotonic() + _READING_BUDGET_S
        while self._unread and time.monotonic() < until:
            if (request_id := self._unread.pop()) in self._listed:
                self._peek(request_id)

    def claim(self, entry: Waiting) -> Job | None:
        self._forget(entry.request_id)
        place = claims.claim(self._spool, entry.request_id, self._worker_id)
        if place is None:
            (self._spool.claimed / self._worker_id).make()  # gone, if we were taken for dead
            return None
        file = self._read(place)
        if file.content is None or file.digest is None:  # rewritten since we looked
            claims.hand_back(self._spool, place)
            return None
        location = weights.locate(file.content.weights_dir, self._spool.root)
        expires_at = time.monotonic() + file.time_left
        return Job(place, file.content, file.digest, location, entry.seen_at, expires_at)

    def find_weights(self, job: Job, loaded: Weights | None, just_seen: dict[str, Weights]) -> None:
        """Set the job's weights if they are there. Raises once they have had time to appear.

        `just_seen` spares a second look at one folder, for jobs that were all claimed before it.
        """
        stamp, follow = job.request.weights_id, job.request.follow
        held = loaded and loaded.version is not None and (loaded.location, loaded.weights_id)
        if held == (job.location, stamp) and not follow:
            job.weights = loaded  # the id is a hash of their content, so the disk can add nothing
            return
        now = self._clock()
        if now - job.looked_at < _RETRY_S:
            return
        job.looked_at, job.looking_since = now, min(job.looking_since, now)
        try:
            if job.location not in just_seen:
                just_seen[job.location] = weights.identify(job.location, self._spool.root)
            found = just_seen[job.location]
            if stamp not in (None, found.weights_id) and not found.on_hub:
                raise weights.changed_error(job.location, stamp, found.weights_id)
            if follow:
                found = self._newest(found)
            job.weights, job.looking_since = found, math.inf
        except WeightsError:
            if now - job.looking_since > NFS_LAG_S:
                raise

    def _newest(self, named: Weights) -> Weights:
        if named.version is None:
            raise RequestError(f"`follow` needs published weights, and {named.location} is not")
        return weights.identify(manifest.newest(named.location), self._spool.root)

    def _forget(self, request_id: str) -> None:
        self.backlog.discard(request_id)
        self._listed.discard(request_id)
        self._unreadable.discard(request_id)
        self._read_again.pop(request_id, None)
        self._unfinished.pop(request_id, None)

    def _peek(self, request_id: str) -> None:
        place, now = claims.waiting(self._spool, request_id), self._clock()
        try:
            if not request_id.isprintable() or len(request_id.encode()) > 200:
                claims.refuse(self._spool, place, "its name is too long, or is not text")
                return
            file = self._read(place)
        except OSError as error:
            self._cannot_read(place, error)
            return
        if isinstance(file.error, MalformedJSONError) and self._may_grow(request_id, file):
            self._read_again[request_id] = now + _RETRY_S
        elif file.error:
            self._outbox.fail(place, file.digest, file.error)
            self._forget(request_id)
        elif file.content and file.digest and file.stat:
            self._parsed[file.digest] = file.content
            self._unfinished.pop(request_id, None)
            if file.time_left < math.inf:
                self._read_again[request_id] = now + file.time_left
            asked = file.content
            location = line_of(asked, weights.locate(asked.weights_dir, self._spool.root))
            batch = asked.part.batch if asked.part else None
            self.backlog.add(
                Waiting(-asked.priority, file.stat.st_mtime, request_id, location, batch, now)
            )

    def _cannot_read(self, place: RequestFile, error: OSError) -> None:
        if is_gone(error):
            self._forget(place.request_id)
            return
        self._read_again[place.request_id] = self._clock() + 1
        if error.errno in (errno.EINVAL, errno.ENXIO):
            claims.refuse(self._spool, place, "it is not a regular file")
        elif place.request_id not in self._unreadable:
            self._unreadable.add(place.request_id)
            log.warning("cannot read request %r, so it stays queued: %s", place.request_id, error)

    def _may_grow(self, request_id: str, file: _File) -> bool:
        state, since = self._unfinished.get(request_id, (None, 0.0))
        if state != file.digest:
            since = self._clock()
            self._unfinished[request_id] = file.digest, since
        return self._clock() - since < SLOW_WRITER_S

    def _read(self, place: RequestFile) -> _File:
        file = _File()
        try:
            request.check_id(place.request_id)
            with place.folder.reader(place.name) as stream:
                file.stat = os.fstat(stream.fileno())
                request.check_size(file.stat.st_size)
                data = stream.read(file.stat.st_size + 1)
            file.digest = request.digest(data)
            content = self._parsed.pop(file.digest, None) or request.parse(data)
            if content.deadline_s is not None:
                file.time_left = file.stat.st_mtime + content.deadline_s - self._spool.now()
                if file.time_left <= 0:
                    raise deadline_error(place.request_id, content)
            file.content = content
        except RolloutError as error:
            file.error = error
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            file.error = RequestError("the request is a symbolic link; copy the file instead")
        return file
