"""TRL's trainers that sample a batch and then train on it.

TRL syncs weights and corrects for the sampler only when `use_vllm` is on, and then builds an engine
of its own. So a trainer is built with that off, and then given a stand-in for `vllm_generation`.
"""

import copy
import hashlib
import time
from functools import partial
from typing import Any

import trl

from rollout_client.client import Path, RolloutClient
from rollout_client.publishing.publisher import PublishOptions
from rollout_client.trl.link import SpoolLink, log_times, placeholder_ban, request_times
from rollout_client.trl.sharding import check_sharding, once_for_each_replica
from rollout_spool.errors import RequestError, SetupError
from rollout_spool.records.request import TO_THE_CONTEXTS_END

_RESHAPING = "return_kept_ids", "presence_penalty", "frequency_penalty", "logit_bias", "min_tokens"
_NO_KEPT_IDS = (
    "with top_p, top_k or min_p, vllm_importance_sampling_correction needs the tokens that each "
    "was drawn from. Set top_p=1.0, top_k=0 and min_p=None, or set "
    "vllm_importance_sampling_correction=False, or use another worker"
)


class _ThroughSpool:
    """Goes before one of TRL's trainers among the bases of a class."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *positional: Any,
        spool: Path | RolloutClient,
        publish: PublishOptions | None = None,
        **keywords: Any,
    ) -> None:
        link = SpoolLink(spool, publish)
        check_sharding(args)
        if args is not None:  # TRL's defaults need nothing that a worker could lack
            _check_config(args, link)
            args = copy.copy(args)
            args.use_vllm = False
        super().__init__(model, reward_funcs, args, *positional, **keywords)  # type: ignore[call-arg]
        self.vllm_generation = _SpoolGeneration(self, link)
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "server", -1

    # TRL publishes when the step changes. But the weights also change within a step: when a
    # checkpoint or the best model is loaded, or an optimizer swaps in its averages to evaluate.

    def train(self, *positional: Any, **keywords: Any) -> Any:
        self._last_loaded_step = -1
        return super().train(*positional, **keywords)  # type: ignore[misc]

    def evaluation_loop(self, *positional: Any, **keywords: Any) -> Any:
        self._last_loaded_step = -1
        try:
            return super().evaluation_loop(*positional, **keywords)  # type: ignore[misc]
        finally:
            self._last_loaded_step = -1


class GRPOTrainer(_ThroughSpool, trl.GRPOTrainer):  # type: ignore[misc,name-defined]
    """Takes TRL's arguments, and `spool`: a folder or a client. `publish` has options for it."""


class RLOOTrainer(_ThroughSpool, trl.RLOOTrainer):  # type: ignore[misc,name-defined]
    """Takes TRL's arguments, with `spool` and `publish` as `GRPOTrainer` does."""


class DistillationTrainer(_ThroughSpool, trl.DistillationTrainer):  # type: ignore[misc,name-defined]
    """The student samples through the spool. The teacher stays in the trainer's process."""

    def __init__(
        self,
        model: Any,
        teacher_model: Any = None,
        args: Any = None,
        *positional: Any,
        spool: Path | RolloutClient,
        publish: PublishOptions | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(
            model, teacher_model, args, *positional, spool=spool, publish=publish, **keywords
        )


class _SpoolGeneration:
    def __init__(self, trainer: Any, link: SpoolLink) -> None:
        self._trainer = trainer
        self._link = link
        self._options: dict[str, Any] = {"stop_token_ids": list(trainer.eos_token_ids)}
        self._options |= _sampling_options(trainer.args)
        self._weights = ""
        self._calls = 0

    def sync_weights(self) -> None:
        self._weights = self._link.publish(self._trainer)

    def sleep(self) -> None:
        """TRL frees a colocated engine's memory after each rollout. Workers stay awake."""

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        """TRL calls this on every rank, with that rank's prompts, each repeated for its group."""
        return once_for_each_replica(self._trainer, prompts, partial(self._draw, prompts, images))

    def _draw(self, prompts: list[list[int]], images: Any) -> tuple[Any, ...]:
        if not prompts:
            return [], [], [], None, [] if self._options["return_kept_ids"] else None
        trainer = self._trainer
        self._calls += 1
        key = trainer.args.seed, trainer.accelerator.process_index, trainer.state.global_step
        seed = int(hashlib.sha256(repr((*key, self._calls)).encode()).hexdigest()[:13], 16)
        options: dict[str, Any] = {"seed": seed} | self._options
        if images and any(images):
            options["images"] = [row or [] for row in images]
        if "images" in options or getattr(trainer, "tools", None):  # a tool may return an image
            options |= placeholder_ban(trainer.model, options.get("logit_bias"))
        began = time.monotonic()
        try:
            result = self._link.client.generate(prompts, weights_dir=self._weights, **options)
        except RequestError as error:
            if error.code == "unsupported":  # from a worker that started after the first check
                _check_config(trainer.args, self._link)
            raise
        log_times(trainer, request_times(result, time.monotonic() - began))
        is_raw = result.logprob_convention == "raw"
        if is_raw and _corrects(trainer.args) and _reshapes(self._options):
            raise SetupError(
                "vllm_importance_sampling_correction needs logprobs after temperature, penalties "
                'and filters, and this worker has logprobs="raw"'
            )
        logprobs = [[[logprob] for logprob in row[0]] for row in result.logprobs]
        kept = [row[0] for row in result.kept_token_ids] if result.kept_token_ids else None
        return prompts, [row[0] for row in result.completions], logprobs, None, kept


def _corrects(args: Any) -> bool:
    """Whether the loss uses the sampler's logprobs. Only GRPO's can."""
    return bool(getattr(args, "vllm_importance_sampling_correction", False))


def _reshapes(options: dict[str, Any]) -> bool:
    """Whether tokens are drawn from another distribution than the model's own."""
    return (
        options["temperature"] not in (0, 1)
        or options["repetition_penalty"] not in (None, 1)
        or any(map(options.get, _RESHAPING))
    )


def _check_config(args: Any, link: SpoolLink) -> None:
    """Refuse what cannot train, before a model is loaded."""
    is_vespo = _corrects(args) and args.loss_type == "vespo"
    if is_vespo and "token" not in args.vllm_importance_sampling_mode:
        raise SetupError("the vespo loss needs a token-level vllm_importance_sampling_mode")
    options = _sampling_options(args)
    needs = {
        "return_kept_ids": _NO_KEPT_IDS,
        "regex": "vllm_structured_outputs_regex needs a worker that has grammars",
        "json_schema": "a json_schema in generation_kwargs needs a worker that has grammars",
    }
    link.require({name: advice for name, advice in needs.items() if options.get(name)})


def _sampling_options(args: Any) -> dict[str, Any]:
    options = {
        "max_tokens": args.max_completion_length or TO_THE_CONTEXTS_END,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": max(args.top_k or 0, 0),
        "min_p": args.min_p or 0.0,
        "repetition_penalty": args.repetition_penalty,
        "regex": args.vllm_structured_outputs_regex,
        "return_text": False,
        **(args.generation_kwargs or {}),
    }
    # The sampler's logprobs are over the tokens that it kept. Without that set, TRL's are over the
    # whole vocabulary, and every importance ratio is biased.
    filtered = options["top_p"] < 1 or (options["top_k"] or 0) > 0 or options["min_p"]
    correcting = _corrects(args) and options["temperature"]
    if correcting and (options["regex"] or options.get("json_schema")) and not filtered:
        raise SetupError(
            "with a regex or a json_schema, also set top_k, or set "
            "vllm_importance_sampling_correction=False"
        )
    return options | {"return_kept_ids": bool(filtered and correcting)}
