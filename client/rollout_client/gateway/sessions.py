"""Sessions: their keys, their limits, and the calls that they have in flight."""

import asyncio
import hashlib
import secrets
import threading
import weakref
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self

from rollout_client.agents.episode import Episode
from rollout_client.gateway.history import History
from rollout_client.openai.errors import HttpError
from rollout_spool.errors import SetupError

ANSWERS_KEPT = 16  # for each session, in case a call is retried


@dataclass(frozen=True)
class Answer:
    content: bytes
    media_type: str = "application/json"


@dataclass
class _Call:
    task: asyncio.Task[Answer]
    waiters: int = 0


class SessionState:
    """The server's side of a session. Without a history it records nothing."""

    def __init__(self, history: History | None) -> None:
        self.id = secrets.token_hex(8)
        self.history = history
        self.closed = False
        self._running: set[asyncio.Task[Answer]] = set()
        self._calls: dict[bytes, _Call] = {}
        self._answers: dict[bytes, Answer] = {}

    @property
    def size(self) -> int:
        kept = sum(len(answer.content) for answer in self._answers.values())
        return kept + (self.history.size if self.history else 0)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    async def once(
        self, key: bytes, retry: bool, work: Callable[[], Coroutine[Any, Any, Answer]]
    ) -> Answer:
        """Run a call. A retry shares the first try, which ends when its last caller leaves."""
        if retry and key in self._answers:
            return self._answers[key]
        if not (call := self._calls.get(key) if retry else None):
            self._answers.pop(key, None)
            call = self._calls[key] = _Call(asyncio.create_task(self._keeping(key, work)))
            self._running.add(call.task)
            call.task.add_done_callback(self._running.discard)
        call.waiters += 1
        try:
            if not self.closed:
                await asyncio.wait([call.task])
            if not call.task.done() or call.task.cancelled():
                raise HttpError(410, "session_closed", "the session was closed during this call")
            return call.task.result()
        finally:
            call.waiters -= 1
            if not call.waiters:
                call.task.cancel()
                if self._calls.get(key) is call:
                    del self._calls[key]

    async def _keeping(self, key: bytes, work: Callable[[], Coroutine[Any, Any, Answer]]) -> Answer:
        answer = await work()
        if self.history:
            self._answers[key] = answer
            if len(self._answers) > ANSWERS_KEPT:
                del self._answers[next(iter(self._answers))]
        return answer

    def close(self) -> None:
        """From any thread."""
        self.closed = True
        self._answers = {}
        for task in list(self._running):
            task.get_loop().call_soon_threadsafe(task.cancel)


class Sessions:
    """The open sessions. Safe to share between threads."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.RLock()  # a finalizer may close a session at any point
        self._by_key: dict[bytes, SessionState] = {}
        self._keys: dict[str, bytes] = {}

    def open(self) -> tuple[SessionState, str]:
        state, api_key = SessionState(History()), new_key()
        with self._lock:
            if len(self._keys) >= self._limit:
                raise SetupError(
                    f"{self._limit:,} sessions are open; close those that have ended, or raise "
                    "`max_sessions`"
                )
            self._keys[state.id] = digest(api_key)
            self._by_key[digest(api_key)] = state
        return state, api_key

    def with_key(self, api_key: str) -> SessionState | None:
        return self._by_key.get(digest(api_key))

    def with_id(self, session_id: str) -> SessionState | None:
        return self._by_key.get(self._keys.get(session_id, b""))

    def close(self, session_id: str) -> None:
        with self._lock:
            state = self._by_key.pop(self._keys.pop(session_id, b""), None)
        if state:
            state.close()

    def close_all(self) -> None:
        for session_id in list(self._keys):
            self.close(session_id)


def new_key() -> str:
    return f"sk-{secrets.token_urlsafe(24)}"


def digest(api_key: str) -> bytes:
    """Keys are compared by digest, so that the time taken tells nothing about them."""
    return hashlib.sha256(api_key.encode()).digest()


class Session:
    """One rollout of an agent. Give the agent `base_url` and `api_key`.

    It ends at `close`, at the end of a `with` block, or when this object is dropped after all of
    its turns have been read.
    """

    def __init__(self, sessions: Sessions, base_url: str) -> None:
        self._sessions = sessions
        self._state, self.api_key = sessions.open()
        self._read = [-1]  # how many turns there were at the last reading
        self.id = self._state.id
        self.base_url = base_url
        weakref.finalize(self, _close_if_read, sessions, self._state, self._read).atexit = False

    def episodes(self) -> list[Episode]:
        """What has been sampled so far: one episode, or more if the history forked."""
        assert self._state.history
        self._read[0] = len(self._state.history.nodes)
        return self._state.history.episodes(self.id)

    def close(self) -> None:
        """Revoke the key and cancel the calls in flight. `episodes` still works."""
        self._sessions.close(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close_if_read(sessions: Sessions, state: SessionState, read: list[int]) -> None:
    if state.history and read[0] == len(state.history.nodes) and not state.busy:
        sessions.close(state.id)
