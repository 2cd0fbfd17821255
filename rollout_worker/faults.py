"""Whose fault it is when weights cannot be found or loaded."""

import errno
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
