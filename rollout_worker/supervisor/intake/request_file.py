"""Reads a request's file: its head while it waits, and all of it once it is claimed."""

import errno
import functools
import math
import os
from dataclasses import dataclass
from typing import NamedTuple

from rollout_spool.errors import CancelledError, RequestError, RolloutError
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.claims import RequestFile
from rollout_spool.records import request, request_head
from rollout_spool.records.request import Request
from rollout_spool.records.request_head import Head


@dataclass
class Parsed:
    """A request file, as far as it could be read."""

    stat: os.stat_result | None = None
    head: Head | None = None
    digest: str | None = None  # this and `content`, only if all of it was read
    content: Request | None = None
    error: RolloutError | None = None
    time_left: float = math.inf


class Watched(NamedTuple):
    """For how long this worker has seen a file with this stamp. It may be older, but no younger."""

    stamp: float
    seconds: float


def deadline_error(request_id: str, asked: Request | Head) -> CancelledError:
    message = f"request {request_id} was not finished within its deadline_s of {asked.deadline_s}"
    return CancelledError(message, "deadline_exceeded")


# A small request is read for its place in the queue, and again once claimed. It is parsed once.
_parse_small = functools.lru_cache(maxsize=512)(request.parse)


def read(spool: Spool, file: RequestFile, *, whole: bool, watched: Watched | None) -> Parsed:
    """Unless `whole`, only the head of a large file."""
    parsed = Parsed()
    try:
        request.check_id(file.request_id)
        with file.folder.reader(file.name) as stream:
            parsed.stat = os.fstat(stream.fileno())
            request.check_size(parsed.stat.st_size)
            if whole or parsed.stat.st_size <= request_head.HEAD_BYTES:
                data = stream.read(parsed.stat.st_size + 1)
                parsed.digest, small = request.digest(data), len(data) <= request_head.HEAD_BYTES
                parsed.content = _parse_small(data) if small else request.parse(data)
            head = Head.of(parsed.content) if parsed.content else request_head.read(stream)
        if head.deadline_s is not None:
            stamp = parsed.stat.st_mtime
            watched_s = watched.seconds if watched and watched.stamp == stamp else 0.0
            parsed.time_left = head.deadline_s - max(spool.now() - stamp, watched_s)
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
