"""The queues of agent workers. Each function has one, and it is a spool inside the spool:

    agents/<module>-<function>/                     requests/, claimed/, workers/ and the rest
    <name>@<index>.<content>.<rollout>.<nonce>      the id of an order, which is a request there

So orders are claimed, settled and recovered just as requests are. The folder's name only brings a
stream and its workers together. No worker imports what it finds there.
"""

import re
from contextlib import suppress

import msgspec

from rollout_spool.errors import RequestError, RolloutError, SetupError, encodable, error_for
from rollout_spool.fs.layout import Spool, spool_errors
from rollout_spool.queue import claims
from rollout_spool.queue.heartbeat import WorkerStatus
from rollout_spool.queue.streams import RolloutId, TaskId

_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_FUNCTION = re.compile(f"{_NAME}:{_NAME}")
_ID = re.compile(r"(\w.*)@(\d+)\.([0-9a-f]{16})\.(\d+)\.[0-9a-f]{16}")


class StoredError(msgspec.Struct, frozen=True):
    code: str
    message: str
    detail: str | None = None
    request_id: str | None = None

    @staticmethod
    def of(error: RolloutError) -> "StoredError":
        detail = encodable(error.detail) if error.detail else None
        return StoredError(error.code, encodable(error.message), detail, error.request_id)

    def rebuilt(self) -> RolloutError:
        return error_for(self.code, self.message, self.detail, self.request_id)


class OrderRecord(msgspec.Struct):
    """How an order ended. It starts as any record does, so that of a cancel reads as one too.

    With neither `finished` nor `failure`, it was cancelled or lost its journal to another process.
    """

    request_id: str
    request_digest: str | None = None
    finished: bool = False  # the journal has the rollout
    was_run: bool = True
    failure: StoredError | None = None
    is_conclusive: bool = False  # the fault is its own, and not that of a worker


class AgentStatus(WorkerStatus, kw_only=True, frozen=True):
    """Its requests are orders, so `served` and `errors` count rollouts."""

    is_sound: bool = False  # the last rollout that ended here succeeded
    trouble: StoredError | None = None  # what last kept its rollouts waiting, such as the fleet
    trouble_s: float = 0.0  # how long that had gone on, so it changes while the trouble lasts


def check_function(function: str) -> str:
    if not _FUNCTION.fullmatch(function) or len(function.encode()) > 200:
        raise RequestError(f"{function!r} does not name an agent; write it as module:function")
    return function


def queue_of(spool: Spool, function: str) -> Spool:
    folder = spool.agents / check_function(function).replace(":", "-")
    with spool_errors(spool):
        spool.agents.make()
        folder.make()  # with the spool's permissions
    return Spool(folder.path)


def queues(spool: Spool) -> dict[str, Spool]:
    """Every function's queue. This writes nothing."""
    found = {}
    with suppress(OSError):  # there has been no agent worker, or the name is a user's own file
        for name in sorted(spool.agents.subfolders()):
            if _FUNCTION.fullmatch(function := name.replace("-", ":")):
                with suppress(SetupError):  # a user's own folder, or one that is being made
                    found[function] = Spool((spool.agents / name).path, create=False)
    return found


def parse(order_id: str) -> RolloutId | None:
    match = _ID.fullmatch(order_id)
    return match and RolloutId(TaskId(match[1], int(match[2]), match[3]), int(match[4]))


def of_stream(order_ids: set[str], name: str) -> dict[str, RolloutId]:
    parsed = ((order_id, parse(order_id)) for order_id in sorted(order_ids))
    return {order_id: it for order_id, it in parsed if it and it.task.stream == name}


def withdraw(queue: Spool, order_ids: list[str]) -> None:
    """End these orders, and remove their records."""
    claims.cancel_parts(queue, order_ids)
    for order_id in order_ids:
        claims.remove_result(queue, order_id)


def withdraw_all(spool: Spool, name: str) -> None:
    for queue in queues(spool).values():
        withdraw(queue, list(of_stream(claims.all_ids(queue), name)))
