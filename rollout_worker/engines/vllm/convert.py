"""Our sequences as vLLM's sampling parameters, and its outputs as our samples."""

import math
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from rollout_worker.engines.base import Sample, Sequence


def sampling_params(sequence: Sequence) -> Any:
    options = sequence.sampling
    # Stop strings are found by our rule, for which we must see each token as it comes.
    kind = RequestOutputKind.CUMULATIVE if sequence.find_stop else RequestOutputKind.FINAL_ONLY
    common = {
        "ignore_eos": True,  # vLLM's own EOS ids are those of the first checkpoint it saw
        "flat_logprobs": True,
        "detokenize": False,
        "output_kind": kind,
        "skip_clone": True,
    }
    if sequence.score_from is not None:
        top = options.top_logprobs
        return SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=top, **common)
    grammar = None
    if options.json_schema is not None or options.regex is not None:
        grammar = StructuredOutputsParams(json=options.json_schema, regex=options.regex)
    return SamplingParams(
        max_tokens=sequence.max_tokens,
        min_tokens=min(options.min_tokens, sequence.max_tokens),
        seed=sequence.seed,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        min_p=options.min_p,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias or None,
        stop_token_ids=sorted(sequence.stop_ids),
        structured_outputs=grammar,
        logprobs=options.top_logprobs,
        **common,
    )


def stop_string_end(output: Any, sequence: Sequence, checked: int) -> int | None:
    """How many tokens the sample has, if one after the first `checked` completed a stop string."""
    token_ids = output.outputs[0].token_ids
    for end in range(checked + 1, len(token_ids) + 1) if sequence.find_stop else ():
        if sequence.find_stop and sequence.find_stop(list(token_ids[:end])):
            return end
    return None


def read_output(output: Any, sequence: Sequence, stopped_at: int | None) -> Sample:
    completion = output.outputs[0]
    reason: Any = "stop" if stopped_at else completion.finish_reason
    if reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a sequence with {reason!r}")
    if sequence.score_from is None:
        token_ids, flat = list(completion.token_ids[:stopped_at]), completion.logprobs
    else:
        token_ids, flat = sequence.prompt[sequence.score_from :], output.prompt_logprobs
    starts = flat.start_indices[sequence.score_from : stopped_at]
    # Each position lists its own token, then the likeliest in order.
    if [flat.token_ids[start] for start in starts] != token_ids:
        raise RuntimeError("vLLM's logprobs do not line up with its tokens")
    sample = Sample(sequence.id, token_ids, [flat.logprobs[start] for start in starts], reason)
    if top := sequence.sampling.top_logprobs:
        sample.top = [
            [
                (flat.token_ids[at], flat.logprobs[at])
                for at in range(start + 1, start + 1 + top)
                if flat.logprobs[at] > -math.inf
            ]
            for start in starts
        ]
    if sequence.sampling.return_kept_ids:
        sample.kept_ids = completion.sampling_mask.token_ids[:stopped_at]
    return sample
