"""Whose fault it is when weights cannot be found or loaded."""

import errno
import re
from enum import StrEnum

from rollout_spool.errors import WeightsError, WorkerError


class Fault(StrEnum):
    WEIGHTS = "weights"  # no worker could serve them, so their requests end
    WORKER = "worker"  # its own disk or memory: requests go to a peer, or wait
    PASSING = "passing"  # worth another try, here
    UNSURE = "unsure"  # perhaps this worker alone cannot reach them, so its peers try too


class PassingError(WeightsError):
    """The weights could not be reached just now."""


_BY_ERRNO = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EMFILE, errno.ENFILE),
        Fault.WORKER,
    ),
    **dict.fromkeys(
        (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.ENOMEM),
        Fault.PASSING,
    ),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.ENOTCONN, errno.EHOSTDOWN), Fault.UNSURE),
}
_NO_MEMORY = re.compile(r"(can't|Cannot) allocate memory|^out of memory")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether it came of that, however it was wrapped. torch and Pillow say so only in words."""
    if error is None:
        return False
    said = isinstance(error, RuntimeError | OSError) and _NO_MEMORY.search(str(error))
    return bool(said or isinstance(error, MemoryError) or is_out_of_memory(error.__context__))


def fault_of(error: BaseException) -> Fault:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, WorkerError):
            return Fault.WORKER
        if isinstance(cause, PassingError):
            return Fault.PASSING
        if isinstance(cause, ImportError | MemoryError):
            return Fault.UNSURE
        if isinstance(cause, OSError) and cause.errno in _BY_ERRNO:
            return _BY_ERRNO[cause.errno]
        cause = cause.__cause__
    found = isinstance(error, WeightsError) and error.code != "weights_not_found"
    return Fault.WEIGHTS if found else Fault.UNSURE
