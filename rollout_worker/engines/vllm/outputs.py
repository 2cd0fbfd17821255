"""What vLLM's engine core has drawn, step by step, as our samples.

The public way to watch a request builds several objects for each token, which is a seventh of a
small model's step. So the core's outputs are taken before they reach vLLM's output processor. Their
fields are private to vLLM, and tests/worker/vllm_surface.py checks them.
"""

import math
from dataclasses import replace
from typing import Any

from rollout_spool.errors import EngineError, RequestError, RolloutError
from rollout_worker.engines.base import Sample, Sequence, empty_sample


class CoreOutputs:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._taken: list[Any] = []
        process = llm.output_processor.process_outputs

        def take(outputs: list[Any], *arguments: Any, **options: Any) -> Any:
            self._taken += outputs
            return process(outputs if llm.log_stats else [], *arguments, **options)

        llm.output_processor.process_outputs = take

    def step(self) -> list[Any]:
        """vLLM keeps a record of each request, finished or not, until it is aborted."""
        self._llm.step()
        taken, self._taken = self._taken, []
        return taken


class RunningSequence:
    """A sequence, and what vLLM has drawn or scored for it so far."""

    def __init__(self, sequence: Sequence, request_id: str) -> None:
        self.sequence, self.request_id = sequence, request_id
        self.sample = empty_sample(sequence)

    def take(self, output: Any) -> Sample | None:
        """Add one step's output. Returns the sample if that ends it."""
        sequence, reason = self.sequence, output.finish_reason
        if reason is not None and (reason := str(reason)) not in ("stop", "length"):
            return Sample(sequence.id, [], [], "stop", error=self._error(reason))
        if sequence.score_from is not None:
            if output.new_prompt_logprobs_tensors is not None:
                self._add_scores(*output.new_prompt_logprobs_tensors[:2])
            if reason and self.sample.token_ids != sequence.prompt[sequence.score_from :]:
                raise RuntimeError("vLLM's logprobs do not line up with the tokens to score")
        elif output.new_token_ids:
            self._add_token(output)
            if sequence.find_stop and sequence.find_stop(self.sample.token_ids):
                reason = "stop"
        return replace(self.sample, finish_reason=reason) if reason else None

    def _add_token(self, output: Any) -> None:
        """A row of logprobs lists its own token, then the likeliest in order."""
        ids, logprobs, _, _ = output.new_logprobs
        token_id = ids.item(0)
        if output.new_token_ids != [token_id]:
            raise RuntimeError("vLLM drew several tokens in one step, or gave another's logprob")
        self.sample.token_ids.append(token_id)
        self.sample.logprobs.append(logprobs.item(0))
        if self.sample.top is not None:
            self.sample.top += self._likeliest(ids, logprobs)
        if self.sample.kept_ids is not None:
            if output.new_sampling_mask is None:
                raise RuntimeError("vLLM drew a token without its kept ids")
            self.sample.kept_ids.append(output.new_sampling_mask.token_ids.tolist())

    def _add_scores(self, ids: Any, logprobs: Any) -> None:
        """There is a row for each of the prompt's tokens but the first."""
        assert self.sequence.score_from
        first = self.sequence.score_from - 1
        self.sample.token_ids += ids[first:, 0].tolist()
        self.sample.logprobs += logprobs[first:, 0].tolist()
        if self.sample.top is not None:
            self.sample.top += self._likeliest(ids[first:], logprobs[first:])

    def _likeliest(self, ids: Any, logprobs: Any) -> list[list[tuple[int, float]]]:
        columns = slice(1, 1 + self.sequence.sampling.top_logprobs)
        rows = zip(ids[:, columns].tolist(), logprobs[:, columns].tolist(), strict=True)
        return [[pair for pair in zip(*row, strict=True) if pair[1] > -math.inf] for row in rows]

    def _error(self, reason: str) -> RolloutError:
        options = self.sequence.sampling
        if options.json_schema is None and options.regex is None:
            return EngineError(f"vLLM ended a sample with {reason!r}")
        name = "json_schema" if options.regex is None else "regex"
        return RequestError(
            f"vLLM could not compile this `{name}`, or found no token that fits it; "
            "the worker's log has vLLM's message"
        )
