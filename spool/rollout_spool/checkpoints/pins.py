"""A pin asks pruners to spare a version: the lease <run>/pinned.<version>.<nonce>."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager

from rollout_spool.checkpoints.manifest import version_name
from rollout_spool.fs.files import Folder, ignoring_gone, nonce
from rollout_spool.fs.leases import LEASE_S, renewing

_NAME = re.compile(r"pinned\.(\d+)\.[0-9a-f]{16}")


def holding(run: Folder, version: int) -> AbstractContextManager[None]:
    pin = run / f"pinned.{version_name(version)}.{nonce()}"
    return renewing(pin, release=pin.remove_if_empty)


def held(run: Folder, now: float) -> set[int]:
    return {version for _, version, stamp in _pins(run) if now - stamp <= LEASE_S}


def lapsed(run: Folder, now: float) -> list[Folder]:
    return [pin for pin, _, stamp in _pins(run) if now - stamp > LEASE_S]


def _pins(run: Folder) -> Iterator[tuple[Folder, int, float]]:
    for match in filter(None, map(_NAME.fullmatch, run.names())):
        with ignoring_gone():
            yield run / match[0], int(match[1]), (run / match[0]).stamp()
