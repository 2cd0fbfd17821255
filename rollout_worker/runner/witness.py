"""Proof that the engine computes with the weights: it must agree with the trainer on a probe."""

import math
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from rollout_spool.checkpoints.manifest import Witness
from rollout_spool.errors import RequestError, WeightsError
from rollout_spool.prompts import images
from rollout_worker.engines.base import Engine, Sequence
from rollout_worker.engines.probe import scoring
from rollout_worker.model import Model
from rollout_worker.runner.prompt_images import locate

# The mean gap in nats that each dtype's rounding stays well under. docs/publishing.md has the
# measurements.
_LIMITS = {"float32": 0.005, "float16": 0.05, "bfloat16": 0.25}
_QUANTIZED = 0.3  # to 8 bits


class NotFiniteError(WeightsError):
    """The weights gave NaN or infinity, which may linger in the engine's memory."""


@dataclass(frozen=True)
class WitnessProbe:
    name: str
    sequence: Sequence
    logprobs: list[float]  # the trainer's


def probes(
    witness: Witness, model: Model, engine: Engine, ids: Iterator[int], *, far: bool
) -> Iterator[WitnessProbe]:
    """An engine is not asked about an image or a length that it would refuse in any request."""

    def cut(token_ids: list[int], start: int, prepared: object = None) -> Sequence:
        return scoring(next(ids), token_ids[: engine.max_model_len - 1], start, prepared)

    yield WitnessProbe("the witness", cut(witness.token_ids, 1), witness.logprobs)
    if far and (long := witness.far) and (length := len(long.token_ids)) < engine.max_model_len:
        sequence = cut(long.token_ids, length - len(long.logprobs))
        yield WitnessProbe(f"the end of a witness of {length} tokens", sequence, long.logprobs)
    if not (probe := witness.with_image) or engine.why_no_images(model):
        return
    if (start := len(probe.token_ids) - len(probe.logprobs)) >= engine.max_model_len - 1:
        print("WARNING: max_model_len is too short for the witness's image", file=sys.stderr)
        return
    try:
        pixels = images.decode(images.from_data_url(probe.image))
        found = locate(model, probe.token_ids, [images.key(probe.image)], [pixels])
        prepared = engine.prepare_images(model, probe.token_ids, found)
    except RequestError as error:
        raise WeightsError(f"the witness's image: {error.message}", "witness_mismatch") from error
    yield WitnessProbe("the witness's image", cut(probe.token_ids, start, prepared), probe.logprobs)


def judge(witness: Witness, probe: WitnessProbe, logprobs: list[float], engine: Engine) -> float:
    """The mean gap between the engine's logprobs and the trainer's. Raises if it is too wide."""
    gap = statistics.fmean(abs(a - b) for a, b in zip(probe.logprobs, logprobs, strict=False))
    coarsest = max(_LIMITS.values())
    rounding = max(_LIMITS.get(dtype, coarsest) for dtype in (*witness.dtypes, engine.dtype))
    limit = engine.settings.witness_limit or (_QUANTIZED if engine.quantization else rounding)
    if not gap <= limit:  # NaN too
        raise (WeightsError if math.isfinite(gap) else NotFiniteError)(
            f"its logprobs on {probe.name} are {gap:.3g} from the trainer's on average, over "
            f"the limit of {limit:g}. The engine does not compute what the trainer does; if it is "
            "meant to be coarser, as with 4 bits, raise the worker's witness_limit",
            "witness_mismatch",
        )
    return gap
