"""A pool's stored records. They hold no job ids, which always come from the scheduler.

The spec names programs to run, so it lies in a folder of the user's own. The spool, which others
may write to, gets only a notice that says which scheduler to ask.
"""

import os
import socket
import tempfile

import msgspec

from rollout_client.pools import restarts
from rollout_client.pools.identity import NAME, Identity, private_folder
from rollout_client.pools.spec import BackendName, PoolSpec
from rollout_spool.errors import SetupError
from rollout_spool.fs.layout import Spool

_PRIVATE = "pool.json"


class Notice(msgspec.Struct, frozen=True):
    backend: BackendName
    size: int
    host: str


class PoolRecord(msgspec.Struct, frozen=True):
    notice: Notice
    # None if this user has no private record of the pool. The stored field is named "recipe".
    spec: PoolSpec | None = msgspec.field(name="recipe")


def names(spool: Spool) -> list[str]:
    own = {path.parent.name for path in private_folder(spool.root).glob(f"*/{_PRIVATE}")}
    return sorted(filter(NAME.fullmatch, own.union(spool.ids(spool.pools.names()))))


def read(pool: Identity) -> PoolRecord | None:
    spool = Spool(pool.spool, create=False)
    path = os.path.join(pool.folder, _PRIVATE)
    try:
        if os.path.exists(path):
            with open(path, "rb") as file:
                return msgspec.json.decode(file.read(), type=PoolRecord)
        path = os.path.join(spool.pools.path, spool.file_name(pool.name))
        data = spool.pools.read(spool.file_name(pool.name))
        return None if data is None else PoolRecord(msgspec.json.decode(data, type=Notice), None)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise SetupError(
            f"cannot read {path}: {error}; forget the pool and launch it again", "bad_spool"
        ) from None


def write(pool: Identity, spec: PoolSpec) -> None:
    notice = Notice(spec.pool.backend, spec.pool.size or 0, socket.gethostname())
    with tempfile.NamedTemporaryFile(dir=pool.make_folder(), delete=False) as file:
        file.write(msgspec.json.encode(PoolRecord(notice, spec)))
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, pool.folder / _PRIVATE)
    spool = Spool(pool.spool)
    spool.put(spool.pools, spool.file_name(pool.name), msgspec.json.encode(notice))


def failures(pool: Identity) -> dict[int, restarts.WorkerFailure]:
    """The slots that have no worker since their last one failed."""
    spool = Spool(pool.spool, create=False)
    return {
        slot: failure
        for name in restarts.failed_jobs(spool)
        if (slot := pool.slot_of(name)) is not None
        and (failure := restarts.read_failure(spool, name))
    }


def remove(pool: Identity) -> None:
    spool = Spool(pool.spool, create=False)
    for name in restarts.failed_jobs(spool):
        if pool.slot_of(name) is not None:
            restarts.write_failure(spool, name, None)
    spool.pools.remove(spool.file_name(pool.name))
    (pool.folder / _PRIVATE).unlink(missing_ok=True)
