"""Which worker served a session's last turn: a hint in sessions/, which anybody may remove."""

import hashlib
from contextlib import suppress

from rollout_spool.errors import RequestError
from rollout_spool.fs.layout import Spool
from rollout_spool.records.request import check_id


def _name(session: str) -> str:
    return f"{hashlib.sha256(session.encode()).hexdigest()[:32]}.session"


def owner(spool: Spool, session: str) -> str | None:
    with suppress(OSError, RequestError, UnicodeError):
        return check_id((spool.sessions.read(_name(session)) or b"").decode())
    return None


def take(spool: Spool, session: str, worker_id: str) -> None:
    with suppress(OSError):
        spool.put(spool.sessions, _name(session), worker_id.encode(), sync=False)
