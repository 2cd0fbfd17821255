"""Prompts to token ids and samples to text, by the same rules for every engine."""

import hashlib
import os
from typing import Any, cast

import msgspec
from transformers import AutoTokenizer

from rollout_spool import chat
from rollout_spool.errors import WeightsError
from rollout_spool.request import Prompt
from rollout_spool.weights import tokenizer_files


class Tokenizer:
    """`encode` and `decode` may run on two threads at once. Tokenizing releases the GIL."""

    def __init__(self, folder: str, trust_remote_code: bool) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
        eos = self._tokenizer.eos_token_id
        self.eos_ids: frozenset[int] = frozenset([] if eos is None else [eos])
        self._size = len(self._tokenizer)
        vocabulary = msgspec.json.encode([self._tokenizer.get_vocab(), eos], order="sorted")
        self.vocabulary_id = hashlib.sha256(vocabulary).hexdigest()
        # The first call clears any truncation saved in tokenizer.json. That write must not meet
        # a `decode` on another thread.
        self._tokenizer.encode("a")

    def encode(self, prompt: Prompt, template: dict[str, Any]) -> list[int]:
        if isinstance(prompt, str):
            return self._encode_text(prompt)
        if isinstance(prompt[0], int):
            return cast(list[int], prompt)
        text = chat.render(self._tokenizer, cast(list[chat.Message], prompt), template)
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _encode_text(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text)
        bos = self._tokenizer.bos_token_id
        if ids[:2] == [bos, bos]:  # the text brought its own, and the tokenizer may have added one
            own: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
            return own if own[:1] == [bos] else ids
        return ids

    def decode(self, token_ids: list[int], special_tokens: bool) -> str:
        known = [token for token in token_ids if token < self._size]  # heads have spare rows
        return str(
            self._tokenizer.decode(
                known, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
            )
        )


_last: dict[str, Tokenizer] = {}


def load_tokenizer(folder: str, model_type: str, trust_remote_code: bool) -> Tokenizer:
    """Building a tokenizer is slower than a small swap, so the last one is reused if equal."""
    paths = tokenizer_files(folder)
    if not paths:  # transformers would build an empty one
        raise WeightsError(f"{folder} has no tokenizer files; call tokenizer.save_pretrained on it")
    state = hashlib.sha256(model_type.encode())
    for path in paths:
        with open(path, "rb") as file:
            state.update(os.path.basename(path).encode() + file.read())
    key = state.hexdigest()
    if key not in _last:
        tokenizer = Tokenizer(folder, trust_remote_code)
        _last.clear()
        _last[key] = tokenizer
    return _last[key]
