"""The weights that the gateway serves, and their tokenizer."""

import os
import weakref
from contextlib import ExitStack
from typing import Any

from rollout_client.agents.tokenizer import load_tokenizer, tokenizer_source
from rollout_client.client import Path, RolloutClient
from rollout_client.gateway.processors import Processors
from rollout_client.publishing.publisher import Published
from rollout_spool.checkpoints import weights
from rollout_spool.errors import WeightsError
from rollout_spool.fs.layout import Spool
from rollout_spool.prompts import tokenizing
from rollout_spool.upkeep import retention


class Policy:
    """One set of weights. Pruning spares them until the last call that uses them has ended."""

    def __init__(
        self,
        client: RolloutClient,
        weights_dir: Path,
        previous: "Policy | None",
        trust_remote_code: bool,
    ) -> None:
        location = weights.locate(os.path.expanduser(weights_dir), os.getcwd())
        self.weights_dir: Path = weights_dir if isinstance(weights_dir, Published) else location
        pins = ExitStack()
        self.release = weakref.finalize(self, pins.close)
        if retention.version_at(Spool(client.spool), location):
            pins.enter_context(client.pin(location))
        self._weights = weights.identify(location, client.spool)
        self._processors: Processors = (
            previous._processors if previous else Processors(trust_remote_code)
        )
        self._processor: Any = None
        source = tokenizer_source(self._weights)
        self._files: str = tokenizing.files_digest(source) if os.path.isabs(source) else source
        if previous and previous._files == self._files:
            self.tokenizer: Any = previous.tokenizer
            return
        self.tokenizer = load_tokenizer(source, trust_remote_code)
        if previous and _rules(previous.tokenizer) != _rules(self.tokenizer):
            raise WeightsError(
                f"{location} has another vocabulary or chat template than the weights before it, "
                "so open sessions could not go on; start a new gateway for it"
            )

    def processor(self) -> Any:
        """Loaded for the first image, since many need torchvision, and text needs none."""
        if self._processor is None:
            self._processor = self._processors.of(self._weights)
        return self._processor


def _rules(tokenizer: Any) -> tuple[Any, ...]:
    return tokenizer.get_vocab(), tokenizer.chat_template
