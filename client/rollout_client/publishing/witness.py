"""The trainer's own logprobs for a short probe, which a worker must reproduce after loading."""

from typing import Any

import torch
from transformers import ProcessorMixin

from rollout_client.publishing.tensors import dtype_name
from rollout_spool.errors import WeightsError
from rollout_spool.manifest import Witness

# Ordinary text, where rounding matters least, with words, digits and code in it.
_PROBE = (
    "A train covers 120 km in 1.5 hours, so its speed is 80 km/h. In Python: `print(120 / 1.5)`"
)
_LENGTH = 32


def record_witness(model: Any, tokenizer: Any, cast_to: torch.dtype | None) -> Witness:
    if tokenizer is None:  # an adapter may come without one
        token_ids = list(range(min(100, model.config.get_text_config().vocab_size)))[-_LENGTH:]
    else:
        for_text = tokenizer.tokenizer if isinstance(tokenizer, ProcessorMixin) else tokenizer
        token_ids = for_text.encode(_PROBE)[:_LENGTH]
    ids = torch.tensor([token_ids], device=model.device)
    dtypes = {dtype_name(p.dtype) for p in model.parameters() if p.is_floating_point()}
    dtypes.add(dtype_name(cast_to or model.dtype))
    if ids.is_cuda:
        dtypes.add("float16")  # float32 on a GPU may be TF32, which has float16's precision

    def note_dtype(_module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        """Under mixed precision, the blocks and the head compute in other dtypes than they hold."""
        dtypes.update(dtype_name(tensor.dtype) for tensor in (*inputs[:1], output))

    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), model.get_output_embeddings().register_forward_hook(note_dtype):
            logits = model.eval()(input_ids=ids, use_cache=False).logits[0, :-1]
    finally:
        for module, training in modes.items():
            module.training = training
    logprobs = logits.float().log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    if not logprobs.isfinite().all():
        raise WeightsError("the model's logprobs are not finite, so it was not published")
    return Witness(token_ids, logprobs.tolist(), sorted(dtypes))
