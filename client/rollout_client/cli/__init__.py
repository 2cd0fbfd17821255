"""The `rollout-spool` command."""

from rollout_client.cli.commands import app, main

__all__ = ["app", "main"]
