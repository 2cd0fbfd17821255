"""TRL's asynchronous trainer. Its `model_version` is the step that it last published."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from trl.trainer import async_grpo_trainer as theirs

from rollout_client.client import Path, RolloutClient
from rollout_client.publishing.publisher import PublishOptions
from rollout_client.trl import rollout_loop
from rollout_client.trl.fresh_batches import Batch, FreshBatcher, FreshBatches
from rollout_client.trl.link import SpoolLink, placeholder_ban
from rollout_client.trl.sampler import SamplerPlan
from rollout_client.trl.sharding import check_sharding
from rollout_spool.checkpoints import lora
from rollout_spool.errors import SetupError
from rollout_spool.records.request import MAX_TOP_LOGPROBS, TO_THE_CONTEXTS_END


class AsyncGRPOTrainer(theirs.AsyncGRPOTrainer):
    """Takes TRL's arguments, with `spool` and `publish` as `GRPOTrainer` does."""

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
        self._link = SpoolLink(spool, publish)
        check_sharding(args)
        if args is not None:  # TRL's defaults need nothing that a worker could lack
            _check_config(args, self._link)
        super().__init__(model, reward_funcs, args, *positional, **keywords)
        if self.get_tp_size() > 1:
            raise SetupError(
                "AsyncGRPOTrainer gives each rank other samples, and ranks that share a model by "
                "tensor parallelism need the same ones. Use FSDP2, or use GRPOTrainer"
            )
        self._budget_is_default = getattr(args, "token_budget", None) is None

    @property
    def _lora_sync(self) -> bool:
        """Always true, since TRL otherwise sets up a transfer of weights, which needs vLLM."""
        return True

    @_lora_sync.setter
    def _lora_sync(self, _: bool) -> None:
        pass

    def _init_lora_sync(self, model: Any) -> bool:
        for config in map(model.peft_config.get, model.active_adapters):
            if name := lora.unserved_option(options := config.to_dict()):
                raise SetupError(
                    f"`peft_config` sets {name}={options[name]!r}, and only plain LoRA is served"
                )
        if any("lora_embedding_" in name for name, _ in model.named_parameters()):
            raise SetupError("`target_modules` has the embeddings, whose adapters are not served")
        return True

    def _sync_weight(self) -> None:
        self._weights = self._link.publish(self)
        self.model_version = self.state.global_step
        if self.rollout_worker:
            self.rollout_worker.update_model_version(self.model_version)

    def get_train_dataloader(self) -> Any:
        batches = FreshBatches(self._make_batches, self.accelerator.process_index)
        return DataLoader(batches, batch_size=None)

    def _make_batches(self) -> Iterator[Batch]:
        """This runs after the first publish, since an engine knows its length only once loaded."""
        args: Any = self.args
        if args.token_budget is None:
            args.token_budget = self._link.context_length(self._weights)
        collate: Any = super().get_train_dataloader().collate_fn
        queue: Any = self._rollout_dataset
        queue.max_staleness = args.max_staleness * args.weight_sync_steps  # TRL counts syncs
        ranks = self.accelerator.num_processes
        batcher = FreshBatcher(queue, ranks, args.token_budget, may_grow=self._budget_is_default)
        for rows in batcher:
            # TRL checks only when its queue is empty, so training could end after a failure.
            queue.check_health_fn(math.inf)
            yield collate([rows])

    def _inner_training_loop(self, *positional: Any, **keywords: Any) -> Any:
        """TRL's trainer can train only once. Here each call starts with an empty queue."""
        self._trained_groups, self._dropped_groups, self._last_groups_trained = set(), set(), 0
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, theirs._TrainBeginCallback):
                callback._fired = False
        train: Any = super()._inner_training_loop
        if not self.rollout_worker:
            return train(*positional, **keywords)
        client, options = self._link.client, _sampling_options(self.args)
        options["stop_token_ids"] = list(self.eos_token_ids)
        turns = map(self.rollout_worker._loop_kwargs.get, ("tools", "environment_factory"))
        if any(turns):  # the next turn's prompt holds this turn's tokens
            options |= placeholder_ban(self.model)
        plan = SamplerPlan(client.spool, client.worker_wait_s, self._link.run, options)
        build: Any = partial(rollout_loop.build_loop, self.loop_cls, plan)
        self.rollout_worker = theirs.AsyncRolloutWorker(
            loop_cls=build, **self.rollout_worker._loop_kwargs
        )
        self.rollout_queue = self.rollout_worker.rollout_buffer
        self.rollout_worker.token_allowance.value = 0  # until `_make_batches` has a budget
        plan.requests(of_any_trainer=True).sweep_all()  # those of a trainer that was killed
        try:
            return train(*positional, **keywords)
        finally:
            plan.requests().sweep_all()  # in case the loop's process was killed


def _check_config(args: Any, link: SpoolLink) -> None:
    """Refuse what cannot train, before a model is loaded."""
    options = _sampling_options(args)
    if options["top_logprobs"] > MAX_TOP_LOGPROBS:
        raise SetupError(f"num_sampler_logprobs may be at most {MAX_TOP_LOGPROBS}")
    rollout_loop.check_workers(link, options)


def _sampling_options(args: Any) -> dict[str, Any]:
    return {
        "max_tokens": args.max_completion_length or TO_THE_CONTEXTS_END,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": max(args.top_k, 0),
        "min_p": args.min_p or 0.0,
        "top_logprobs": args.num_sampler_logprobs if args.score_centering else 0,
        "return_kept_ids": bool(args.top_p < 1 or args.top_k > 0 or args.min_p),
        "return_text": False,
    }
