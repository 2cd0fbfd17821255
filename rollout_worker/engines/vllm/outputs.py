"""What vLLM's engine core has drawn, step by step, as our samples.

The public way to watch a request builds several objects for each token, which is a seventh of a
small model's step. So the core's outputs are taken before they reach vLLM's output processor. Their
fields are private to vLLM, and `surface.py` checks them.
"""

import math
from dataclasses import replace
from typing import Any

from rollout_spool.errors import EngineError, RequestError, RolloutError
from rollout_worker.engines.base import Sample, Sequence, empty_sample
from rollout_worker.engines.vllm import releases


class CoreOutputs:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._taken: list[tuple[Any, Any]] = []
        process = llm.output_processor.process_outputs

        def take(outputs: list[Any], *arguments: Any, **options: Any) -> Any:
            self._taken += zip(outputs, releases.logprobs_of(outputs, options), strict=True)
            return process(outputs if llm.log_stats else [], *arguments, **options)

        llm.output_processor.process_outputs = take

    def step(self) -> list[tuple[Any, Any]]:
        """Each output, with its logprobs. vLLM keeps a request's record until it is aborted."""
        self._llm.step()
        taken, self._taken = self._taken, []
        return taken


class RunningSequence:
    """A sequence, and what vLLM has drawn or scored for it so far."""

    def __init__(self, sequence: Sequence, request_id: str) -> None:
        self.sequence, self.request_id = sequence, request_id
        self.sample = empty_sample(sequence)

    def take(self, output: Any, logprobs: Any) -> Sample | None:
        """Add one step's output. Returns the sample if that ends it."""
        sequence, reason = self.sequence, output.finish_reason
        if reason is not None and (reason := str(reason)) not in ("stop", "length"):
            return Sample(sequence.id, [], [], "stop", error=self._error(reason))
        if sequence.score_from is not None:
            if output.new_prompt_logprobs_tensors is not None:
                self._add_scores(*output.new_prompt_logprobs_tensors[:2])
            if reason and self.sample.token_ids != sequence.prompt[sequence.score_from :]:
                raise RuntimeError("vLLM's logprobs do not line up with the tokens to score")
        elif output.new_token_ids and self._add_tokens(output, logprobs):
            reason = "stop"
        return replace(self.sample, finish_reason=reason) if reason else None

    def _add_tokens(self, output: Any, rows: Any) -> bool:
        """With drafts there may be several. Returns True if one ends a stop string, and so is last.

        A row of logprobs lists its own token, then the likeliest in order.
        """
        sample, find_stop, drawn = self.sample, self.sequence.find_stop, output.new_token_ids
        ids, logprobs = rows.logprob_token_ids, rows.logprobs
        if len(ids) != len(drawn):
            raise RuntimeError(f"vLLM drew {len(drawn)} tokens, with {len(ids)} rows of logprobs")
        count, stopped = 0, False
        while count < len(drawn) and not stopped:
            if ids.item(count, 0) != drawn[count]:
                raise RuntimeError("vLLM gave a token the logprob of another")
            sample.token_ids.append(drawn[count])
            sample.logprobs.append(logprobs.item(count, 0))
            count, stopped = count + 1, bool(find_stop and find_stop(sample.token_ids))
        if sample.top is not None:
            sample.top += self._likeliest(ids[:count], logprobs[:count])
        if sample.kept_ids is not None:
            kept = output.new_sampling_mask.to_nested_list() if output.new_sampling_mask else []
            if len(kept) != len(drawn):
                raise RuntimeError("vLLM drew a token without its kept ids")
            sample.kept_ids += kept[:count]
        return stopped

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
