"""A batch of sequences in one left-padded KV cache, which rows can join and leave."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache


@dataclass
class KvBatch:
    # Built without a config, the cache keeps every position in sliding-window layers too. All
    # layers then have one width, and the model's own mask applies the window.
    cache: Any
    mask: torch.Tensor  # [row, position]: 0 for padding

    @classmethod
    def prefill(cls, model: Any, prompts: list[list[int]]) -> tuple["KvBatch", torch.Tensor]:
        """A new batch, and the logits of each prompt's next token."""
        width = max(map(len, prompts))
        ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        batch = cls(DynamicCache(), torch.tensor(mask, device=model.device))
        return batch, batch._forward(model, ids, (batch.mask.cumsum(1) - 1).clamp(min=0))

    def decode(self, model: Any, tokens: list[int]) -> torch.Tensor:
        """Append a token to each row, and return the logits of the next."""
        positions = self.mask.sum(1, keepdim=True)
        self.mask = pad(self.mask, (0, 1), value=1)
        return self._forward(model, [[token] for token in tokens], positions)

    def _forward(self, model: Any, ids: list[list[int]], positions: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = model(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=self.mask,
            position_ids=positions,
            past_key_values=self.cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits
        return logits[:, -1]

    def keep(self, rows: list[int]) -> None:
        """Keep these rows, which may repeat, and drop the padding that none of them needs."""
        index = torch.tensor(rows, device=self.mask.device)
        width = int(self.mask[index].sum(1).max())
        self.mask = self.mask[index, -width:]
        for layer in self.cache.layers:
            layer.keys = layer.keys[index, :, -width:]
            layer.values = layer.values[index, :, -width:]

    def joined(self, other: "KvBatch") -> "KvBatch":
        width = max(self.mask.shape[1], other.mask.shape[1])

        def stack(*states: torch.Tensor) -> torch.Tensor:
            return torch.cat([pad(s, (0, 0, width - s.shape[2], 0)) for s in states])

        for ours, theirs in zip(self.cache.layers, other.cache.layers, strict=True):
            ours.keys, ours.values = (
                stack(ours.keys, theirs.keys),
                stack(ours.values, theirs.values),
            )
        masks = [pad(mask, (width - mask.shape[1], 0)) for mask in (self.mask, other.mask)]
        return KvBatch(self.cache, torch.cat(masks))
