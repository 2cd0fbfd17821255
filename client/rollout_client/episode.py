"""An `Episode` that an earlier release pickled looks for its classes here."""

from rollout_client.agents.episode import Episode, Turn

__all__ = ["Episode", "Turn"]
