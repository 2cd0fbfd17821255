"""Makes sure that a worker will put an adapter on the very model that the trainer has under it.

The witness cannot: in bfloat16 its limit is wider than what quantizing the base does, and its probe
reads few rows of the embeddings. The base's files are read once. After that a checksum of the
trainer's tensors shows that the verdict still holds.
"""

import logging
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from transformers import AutoTokenizer

from rollout_client.publishing import base_files
from rollout_client.publishing.checksums import checksum
from rollout_client.publishing.comparison import Comparison, compare
from rollout_client.publishing.in_memory import whole_blocks
from rollout_client.publishing.live import BITSANDBYTES, LiveModel
from rollout_client.publishing.ranks import Ranks
from rollout_client.publishing.sharding import AllRanks
from rollout_client.publishing.source import Source
from rollout_client.publishing.tensors import State
from rollout_spool.checkpoints import hub
from rollout_spool.checkpoints.configs import quantization_of, settings_of
from rollout_spool.checkpoints.weights import Weights
from rollout_spool.errors import RolloutError, WeightsError, describe

log = logging.getLogger(__name__)

_NOT_COMPUTED_WITH = "architectures", "quantization_config.", "dropout", "pdrop"


@dataclass(frozen=True)
class Checked:
    """What an adapter is published with."""

    base: str | None = None  # where its base is, if not where the adapter says
    quantization: str | None = None  # the trainer's, if the base is served without it
    config: dict[str, str] = field(default_factory=dict)  # settings that the base's config lacks


class BaseCheck:
    """It serves one run. `publish_base` writes a checkpoint to the spool, and returns its path."""

    def __init__(self, publish_base: Callable[[Source], str]) -> None:
        self._publish_base = publish_base
        self._compared: tuple[object, Comparison | None] | None = None  # of what, and the outcome
        self._own_base: tuple[object, str] | None = None  # of what, and its path
        self._config: dict[str, str] = {}

    def check(
        self,
        adapted: LiveModel,
        tokenizer: Any,
        find_base: Callable[[], Weights],
        allowed: Collection[str],
        *,
        may_replace_base: bool,
    ) -> Checked:
        """With a sharded model, every rank calls this, and they all get the same answer."""
        model = adapted.under_adapter()
        ranks = AllRanks("base") if adapted.is_sharded else Ranks()
        base = ranks.share(find_base)
        with_tensors = "weights" not in allowed
        checksums = ranks.gather(checksum(model.state))
        compared = base.weights_id, with_tensors and checksums
        if ranks.share(lambda: self._compared is None or self._compared[0] != compared):
            blocks = whole_blocks(model.state) if with_tensors else None
            if blocks and not ranks.writes:
                deque(blocks, maxlen=0)
            self._compared = compared, ranks.share(lambda: _compare(model, blocks, base))
        if (found := self._compared and self._compared[1]) is None:
            return Checked()
        method = quantization_of(model.module.config)
        unmatched = None if method == found.quantization else method
        if unmatched and "quantization" not in allowed:
            if may_replace_base and method == BITSANDBYTES and not adapted.is_sharded:
                return Checked(self._own(model, tokenizer, base, checksums))
            raise WeightsError(
                f"the model under the adapter is quantized with {method}, and its base "
                f"{base.location} is not, so the sampler's logprobs would not be the trainer's. "
                "Save the quantized model and pass that as `base`, or accept the difference with "
                'allow_mismatch="quantization"'
            )
        if found.difference:
            raise WeightsError(
                f"the model under the adapter is not its base {base.location}: {found.difference}. "
                "Only the adapter is published, so workers would not see that change. Save or "
                "publish the changed model before you add the adapter, and pass it as `base`; or "
                'accept the difference with allow_mismatch="weights"'
            )
        config = {} if "config" in allowed else self._changed_settings(model.module, found, base)
        return Checked(None, unmatched, config)

    def _own(self, model: LiveModel, tokenizer: Any, named: Weights, checksums: object) -> str:
        """The trainer's quantized model as a base, which is published again only if it changes."""
        wanted = checksums, settings_of(model.module.config)
        if self._own_base and self._own_base[0] == wanted and os.path.isdir(self._own_base[1]):
            return self._own_base[1]
        if self._own_base:
            log.warning("the quantized model under the adapter is published again, in full")
        if tokenizer is None:
            name, revision = hub.split(named.location)
            tokenizer = AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
        self._own_base = wanted, self._publish_base(model.as_it_is(tokenizer))
        return self._own_base[1]

    def _changed_settings(self, model: Any, found: Comparison, base: Weights) -> dict[str, str]:
        """A worker's `hf_overrides` may make the same changes, so the worker is left to refuse."""
        ours = settings_of(model.config)
        scales_by_length = {'"dynamic"', '"longrope"'} & set(ours.values())
        changed = {
            key: value
            for key, value in ours.items()
            if found.settings.get(key, None if "rope_parameters." in key else value) != value
            and not any(part in key for part in _NOT_COMPUTED_WITH)
            and (scales_by_length or not key.endswith("max_position_embeddings") or "rope" in key)
        }
        if changed and changed != self._config:
            log.warning(
                "the model under the adapter sets %s, and its base %s does not. A worker will "
                "refuse the adapter unless its hf_overrides do the same",
                ", ".join(f"{key}={value}" for key, value in changed.items()),
                base.location,
            )
        self._config = changed
        return changed


def _compare(model: LiveModel, blocks: Iterator[State] | None, base: Weights) -> Comparison | None:
    try:
        with base_files.folder_of(base, with_tensors=blocks is not None) as folder:
            return compare(model.module, blocks, folder)
    except base_files.NotFetchedError as error:  # workers may reach what this host cannot
        log.warning("the model under the adapter was not compared with its base: %s", error)
        return None
    except RolloutError:
        raise
    except Exception as error:
        message = f"cannot compare the model under the adapter with {base.location}"
        raise WeightsError(f"{message}: {describe(error)}") from error
    finally:
        if model.is_sharded:  # the other ranks wait in each gather
            deque(blocks or (), maxlen=0)
