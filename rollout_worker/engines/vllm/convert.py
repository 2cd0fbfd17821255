"""Our sequences as vLLM's sampling parameters, and its record of a request as our samples."""

import math
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from rollout_spool.errors import EngineError, RequestError, RolloutError
from rollout_spool.result import FinishReason
from rollout_worker.engines.base import Sample, Sequence

RETURN_KEPT_IDS = "return_kept_ids"  # the key in `extra_args` that `kept_ids.py` looks for


def sampling_params(sequence: Sequence) -> Any:
    options = sequence.sampling
    common = {
        "ignore_eos": True,  # vLLM's own EOS ids are those of the first checkpoint it saw
        "flat_logprobs": True,
        "detokenize": False,
        "output_kind": RequestOutputKind.FINAL_ONLY,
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
        extra_args={RETURN_KEPT_IDS: True} if options.return_kept_ids else None,
        **common,
    )


class RunningSequence:
    """A sequence, and what vLLM has drawn for it so far.

    This reads the `RequestState` in vLLM's output processor, which is private. The public way to
    watch a request builds an output object for each token, and can't be turned on halfway.
    """

    def __init__(self, sequence: Sequence, llm: Any, request_id: str) -> None:
        self.sequence, self.request_id = sequence, request_id
        self._state = llm.output_processor.request_states[request_id]
        self.token_ids: list[int] = self._state.detokenizer.output_token_ids  # vLLM appends to it
        self._searched = 0

    def completed_stop_string(self) -> bool:
        """Call after each step, which draws at most one token."""
        searched, self._searched = self._searched, len(self.token_ids)
        if self._searched > searched + 1:
            raise RuntimeError("vLLM drew several tokens for one sequence in one step")
        find_stop = self.sequence.find_stop
        return bool(self._searched > searched and find_stop and find_stop(self.token_ids))

    def finished(self, reason: Any) -> Sample:
        if reason in ("stop", "length"):
            return self.sample(reason)
        options = self.sequence.sampling
        error: RolloutError = EngineError(f"vLLM ended a sample with {reason!r}")
        if options.json_schema is not None or options.regex is not None:
            name = "json_schema" if options.regex is None else "regex"
            error = RequestError(
                f"vLLM could not compile this `{name}`, or found no token that fits it; "
                "the worker's log has vLLM's message"
            )
        return Sample(self.sequence.id, [], [], "stop", error=error)

    def sample(self, reason: FinishReason = "length", start: int = 0) -> Sample:
        """The tokens from `start` on, at a cost that depends on them alone."""
        sequence, logprobs = self.sequence, self._state.logprobs_processor
        if sequence.score_from is None:
            token_ids, flat = self.token_ids[start:], logprobs.logprobs
        else:
            start += sequence.score_from
            token_ids, flat = sequence.prompt[start:], logprobs.prompt_logprobs
        positions = flat.start_indices[start:]
        # Each position lists its own token, then the likeliest in order.
        if [flat.token_ids[at] for at in positions] != token_ids:
            raise RuntimeError("vLLM's logprobs do not line up with its tokens")
        sample = Sample(sequence.id, token_ids, [flat.logprobs[at] for at in positions], reason)
        if top := sequence.sampling.top_logprobs:
            ends = flat.end_indices[start:]
            sample.top = [
                [
                    (flat.token_ids[at], flat.logprobs[at])
                    for at in range(first + 1, min(first + 1 + top, end))
                    if flat.logprobs[at] > -math.inf
                ]
                for first, end in zip(positions, ends, strict=True)
            ]
        if sequence.sampling.return_kept_ids:
            masks = self._state.sampling_mask_chunks  # one for each token
            if len(masks) != len(self.token_ids):
                raise RuntimeError("vLLM's kept ids do not line up with its tokens")
            sample.kept_ids = [mask.token_ids.tolist() for mask in masks[start:]]
        return sample
