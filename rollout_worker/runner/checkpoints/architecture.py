"""The model that a config describes, built without weights, and the names its tensors go by.

One model is saved under many names: its makers' own, those of older releases of transformers, and
those it has in memory. transformers knows them all, but not through a public call. This is the
worker's one use of its conversion tables, written for releases 5.19 to 5.27 and tested in
tests/families.
"""

import copy
import re
from collections.abc import Collection
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from rollout_spool.errors import WeightsError

Shapes = dict[str, tuple[int, ...]]

_OLD_BUFFERS = [r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$", r"position_ids$"]


def model_class(config: PreTrainedConfig) -> Any:
    """The class that holds all of a checkpoint, its vision tower included."""
    name = (config.architectures or [""])[0]
    if not config.is_encoder_decoder:
        if name.endswith("ForConditionalGeneration") and hasattr(transformers, name):
            return getattr(transformers, name)
        remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
        if remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
    raise WeightsError(f"{name or config.model_type} is not a decoder-only language model")


class Architecture:
    def __init__(self, config: PreTrainedConfig, trust_remote_code: bool) -> None:
        kind, config = model_class(config), copy.deepcopy(config)  # building writes to the config
        self.model: Any
        with torch.device("meta"):
            if kind is AutoModelForCausalLM:
                self.model = kind.from_config(config, trust_remote_code=trust_remote_code)
            else:
                self.model = kind._from_config(config)
        rules = get_model_conversion_mapping(self.model)
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]

    @property
    def text_prefix(self) -> str:
        """What the names of the text layers start with. The others only see images or sound."""
        if self.model.config.get_text_config() is self.model.config:
            return ""
        decoder = self.model.get_decoder()
        path = next(name for name, module in self.model.named_modules() if module is decoder)
        return f"{path}." if path else ""

    def rename(self, name: str) -> str:
        """What a saved tensor is called in memory, before any is merged with another."""
        for rule in self._renamings:
            name, _ = rule.rename_source_key(name)
        return name

    def tensors(self, renamed: Collection[str]) -> tuple[Shapes, Shapes]:
        """The tensors that it needs, and the tied ones that it can do without.

        Where memory holds one tensor for all experts, files may hold that or one for each. These
        are split wherever the checkpoint with the names `renamed` splits them.
        """
        self.model._weight_conversions = [
            rule
            for rule in self._converters
            if any(rule.rename_source_key(name)[1] is not None for name in renamed)
        ]

        def as_saved(state: dict[str, torch.Tensor]) -> Shapes:
            state = revert_weight_conversion(self.model, state)
            return {name: tuple(tensor.shape) for name, tensor in state.items()}

        state = self.model.state_dict()
        tied = {name: state.pop(name) for name in self.model.all_tied_weights_keys if name in state}
        return as_saved(state), as_saved(tied)

    def may_be_transposed(self, renamed: str) -> bool:
        """Whether transformers takes this tensor either way round, as with Qwen3-VL's experts."""
        return any(
            rule.rename_source_key(renamed)[1] is not None
            for rule in self._converters
            if any(getattr(operation, "check_dims", False) for operation in rule.operations)
        )

    def may_be_missing(self, name: str) -> bool:
        return any(re.search(p, name) for p in self.model._keys_to_ignore_on_load_missing or ())

    def may_be_extra(self, name: str) -> bool:
        """Makers' files also hold layers that predict further tokens, which only drafting uses."""
        text = self.model.config.get_text_config()
        drafts = range(getattr(text, "num_nextn_predict_layers", None) or 0)
        patterns = [
            *(self.model._keys_to_ignore_on_load_unexpected or ()),
            *(rf"\blayers\.{text.num_hidden_layers + index}\." for index in drafts),
            *_OLD_BUFFERS,
        ]
        return any(re.search(pattern, name) for pattern in patterns)
