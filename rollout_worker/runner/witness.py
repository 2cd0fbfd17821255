"""Proof that the engine computes with the weights: it must agree with the trainer on a probe."""

import statistics

from rollout_spool.errors import WeightsError
from rollout_spool.manifest import Witness
from rollout_spool.request import Sampling
from rollout_worker.engines.base import Engine, Sequence

# The mean gap in nats that each dtype's rounding stays well under. docs/publishing.md has the
# measurements.
_LIMITS = {"float32": 0.005, "float16": 0.05, "bfloat16": 0.25}


def probe(sequence_id: int, witness: Witness, engine: Engine) -> Sequence:
    token_ids = witness.token_ids[: engine.max_model_len - 1]
    return Sequence(sequence_id, token_ids, 1, frozenset(), 0, Sampling(), score_from=1)


def judge(witness: Witness, logprobs: list[float], engine: Engine) -> float:
    """The mean gap between the engine's logprobs and the trainer's. Raises if it is too wide."""
    gap = statistics.fmean(abs(a - b) for a, b in zip(witness.logprobs, logprobs, strict=False))
    coarsest = max(_LIMITS.values())
    limit = engine.settings.witness_limit or max(
        _LIMITS.get(dtype, coarsest) for dtype in (*witness.dtypes, engine.dtype)
    )
    if not gap <= limit:  # NaN too
        raise WeightsError(
            f"its logprobs on the witness are {gap:.3g} from the trainer's on average, over the "
            f"limit of {limit:g}. The engine does not compute what the trainer does; if it is "
            "meant to be coarser, as when quantized, raise the worker's witness_limit",
            "witness_mismatch",
        )
    return gap
