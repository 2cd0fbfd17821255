"""Tiny drafts, and policies that say only four tokens, so that a random draft is often right."""

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

from tests.support import models
from tests.support import small_models as small
from tests.support.small_models import EOS

[CAT], [DOG] = map(small.tokenizer().encode, (" cat", " dog"))
LAST = small.VOCAB_SIZE - 1
SPOKEN = [CAT, DOG, LAST, EOS]
PROMPT = [SPOKEN[at] for at in torch.randint(4, (140,), generator=torch.manual_seed(0))]

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_hidden_layers": 4}
_FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "mlp_only_layers": [0]},
    "glm4_moe": {"n_routed_experts": 8, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
}
_LEVEL = 8.0


def family_for(method):
    """Only GLM has an MTP layer, and only Qwen takes an EAGLE-3 head."""
    return "glm4_moe" if method == "mtp" else "qwen3_moe"


@torch.no_grad()
def narrowed(model):
    """Its first hidden unit holds a constant, by which the head rules the other tokens out."""
    model.model.embed_tokens.weight[:, 0] = _LEVEL
    for name, tensor in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "experts.down_proj")):
            tensor[..., 0, :] = 0
    model.lm_head.weight[:, 0] = -40
    model.lm_head.weight[SPOKEN, 0] = 0
    return model


def policy(family, seed):
    """Its odds depend on all that came before."""
    return narrowed(small.tiny(seed, family, **_EXPERTS | _FAMILIES[family]))


@torch.no_grad()
def with_equal_experts(model):
    """Where rounding decides between two experts, its odds are the same either way."""
    for name, tensor in model.named_parameters():
        if ".experts." in name:
            tensor[1:] = tensor[0]
    return model


@torch.no_grad()
def fixed_odds(family, odds):
    """It has the config of `policy`, so one swaps for the other."""
    model = policy(family, 0)
    model.model.embed_tokens.weight.fill_(1)
    for name, tensor in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            tensor.zero_()
    model.lm_head.weight.copy_(small.fixed_odds(odds).lm_head.weight)
    return model


def save_as_its_makers_would(model, folder):
    """With an MTP layer if its config names one. transformers would drop that layer."""
    small.save(model, folder)
    if model.config.model_type != "glm4_moe":
        return folder

    def with_mtp_layer(tensors):
        last, own = "model.layers.3.", "model.layers.4."
        layer = {n.removeprefix(last): t.clone() for n, t in tensors.items() if n.startswith(last)}
        layer |= {
            f"{name}.weight": torch.ones(128) for name in ("enorm", "hnorm", "shared_head.norm")
        }
        layer["eh_proj.weight"] = torch.eye(128).repeat(1, 2)
        return tensors | {own + name: tensor for name, tensor in layer.items()}

    models.edit_tensors(folder, with_mtp_layer)
    return folder


def save_eagle3_head(folder):
    """In the layout of SpecForge's heads: one layer, no embeddings and a vocabulary of its own."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": small.VOCAB_SIZE}
    config = LlamaConfig(**sizes, draft_vocab_size=4, max_position_embeddings=models.CONTEXT)
    config.architectures = ["LlamaForCausalLMEagle3"]
    config.eagle_aux_hidden_state_layer_ids = [1, 2, 3]  # the default needs a deeper policy
    config.save_pretrained(folder)
    layer = {"self_attn.q_proj": (128, 256), "self_attn.o_proj": (128, 128)}
    layer |= {"self_attn.k_proj": (64, 256), "self_attn.v_proj": (64, 256)}
    layer |= {"mlp.gate_proj": (256, 128), "mlp.up_proj": (256, 128), "mlp.down_proj": (128, 256)}
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (128, 3 * 128), "lm_head": (4, 128)}
    torch.manual_seed(0)
    tensors = {f"{name}.weight": 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    for name in "hidden_norm", "input_layernorm", "post_attention_layernorm":
        tensors[f"midlayer.{name}.weight"] = torch.ones(128)
    tensors |= {"norm.weight": torch.ones(128), "d2t": torch.tensor(SPOKEN) - torch.arange(4)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def speculative_config(method, base, folder):
    """`base` is the policy's first checkpoint. A draft model starts as the same one."""
    config = {"method": method, "num_speculative_tokens": 3}
    if method == "ngram":
        return config | {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    if method == "draft_model":
        return config | {"model": str(base), "draft_sample_method": "probabilistic"}
    return config | {"model": str(base if method == "mtp" else save_eagle3_head(folder))}
