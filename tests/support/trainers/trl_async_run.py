"""TRL's asynchronous trainer through a spool, as one process or one rank of several."""

import importlib.util
import json
import os
import sys
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
from datasets import Dataset
from torch.nn.attention.bias import causal_lower_right
from trl import AsyncGRPOConfig
from trl.trainer import async_grpo_trainer as theirs

from rollout_client.trl import AsyncGRPOTrainer


def attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """What FlashAttention computes for segments of [token, head, dimension]."""
    outputs = []
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        q, k, v = (part.transpose(0, 1)[None] for part in (query[a:b], key[c:d], value[c:d]))
        mask = causal_lower_right(int(b - a), int(d - c))
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=softmax_scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def without_a_gpu():
    return mock.patch.multiple(
        theirs,
        _flash_attn=lambda *_: SimpleNamespace(flash_attn_varlen_func=attention),
        get_peak_flops_per_device=lambda *_: None,
    )


def reward(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


class Recording(AsyncGRPOTrainer):
    """Keeps each row that this rank trains on."""

    def compute_loss(self, model, inputs, **options):
        vars(self).setdefault("rows", []).append(inputs["input_ids"][0].tolist())
        return super().compute_loss(model, inputs, **options)


def build(
    spool, model, output, kind=Recording, peft_config=None, publish=None, prompts=8, **config
):
    config = {
        "max_steps": 3,
        "max_completion_length": 6,
        "max_staleness": 0,
        "num_generations": 4,
        "token_budget": 56,
        # At 1e-2, full weights can collapse to one answer, and TRL stops when all groups tie.
        "learning_rate": 1e-2 if peft_config else 2e-3,
        "temperature": 0.7,
        "save_strategy": "no",
    } | config
    args = AsyncGRPOConfig(str(output), use_cpu=True, bf16=False, report_to="none", **config)
    chats = [[{"role": "user", "content": f"Number {n}:"}] for n in range(prompts)]
    options = {"spool": spool, "publish": publish, "peft_config": peft_config}
    model = model if isinstance(model, torch.nn.Module) else str(model)
    return kind(model, reward, args, Dataset.from_dict({"prompt": chats}), **options)


def logs_of(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    from peft import LoraConfig  # only here, since the `trl` extra has no PEFT

    assert not importlib.util.find_spec("vllm")
    spool, model, output, weights, steps = sys.argv[1:]
    lora = LoraConfig(target_modules="all-linear") if weights == "lora" else None
    with without_a_gpu():
        trainer = build(spool, model, output, peft_config=lora, max_steps=int(steps))
        trainer.train()
    with open(f"{output}/rank-{os.environ['RANK']}.json", "w") as file:
        json.dump([logs_of(trainer), trainer.rows], file)
