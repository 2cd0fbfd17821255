"""What the trainer's thread and the server's thread share."""

import threading
from dataclasses import dataclass, field
from typing import Any

from rollout_client.aio import AsyncRolloutClient
from rollout_client.client import Path
from rollout_client.gateway.policy import Policy
from rollout_client.gateway.sessions import Sessions, SessionState


@dataclass(kw_only=True)
class Service:
    client: AsyncRolloutClient
    policy: Policy
    model: str
    api_key: str = field(repr=False)
    defaults: dict[str, Any]
    fork_on_rewrite: bool
    trust_remote_code: bool
    max_body_bytes: int
    max_session_bytes: int
    sessions: Sessions
    # Calls that are made with the gateway's own key.
    unrecorded: SessionState = field(default_factory=lambda: SessionState(None))
    _moving: threading.Lock = field(default_factory=threading.Lock)

    def move_to(self, weights_dir: Path) -> None:
        with self._moving:
            self.policy = Policy(self.client.sync, weights_dir, self.policy, self.trust_remote_code)

    def close(self) -> None:
        self.sessions.close_all()
        self.unrecorded.close()
        self.policy.release()
