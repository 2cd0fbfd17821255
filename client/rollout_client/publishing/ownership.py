"""Which trainer a run belongs to. A new one always takes it over, and the old one is told."""

import functools
import logging
import os
import socket

from rollout_spool.checkpoints.manifest import Manifest
from rollout_spool.errors import SetupError, printable
from rollout_spool.fs.files import nonce

log = logging.getLogger(__name__)


def this_process() -> str:
    return _name(os.getpid())


@functools.cache
def _name(pid: int) -> str:
    return f"{socket.gethostname()}:{pid}:{nonce()}"  # a restarted container may get its old pid


def check_still_ours(
    run: str, ours: Manifest | None, head: Manifest | None, *, strict: bool
) -> None:
    """`ours` is the last version that this client published, and `head` the run's newest."""
    if not (ours and head) or head.version < ours.version or head.publisher == ours.publisher:
        return
    who = (head.publisher or "an earlier release:").rpartition(":")[0]
    message = (
        f"another trainer ({who}) has published version {head.version} of the run {run} since this "
        "one's last, and the run's followers get its weights; give each trainer its own `run`"
    )
    if strict:
        raise SetupError(message, "superseded")
    log.warning("%s", printable(message))
