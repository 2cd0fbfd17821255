"""What every trainer needs of its spool: to publish to it, and to know what its workers can do."""

import time
from typing import Any

from accelerate.utils import broadcast_object_list

from rollout_client.client import Path, RolloutClient
from rollout_client.publishing import live, rotary
from rollout_client.publishing.publisher import PublishOptions
from rollout_client.trl.sharding import check_replicas, forget_the_probe
from rollout_spool.errors import SetupError
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.heartbeat import WorkerStatus
from rollout_spool.queue.roster import Roster
from rollout_spool.records.result import Result

_WAIT_FOR_ENGINES_S = 120.0
_MIXED_PRECISION = {"bf16": "bfloat16", "fp16": "float16"}


class SpoolLink:
    def __init__(self, spool: Path | RolloutClient, publish: PublishOptions | None) -> None:
        self._options = (publish or PublishOptions()).copy()
        if "step" in self._options:
            raise SetupError("leave `step` out of `publish`: the trainer passes its own")
        self.client = spool if isinstance(spool, RolloutClient) else RolloutClient(spool)
        self.run = self._options.get("run", "policy")

    def publish(self, trainer: Any) -> str:
        """Every rank calls this. It returns the path of the new version."""
        check_replicas(trainer)
        began, published = time.monotonic(), [""]
        model, options = live.unwrap(trainer.model), self._options.copy()
        for each in model, getattr(trainer, "ref_model", None):
            # Older releases of DeepSpeed cast the whole model, where a script can't step in.
            if each is not None and rotary.was_cast(each):
                rotary.restore_rotary(each)
        options["step"] = trainer.state.global_step
        computes_in = _MIXED_PRECISION.get(trainer.accelerator.mixed_precision)
        if computes_in and not live.is_adapter(model):
            options.setdefault("dtype", computes_in)  # the float32 copy is only for the optimizer
        if trainer.accelerator.is_main_process or live.LiveModel.read(model).is_sharded:
            weights = self.client.publish(model, trainer.processing_class, **options)
            published = [weights.path.removeprefix(self.client.spool)]
            forget_the_probe(trainer)
        # Ranks on other hosts may have the spool at another path.
        path: str = self.client.spool + broadcast_object_list(published)[0]
        log_times(trainer, {"spool/publish_s": time.monotonic() - began})
        return path

    def workers(self) -> list[WorkerStatus]:
        """The live workers. If all are still starting, this waits for the first to finish."""
        roster, deadline = Roster(Spool(self.client.spool)), time.monotonic() + _WAIT_FOR_ENGINES_S
        while True:
            statuses = [worker.status for worker in roster.look() if worker.serving]
            known = [status for status in statuses if status and status.state != "starting"]
            if known or not statuses or time.monotonic() > deadline:
                return known
            time.sleep(0.2)

    def context_length(self, weights: str) -> int:
        """The most tokens that a worker takes with these weights, which this has one of them load.

        A worker's setting is not enough: by default, and with -1, the engine chooses the length.
        """
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            served = self.client.generate([[0]], weights_dir=weights, max_tokens=1).weights_id
            deadline = deadline or time.monotonic() + _WAIT_FOR_ENGINES_S
            workers = self.workers()
            if loaded := [each.max_model_len or 0 for each in workers if each.weights_id == served]:
                settings = (each.provenance.get("settings", {}) for each in workers)
                return max(loaded + [each.get("max_model_len") or 0 for each in settings])
            time.sleep(0.2)
        raise SetupError("set `token_budget`, since no worker reports a length for these weights")

    def require(self, advice: dict[str, str]) -> None:
        """Refuse if a worker lacks one of these request options, with that option's advice."""
        for worker in self.workers() if advice else ():
            for name in sorted(advice.keys() & worker.unsupported.keys()):
                raise SetupError(
                    f"{advice[name]}. Worker {worker.worker_id} says: {worker.unsupported[name]}"
                )


def placeholder_ban(model: Any, logit_bias: dict[int, float] | None = None) -> dict[str, Any]:
    """Request options under which a vision model never draws the token that stands for an image.

    The trainer's forward pass, or a later turn, would look for its image. TRL's `generate` bans it
    too.
    """
    config = live.unwrap(model).config
    found = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
    size = config.get_text_config().vocab_size
    ban = {token: -100.0 for token in found if token is not None and token < size}
    return {"logit_bias": (logit_bias or {}) | ban} if ban else {}


def request_times(result: Result, elapsed: float) -> dict[str, float]:
    """All of a request's time that was not spent drawing was spent waiting."""
    drawing = min(result.generate_seconds, elapsed)
    return {"spool/wait_s": elapsed - drawing, "spool/draw_s": drawing}


def log_times(trainer: Any, times: dict[str, float]) -> None:
    metrics = trainer._metrics["train" if trainer.model.training else "eval"]
    for name, seconds in times.items():
        metrics[name].append(seconds)
