"""Reads a request's file: its head while it waits, and all of it once it is claimed."""

import errno
import math
import os
from dataclasses import dataclass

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
    data: bytes | None = None  # this and the next two, only if all of it was read
    digest: str | None = None
    content: Request | None = None
    error: RolloutError | None = None
    time_left: float = math.inf


def deadline_error(request_id: str, asked: Request | Head) -> CancelledError:
    message = f"request {request_id} was not finished within its deadline_s of {asked.deadline_s}"
    return CancelledError(message, "deadline_exceeded")


def read(spool: Spool, file: RequestFile, *, whole: bool, earlier: Parsed | None = None) -> Parsed:
    """Unless `whole`, only the head of a large file. Bytes as in `earlier` are not parsed again."""
    parsed = Parsed()
    try:
        request.check_id(file.request_id)
        with file.folder.reader(file.name) as stream:
            parsed.stat = os.fstat(stream.fileno())
            request.check_size(parsed.stat.st_size)
            if whole or parsed.stat.st_size <= request_head.HEAD_BYTES:
                parsed.data = stream.read(parsed.stat.st_size + 1)
                if earlier and earlier.data == parsed.data:
                    parsed.digest, parsed.content = earlier.digest, earlier.content
                else:
                    parsed.digest = request.digest(parsed.data)
                    parsed.content = request.parse(parsed.data)
            head = Head.of(parsed.content) if parsed.content else request_head.read(stream)
        if head.deadline_s is not None:
            parsed.time_left = parsed.stat.st_mtime + head.deadline_s - spool.now()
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
