"""Our sequences as vLLM's sampling parameters, and its outputs as our samples."""

from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from rollout_worker.engines.base import Sample, Sequence


def sampling_params(sequence: Sequence) -> Any:
    common = {
        "ignore_eos": True,  # vLLM's own EOS ids are those of the first checkpoint it saw
        "flat_logprobs": True,
        "detokenize": False,
        "output_kind": RequestOutputKind.FINAL_ONLY,
        "skip_clone": True,
    }
    if sequence.score_from is not None:
        return SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, **common)
    return SamplingParams(
        max_tokens=sequence.max_tokens,
        seed=sequence.seed,
        temperature=sequence.sampling.temperature,
        top_p=sequence.sampling.top_p,
        stop_token_ids=sorted(sequence.stop_ids),
        logprobs=0,
        **common,
    )


def read_output(output: Any, sequence: Sequence) -> Sample:
    completion = output.outputs[0]
    if completion.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a sequence with {completion.finish_reason!r}")
    if sequence.score_from is None:
        token_ids, flat = list(completion.token_ids), completion.logprobs
    else:
        token_ids, flat = sequence.prompt[sequence.score_from :], output.prompt_logprobs
    starts = flat.start_indices[sequence.score_from :]
    # Each position lists its own token first.
    if [flat.token_ids[start] for start in starts] != token_ids:
        raise RuntimeError("vLLM's logprobs do not line up with its tokens")
    logprobs = [flat.logprobs[start] for start in starts]
    return Sample(sequence.id, token_ids, logprobs, completion.finish_reason)
