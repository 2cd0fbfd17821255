"""TRL's `GRPOTrainer`, generating through a spool.

TRL syncs weights and corrects for the sampler only when `use_vllm` is on, and then builds an engine
of its own. So it is built with that off, and afterwards given a stand-in for `vllm_generation`.
That is private to TRL, hence the bound on its version.
"""

import copy
import hashlib
from typing import Any

import trl
from accelerate.utils import broadcast_object_list

from rollout_client.client import Path, RolloutClient
from rollout_client.publishing import live
from rollout_client.publishing.publisher import PublishOptions
from rollout_spool.errors import RequestError, SetupError

__all__ = ["GRPOTrainer"]

_TESTED = "1.20."


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc,name-defined]
    """Takes TRL's arguments, and `spool`: a folder or a client. `publish` has options for it."""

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
        if not trl.__version__.startswith(_TESTED):
            raise SetupError(
                f"this trainer needs trl {_TESTED}x, and {trl.__version__} is installed"
            )
        if args is not None:
            args = copy.copy(args)
            args.use_vllm = False
        super().__init__(model, reward_funcs, args, *positional, **keywords)
        correcting = self.vllm_importance_sampling_correction
        if (
            correcting
            and self.loss_type == "vespo"
            and "token" not in self.vllm_importance_sampling_mode
        ):
            raise SetupError("the vespo loss needs a token-level vllm_importance_sampling_mode")
        client = spool if isinstance(spool, RolloutClient) else RolloutClient(spool)
        self.vllm_generation = _SpoolGeneration(self, client, publish or {})
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "server", -1


class _SpoolGeneration:
    def __init__(self, trainer: Any, client: RolloutClient, publish: PublishOptions) -> None:
        self._trainer = trainer
        self._client = client
        self._publish = publish
        self._options = _sampling_options(trainer)
        self._weights = ""
        self._calls = 0

    def sync_weights(self) -> None:
        trainer, published = self._trainer, [""]
        model = live.unwrap(trainer.model)
        if trainer.accelerator.is_main_process or live.is_sharded(model):
            weights = self._client.publish(model, trainer._tokenizer, **self._publish)
            published = [weights.path.removeprefix(self._client._spool.root)]
        # Ranks on other hosts may have the spool at another path.
        self._weights = self._client._spool.root + broadcast_object_list(published)[0]

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        """Each rank asks for its own rows. They come already repeated, so each gets one sample."""
        if images and any(images):
            raise RequestError(
                "the spool serves text only, and this batch has images", "unsupported"
            )
        if not prompts:
            return [], [], [], None, [] if self._options["return_kept_ids"] else None
        trainer = self._trainer
        self._calls += 1
        key = trainer.args.seed, trainer.accelerator.process_index, trainer.state.global_step
        seed = int(hashlib.sha256(repr((*key, self._calls)).encode()).hexdigest()[:13], 16)
        options: dict[str, Any] = {"seed": seed} | self._options
        result = self._client.generate(prompts, weights_dir=self._weights, **options)
        logprobs = [[[logprob] for logprob in row[0]] for row in result.logprobs]
        kept = [row[0] for row in result.kept_token_ids] if result.kept_token_ids else None
        return prompts, [row[0] for row in result.completions], logprobs, None, kept


def _sampling_options(trainer: Any) -> dict[str, Any]:
    options = {
        "max_tokens": trainer.max_completion_length or 2**31 - 1,
        "temperature": trainer.temperature,
        "top_p": trainer.top_p,
        "top_k": max(trainer.top_k or 0, 0),
        "min_p": trainer.min_p or 0.0,
        "repetition_penalty": trainer.repetition_penalty,
        "stop_token_ids": list(trainer.eos_token_ids),
        "regex": trainer.args.vllm_structured_outputs_regex,
        "return_text": False,
        **(trainer.args.generation_kwargs or {}),
    }
    # The sampler's logprobs are over the tokens that it kept. Without that set, TRL's are over the
    # whole vocabulary, and every importance ratio is biased.
    filtered = options["top_p"] < 1 or options["top_k"] or options["min_p"]
    correcting = trainer.vllm_importance_sampling_correction and options["temperature"]
    if correcting and options["regex"] and not filtered:
        raise SetupError("with a regex, the importance correction needs top_k; or turn it off")
    return options | {"return_kept_ids": bool(filtered and correcting)}
