"""An OpenAI-compatible server on the trainer's side, which records what agents sample."""

from rollout_client.gateway.server import Gateway
from rollout_client.gateway.sessions import Session

__all__ = ["Gateway", "Session"]
