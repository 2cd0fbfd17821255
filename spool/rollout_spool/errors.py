"""Failures. The class says what a caller can do about one; `code` names the cause."""

import traceback
from typing import ClassVar, Literal

Party = Literal["prompt", "option", "weights", "fleet", "caller"]

_CODES_OF: dict[Party, tuple[str, ...]] = {
    "prompt": (
        *("invalid_prompt", "prompt_too_long", "engine_crashed", "prompt_failed"),
        *("agent_failed", "agent_timeout"),
    ),
    "option": (
        *("invalid_request", "unsupported", "engine_error"),
        *("bad_setting", "setup_failed", "all_failed"),
    ),
    "weights": (
        *("weights_invalid", "weights_not_found", "weights_changed", "load_failed"),
        *("witness_mismatch", "nonfinite_logprob", "stale_result"),
    ),
    "caller": (
        *("cancelled", "deadline_exceeded", "timeout"),
        *("id_conflict", "unknown_request", "superseded"),
    ),
}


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

    @property
    def fault(self) -> Party:
        """Who caused it. Only "prompt" is a reason to give up on a prompt.

        - "prompt": shown to come from this request's own prompts or images.
        - "option": an option or a set-up that would fail with any prompt.
        - "weights": the weights that the request names.
        - "caller": it was cancelled, ran out of time, or used an id wrongly.
        - "fleet": the workers or the spool, and any cause that is not known.
        """
        return next((party for party, codes in _CODES_OF.items() if self.code in codes), "fleet")

    def __str__(self) -> str:
        return printable(f"{self.message}\n\n{self.detail}" if self.detail else self.message)


class RequestError(RolloutError):
    """The request is at fault. Sending it again unchanged will fail again."""

    codes = (
        "invalid_request",
        "invalid_prompt",
        "prompt_too_long",
        "image_unreadable",
        "id_conflict",
        "unsupported",
        "unknown_request",
    )

    def in_prompt(self, name: str) -> "RequestError":
        """The same error, for a caller that knows it to be about the prompt with this name."""
        code = "invalid_prompt" if self.code == "invalid_request" else self.code
        return RequestError(f"{name}: {self.message}", code)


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

    codes = ("engine_error", "engine_crashed", "prompt_failed", "nonfinite_logprob")


class AgentError(RolloutError):
    """Your agent or reward function raised, hung or gave no reward. `detail` has the traceback."""

    codes = ("agent_failed", "agent_timeout", "all_failed")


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
    """Rebuild an error from a record. An unknown code gets the base class."""
    kind = next((k for k in RolloutError.__subclasses__() if code in k.codes), RolloutError)
    return kind(message, code, detail=detail, request_id=request_id)


def describe(error: BaseException) -> str:
    if isinstance(error, RolloutError):
        return error.message
    return f"{type(error).__name__}: {error}"


def traceback_tail(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))[-4000:]


def encodable(text: str) -> str:
    """Spell out lone surrogates, which a path may hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Spell out control characters, so that text from users cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
