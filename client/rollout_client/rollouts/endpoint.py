"""`rollout.base_url`: one server on loopback for all of a host's rollouts, started on first use."""

import asyncio
import threading
from typing import TYPE_CHECKING

from rollout_client.rollouts.playthrough import Playthrough, RewindError
from rollout_client.rollouts.spool_access import SpoolAccess
from rollout_client.serving.settings import require_extra
from rollout_spool.errors import AgentError

if TYPE_CHECKING:
    from rollout_client.rollouts.server import RolloutServer

_REPLAYS_IN_VAIN = 3


class Patience:
    """A replay may take another way each time, and then never gets further."""

    def __init__(self) -> None:
        self._most_turns, self._replays = 0, 0

    def allows_a_replay(self, turns: int) -> bool:
        self._replays = 0 if turns > self._most_turns else self._replays + 1
        self._most_turns = max(turns, self._most_turns)
        return self._replays <= _REPLAYS_IN_VAIN


class Endpoint:
    """`open` is for any thread. The server runs on the host's event loop."""

    def __init__(self, access: SpoolAccess, loop: asyncio.AbstractEventLoop) -> None:
        self._access, self._loop, self._lock = access, loop, threading.Lock()
        self._server: RolloutServer | None = None

    def open(self, play: Playthrough) -> tuple[str, str]:
        """The base URL, and a key that works until this run of the agent ends."""
        with self._lock:
            if play.interruption.done():
                raise asyncio.CancelledError
            if self._server is None:
                require_extra("`rollout.base_url`")
                from rollout_client.rollouts.server import RolloutServer

                self._server = RolloutServer(self._access, self._loop)
            return self._server.base_url, self._server.key_for(play)

    async def rewind_if_impatient(self, play: Playthrough, patience: Patience) -> None:
        """Call when the agent has ended. If its client timed out on a turn, that end says nothing
        about the policy. So wait for the turn, and have the agent replayed, to get it at once.
        """
        session = self._server and self._server.sessions.get(play)
        if session and not play.interruption.done():
            given_up = await session.given_up()
            if given_up and not patience.allows_a_replay(len(play.tree.nodes)):
                play.interrupt(AgentError("its client keeps giving up on turns; raise its timeout"))
            elif given_up:
                for attempt in given_up:
                    await attempt.is_idle.wait()
                play.interrupt(RewindError())

    async def close(self) -> None:
        """Call once every run has been interrupted, so that no agent fails because of this."""
        with self._lock:
            server = self._server
        if server:
            await server.close()
