"""The outcome of one check."""

from typing import Literal

import msgspec

MOVE_THE_SPOOL = "Put the spool on a local disk, NFS or CephFS."

Verdict = Literal["ok", "warn", "fail"]


class Finding(msgspec.Struct, frozen=True):
    check: str
    verdict: Verdict
    detail: str
    advice: str | None = None  # what to do, unless it is ok
    log_tail: str | None = None
