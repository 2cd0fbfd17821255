"""Failures. The class says what a caller can do about one; `code` names the cause."""

import traceback
from typing import ClassVar


class RolloutError(Exception):
    """Any failure of a rollout. `detail` is the worker's traceback or log tail, if it has one."""

    codes: ClassVar[tuple[str, ...]] = ("error",)  # the first is the default

    def __init__(
        self,
        message: str,
        code: str | None = None,
        *,
        detail: str | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.codes[0]
        self.detail = detail
        self.request_id = request_id

    def __str__(self) -> str:
        return printable(f"{self.message}\n\n{self.detail}" if self.detail else self.message)


class RequestError(RolloutError):
    """The request is at fault. Sending it again unchanged will fail again."""

    codes = ("invalid_request", "prompt_too_long", "id_conflict", "unsupported", "unknown_request")


class WeightsError(RolloutError):
    """The weights that the request names cannot be served."""

    codes = (
        "weights_invalid",
        "weights_not_found",
        "weights_changed",
        "load_failed",
        "witness_mismatch",
    )


class EngineError(RolloutError):
    """The engine failed on this request."""

    codes = ("engine_error", "engine_crashed", "nonfinite_logprob")


class CancelledError(RolloutError):
    """The request was withdrawn before it finished."""

    codes = ("cancelled", "deadline_exceeded")


class WorkerError(RolloutError):
    """No worker can serve. Waiting requests stay in the queue."""

    codes = ("no_worker", "worker_failed")


class ResultError(RolloutError):
    """A result failed validation, or is staler than asked. Its file is kept."""

    codes = ("invalid_result", "stale_result")


class CollectTimeoutError(RolloutError, TimeoutError):
    """The wait ran out. The request goes on, and can still be collected."""

    codes = ("timeout",)


class SetupError(RolloutError):
    """The spool, a setting or the installation is unusable."""

    codes = ("bad_setting", "bad_spool", "setup_failed", "superseded")


class DiskError(SetupError, OSError):
    """The spool's filesystem refused a call, as when it is full. `errno` is the call's own."""

    @staticmethod
    def of(error: OSError, root: str) -> "DiskError":
        kind = _DeniedError if isinstance(error, PermissionError) else DiskError
        made = kind(f"cannot use the spool {root}: {error}", "bad_spool")
        made.errno = error.errno
        return made

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, vars(self) | {"errno": self.errno}


class _DeniedError(DiskError, PermissionError):
    pass


def error_for(
    code: str, message: str, detail: str | None = None, request_id: str | None = None
) -> RolloutError:
    """Rebuild an error from a record. A code from a newer release gets the base class."""
    kind = next((k for k in RolloutError.__subclasses__() if code in k.codes), RolloutError)
    return kind(message, code, detail=detail, request_id=request_id)


def describe(error: BaseException) -> str:
    if isinstance(error, RolloutError):
        return error.message
    return f"{type(error).__name__}: {error}"


def traceback_tail(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))[-4000:]


def printable(text: str) -> str:
    """Spell out control characters, so that text from users cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
