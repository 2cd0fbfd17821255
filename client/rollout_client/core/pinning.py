"""`pin`: keep a published version from being pruned."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rollout_spool.checkpoints import pins, weights
from rollout_spool.errors import WeightsError
from rollout_spool.fs.layout import Spool
from rollout_spool.upkeep import retention


@contextmanager
def pinned(spool: Spool, weights_dir: str | os.PathLike[str]) -> Iterator[None]:
    location = weights.locate(os.path.expanduser(weights_dir), os.getcwd())
    found = weights.identify(location, spool.root)
    if (version := retention.version_under(spool, location)) is None:
        if found.version is not None:
            raise WeightsError(f"{location} was published in another spool; pin it there")
        yield  # a plain folder or a Hub model, which nothing prunes
        return
    with pins.holding(spool.checkpoints / version.run, version.number):
        if not retention.cancel_prune(spool, version):
            raise WeightsError(f"{location} has just been pruned", "weights_not_found")
        yield
