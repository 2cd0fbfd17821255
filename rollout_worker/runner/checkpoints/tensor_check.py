"""Checks that a checkpoint holds exactly the tensors that its config calls for.

Given too few, vLLM keeps old or random values for the rest and only logs it.
"""

import copy
import re
from dataclasses import dataclass

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from rollout_spool.errors import WeightsError
from rollout_spool.weights import tensor_files

Shapes = dict[str, tuple[int, ...]]

_WRAPPER = re.compile(
    r"(^module\.|_orig_mod\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.)"
)
_OLD_BUFFERS = [r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$", r"position_ids$"]
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings)\.weight$")


@dataclass(frozen=True)
class TensorTable:
    folder: str
    shapes: Shapes
    files: dict[str, str]

    def check_tied_head(self) -> None:
        """A tied head may be stored too, but engines disagree on what to do if it differs."""
        heads = [name for name in self.files if name.endswith("lm_head.weight")]
        embeddings = [name for name in self.files if _EMBEDDING.search(name)]
        if heads and embeddings and not any(self._equal(heads[0], e) for e in embeddings):
            raise WeightsError(
                f"{self.folder}: config.json sets tie_word_embeddings, but {heads[0]} differs "
                f"from {embeddings[0]}; set it to false or drop the head"
            )

    def _equal(self, a: str, b: str) -> bool:
        with safe_open(self.files[a], "pt") as first, safe_open(self.files[b], "pt") as second:
            return torch.equal(first.get_tensor(a), second.get_tensor(b))


def read_tensor_table(folder: str) -> TensorTable:
    table = TensorTable(folder, {}, {})
    for path in tensor_files(folder):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    if name in table.files:
                        raise WeightsError(f"{name} is in both {table.files[name]} and {path}")
                    table.files[name] = path
                    table.shapes[name] = tuple(file.get_slice(name).get_shape())
        except SafetensorError as error:
            raise WeightsError(f"{path} is cut off or damaged: {error}") from None
    return table


def check_tensors(table: TensorTable, config: PreTrainedConfig, trust_remote_code: bool) -> None:
    for name in table.shapes:
        if wrapper := _WRAPPER.search(name):
            raise WeightsError(
                f"{table.folder}: tensor names carry the prefix {wrapper[0]!r} (as in {name}); "
                "unwrap the model before saving it"
            )
    model = _empty_model(config, trust_remote_code)
    needed, optional = _expected(model)
    found = table.shapes
    prefix = f"{model.base_model_prefix}."
    if not any(name.startswith(prefix) for name in found):  # saved from the base model, as GPT-2
        found = {prefix + n if prefix + n in needed else n: shape for n, shape in found.items()}

    missing = _unless(needed.keys() - found.keys(), model._keys_to_ignore_on_load_missing)
    extra = _unless(
        found.keys() - needed.keys() - optional.keys(),
        [*(model._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS],
    )
    if getattr(config, "quantization_config", None):
        # Each method packs a module's weight under names and shapes of its own.
        modules = {name.rpartition(".")[0] for name in found}
        missing = [name for name in missing if name.rpartition(".")[0] not in modules]
        extra, found = [], {}
    if missing:
        raise WeightsError(f"{table.folder} lacks {_some(missing)}")
    if extra:
        raise WeightsError(f"{table.folder} holds {_some(extra)}, unknown to its config.json")
    for name, shape in (needed | optional).items():
        if found.get(name, shape) != shape:
            raise WeightsError(
                f"{table.folder}: {name} has shape {list(found[name])}, but config.json calls "
                f"for {list(shape)}"
            )


def _empty_model(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    config = copy.deepcopy(config)  # building a model writes to its config
    name = (config.architectures or [""])[0]
    model: PreTrainedModel
    with torch.device("meta"):
        if name.endswith("ForConditionalGeneration") and hasattr(transformers, name):
            model = getattr(transformers, name)._from_config(config)
        else:
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    return model


def _expected(model: PreTrainedModel) -> tuple[Shapes, Shapes]:
    """The tensors that `save_pretrained` would write, and the tied ones that it would omit."""
    # Not public, but the one place that knows how fused experts are split when they are saved.
    from transformers.core_model_loading import revert_weight_conversion

    def as_saved(state: dict[str, torch.Tensor]) -> Shapes:
        return {n: tuple(t.shape) for n, t in revert_weight_conversion(model, state).items()}

    state = model.state_dict()
    tied = {name: state.pop(name) for name in model.all_tied_weights_keys if name in state}
    return as_saved(state), as_saved(tied)


def _unless(names: set[str], patterns: list[str] | set[str] | None) -> list[str]:
    return sorted(name for name in names if not any(re.search(p, name) for p in patterns or ()))


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}"
