"""A multi-turn rollout, kept as token ids: what the model wrote is never tokenized again."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rollout_spool.errors import RequestError
from rollout_spool.result import Result

_MARK = "THE-MODELS-OWN-WORDS"


@dataclass
class Episode:
    """Send `token_ids` as the next prompt. `mask` and `logprobs` are 0 where it was not sampled."""

    token_ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def add_sample(self, result: Result, prompt: int = 0, sample: int = 0) -> None:
        """Append what the model wrote. An empty episode first takes the result's prompt."""
        if not self.token_ids:
            self.add_tokens(result.prompt_token_ids[prompt])
        if result.prompt_token_ids[prompt] != self.token_ids:
            raise RequestError(f"prompt {prompt} of that result is not this episode's tokens")
        self.token_ids += result.completions[prompt][sample]
        self.logprobs += result.logprobs[prompt][sample]
        self.mask += [1] * len(result.completions[prompt][sample])

    def add_tokens(self, token_ids: Iterable[int]) -> None:
        """Append tokens that the model did not write."""
        self.token_ids += map(int, token_ids)
        added = len(self.token_ids) - len(self.mask)
        self.mask += [0] * added
        self.logprobs += [0.0] * added

    def add_messages(self, tokenizer: Any, messages: list[dict[str, Any]], **template: Any) -> None:
        """End the model's turn, append these messages, and open its next, by the chat template."""
        stand_in = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        text = tokenizer.apply_chat_template(
            stand_in + messages, tokenize=False, add_generation_prompt=True, **template
        )
        _, found, rest = text.partition(_MARK)
        if not found:
            raise RequestError("this chat template drops earlier turns; use add_tokens")
        token_ids = tokenizer.encode(rest, add_special_tokens=False)
        ended_by_model = self.mask[-1:] == [1] and self.token_ids[-1:] == token_ids[:1]
        self.add_tokens(token_ids[1:] if ended_by_model else token_ids)
