"""Random Qwen3 checkpoints, built here so that nothing is downloaded."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

# The shape of Qwen3-0.6B, but with a head of its own, which a swap then has to replace too.
_FULL = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_SMALL = {
    "vocab_size": 20_480,  # the benchmarks draw their prompts from the first 20,000 ids
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_LOGIT_SPREAD = 0.64  # wide enough that two seeds differ by far more than bfloat16 rounds


def build(folder: Path, seed: int, *, small: bool) -> Path:
    shape = _SMALL if small else _FULL
    config = Qwen3Config(
        **shape,
        initializer_range=_LOGIT_SPREAD / shape["hidden_size"] ** 0.5,
        max_position_embeddings=2048,
        tie_word_embeddings=False,
        eos_token_id=0,
    )
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    _tokenizer(config.vocab_size).save_pretrained(folder)
    return folder


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """It encodes text as bytes, and can decode any id that the model draws."""
    tokens = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"t{number}" for number in range(len(tokens), size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")
