"""Tells a bad prompt from a bad set-up: a harmless prompt is sent with the same options."""

from typing import Any, Generic

from rollout_client.core.deadline import Deadline
from rollout_client.core.durable import DurableRequest, DurableRequests, L
from rollout_spool.errors import EngineError, RequestError, RolloutError
from rollout_spool.records.result import Result

GREETING = [{"role": "user", "content": "Hi"}]

_OF_A_PROMPT = ("prompts", "images", "completions", "part", "session")
_OF_A_CHAT = ("tools", "chat_template_kwargs")


class Probe(Generic[L]):
    """`unit` is what its owner calls a prompt, and `advice` ends the message of a timeout."""

    def __init__(self, requests: DurableRequests[L], unit: str, advice: str) -> None:
        self._requests, self._unit, self._advice = requests, unit, advice
        self._passed: set[bool] = set()  # with a chat, with a text, or with both
        self._sent: DurableRequest[L] | None = None  # it outlasts a wait that times out

    def confirm(
        self,
        error: RolloutError,
        label: L,
        fields: dict[str, Any],
        deadline: Deadline,
        *,
        chat: bool,
    ) -> Result | None:
        """Raises what is wrong, unless `error` is its prompt's own fault. Returns any new proof."""
        if not isinstance(error, RequestError | EngineError):
            raise error
        # Options that were accepted once always are, but an engine or its weights can go bad.
        if isinstance(error, EngineError) or chat not in self._passed:
            return self.run(label, fields, deadline, chat=chat)
        return None

    def run(self, label: L, fields: dict[str, Any], deadline: Deadline, *, chat: bool) -> Result:
        """Raises unless the harmless prompt is served."""
        requests = self._requests
        if self._sent is None or self._sent.request_id not in requests.under_way:
            requests.sweep(lambda other: other.work == label.work)  # an old answer proves nothing
            self._sent = requests.start(label, _harmless(fields, chat))
        requests.wait_for(sent := self._sent, deadline, self._advice)
        try:
            result = sent.result()
        except (RequestError, EngineError) as error:
            error.message = (
                f"no {self._unit} can be served with these options and weights, since a test "
                f"prompt fails too: {error.message}"
            )
            raise
        finally:
            requests.release([sent])
        self._passed.add(chat)
        return result


def _harmless(fields: dict[str, Any], chat: bool) -> dict[str, Any]:
    dropped = _OF_A_PROMPT if chat else _OF_A_PROMPT + _OF_A_CHAT
    return {name: value for name, value in fields.items() if name not in dropped} | {
        "prompts": [GREETING if chat else "Hi"],
        "max_tokens": max(1, fields.get("min_tokens") or 0),
    }
