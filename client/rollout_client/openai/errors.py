"""Failures, in OpenAI's form."""

from typing import Any

from rollout_spool.errors import RequestError, RolloutError, WorkerError


class HttpError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param

    @staticmethod
    def of(error: RolloutError) -> "HttpError":
        """A worker's traceback is left out: the caller may be code that a model wrote."""
        if error.code == "prompt_too_long":  # agent frameworks look for these words
            message = f"This model's maximum context length is exceeded: {error.message}"
            return HttpError(400, "context_length_exceeded", message)
        if isinstance(error, RequestError):
            return HttpError(400, error.code, error.message)
        return HttpError(503 if isinstance(error, WorkerError) else 500, error.code, error.message)

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        fields = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}


def unsupported(param: str, why: str = "is not supported") -> HttpError:
    return HttpError(400, "unsupported_parameter", f"`{param[:80]}` {why}", param[:80])
