"""An adapter is served on the very model that the trainer has under it, or it is not published."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rollout_client import RolloutClient, RolloutError, SetupError, WeightsError
from rollout_client.publishing import checksums, comparison
from rollout_spool.checkpoints.manifest import read_manifest
from tests.support import models
from tests.support import small_models as small
from tests.support.harness import SMOLLM
from tests.support.models import TOLERANCE, gap
from tests.support.small_models import LONG_PROMPT

pytestmark = pytest.mark.model

LORA = {"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
QUANTIZED = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = small.tiny(1, initializer_range=0.05)  # which NF4 changes about as much as a real one
    return small.save(model.bfloat16(), tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with models.real_worker(spool := tmp_path_factory.mktemp("spool"), "transformers"):
        yield RolloutClient(spool)


def adapted(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(**LORA))


def load(folder, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)


def qlora(folder, kind="nf4"):
    model = load(folder, torch.bfloat16, quantization_config=BitsAndBytesConfig(**QUANTIZED[kind]))
    return adapted(prepare_model_for_kbit_training(model, use_gradient_checkpointing=False))


def generate(client, weights):
    """Seeded, since the size of a gap to other weights depends on the tokens."""
    options = {"max_tokens": 16, "ignore_eos": True, "seed": 0}
    return client.generate([LONG_PROMPT], weights_dir=weights, **options)


def training_gap(result, model):
    """`models.gap` calls `eval`, after which bitsandbytes may round the model's scales for good."""
    [prompt], [[ids]], [[logprobs]] = result.prompt_token_ids, result.completions, result.logprobs
    with torch.no_grad():
        logits = model.train()(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return (logits.log_softmax(1)[range(len(ids)), ids] - torch.tensor(logprobs)).abs().max()


def set_spare_rows(model):
    model.get_input_embeddings().weight.data[-2:] = 0.5


def nudge_one_weight(model):
    model.model.layers[1].mlp.down_proj.base_layer.weight.data.view(torch.int16)[3, 5] += 1


def swap_two_norms(model):
    norms = [layer.self_attn.k_norm.weight for layer in model.model.layers]
    norms[0].data, norms[1].data = norms[1].data * 2, norms[0].data


CHANGES = {
    "added tokens": (lambda m: m.resize_token_embeddings(386), r"embed_tokens.* \[386, 128\]"),
    "spare rows": (set_spare_rows, "embed_tokens.weight has other values"),
    "one bit": (nudge_one_weight, r"layers\.1\.mlp\.down_proj\.weight has other values"),
    "a norm": (swap_two_norms, "k_norm.weight has other values"),
    "a new bias": (
        lambda m: setattr(m.lm_head, "bias", torch.nn.Parameter(torch.zeros(384).bfloat16())),
        "the base has no lm_head.bias",
    ),
}


@pytest.mark.parametrize("later", [False, True], ids=["at first", "after a publish"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_outside_the_adapter_is_noticed(site, base, change, later):
    model = adapted(load(base, torch.bfloat16))
    if later:
        site.client.publish(model)
    before, (make, cause) = site.files("checkpoints"), CHANGES[change]
    make(model.get_base_model())
    for publish in site.client.publish, site.client.publish_in_background:
        with pytest.raises(WeightsError, match=f'{cause}.*allow_mismatch="weights"'):
            publish(model, witness=False)
    assert site.files("checkpoints") == before
    assert site.client.publish(model, allow_mismatch="weights").kind == "adapter"


def test_a_merged_adapter_is_not_applied_twice(site, base):
    (model := adapted(load(base))).merge_adapter()
    with pytest.raises(WeightsError, match=r"_proj\.weight has other values"):
        site.client.publish(model)


def test_added_tokens_are_served_as_the_error_advises(client, base):
    tokenizer, model = copy.deepcopy(small.tokenizer()), load(base)
    tokenizer.add_tokens([f"<new {n}>" for n in range(386 - len(tokenizer))])
    model.resize_token_embeddings(len(tokenizer))
    resized = client.publish(model, tokenizer, run="resized")
    weights = client.publish(model := adapted(model), run="tokens", base=resized)
    options = {"max_tokens": 2, "logit_bias": {385: 100}}
    assert client.generate(["a"], weights_dir=weights, **options).completions == [[[385, 385]]]
    assert gap(client.generate([[384, 385]], weights_dir=weights, max_tokens=4), model) < TOLERANCE


def test_the_base_is_read_once_and_again_if_its_files_change(site, base, monkeypatch):
    folder = shutil.copytree(base, site.folder / "base")
    read, read_file = [], comparison.read_tensors
    monkeypatch.setattr(comparison, "read_tensors", lambda at: read.append(at) or read_file(at))
    model = adapted(load(folder))
    for _ in range(3):
        site.client.publish(model)
        model(ids := torch.tensor([[5, 6, 7]]), labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert len(read) == 1
    small.save(small.tiny(2), folder)
    with pytest.raises(WeightsError, match="has other values"):
        site.client.publish(model)


@pytest.mark.parametrize("saved_in", [torch.float32, torch.bfloat16])
def test_rounding_to_another_dtype_is_no_change(site, saved_in):
    folder = small.save(small.tiny(1).to(saved_in), site.folder / "base")
    trainers = [load(folder, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    for model in *trainers, load(folder, torch.bfloat16).float(), small.tiny(1):
        assert site.client.publish(adapted(model), base=folder).kind == "adapter"


def test_a_base_that_is_a_delta_is_compared_too(site):
    model, versions = small.tiny(1), []
    for row in range(3):
        model.lm_head.weight.data[row] *= -1
        versions.append(site.client.publish(model, small.tokenizer(), run="base", delta=True))
    assert [version.kind for version in versions] == ["full", "delta", "delta"]
    model = adapted(model)
    assert site.client.publish(model, base=versions[2]).kind == "adapter"
    with pytest.raises(WeightsError, match=r"lm_head\.weight has other values"):
        site.client.publish(model, base=versions[1])


@pytest.mark.hub
def test_a_base_on_the_hub_is_compared_too(site):
    model = adapted(load(SMOLLM, torch.bfloat16))
    weights = site.client.publish(model, witness=False)
    assert read_manifest(weights.path).base.weights_dir == SMOLLM
    set_spare_rows(model)
    with pytest.raises(WeightsError, match=r"embed_tokens\.weight has other values"):
        site.client.publish(model, witness=False)


def test_a_hub_that_is_out_of_reach_is_left_to_the_workers(site, base, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert site.client.publish(adapted(load(base)), base="nobody/nothing").kind == "adapter"
    assert "was not compared with its base: fetching nobody/nothing failed" in caplog.text


def test_an_adapter_added_by_transformers_is_checked_too(site, base):
    (model := load(base)).add_adapter(LoraConfig(**LORA))
    site.client.publish(model)
    set_spare_rows(model)
    with pytest.raises(WeightsError, match="has other values"):
        site.client.publish(model)
    with pytest.raises(SetupError, match=r"`allow_mismatch` takes .* not True"):
        site.client.publish(model, allow_mismatch=True)


def with_yarn(base):
    rope = YARN | {"rope_theta": 10_000.0, "attention_factor": 1.0}
    return adapted(load(base, torch.bfloat16, rope_parameters=rope)), {"rope_parameters": rope}


def test_a_setting_that_the_base_lacks_is_named_where_the_witness_would_pass(client, base, caplog):
    model, _ = with_yarn(base)
    weights = client.publish(model, run="yarn")
    assert 'rope_parameters.rope_type="yarn"' in caplog.text
    with pytest.raises(WeightsError, match=r"was trained with rope_parameters\.") as caught:
        generate(client, weights)
    assert caught.value.code == "witness_mismatch"
    unchecked = generate(client, client.publish(model, run="yarn", allow_mismatch="config"))
    assert gap(unchecked, model.float()) > 0.1


@pytest.mark.wide
def test_a_worker_that_overrides_that_setting_serves_the_adapter(site, base, tmp_path):
    model, overrides = with_yarn(base)
    weights = site.client.publish(model)  # which is another spool's
    with models.real_worker(
        tmp_path / "other", "transformers", engine_args={"hf_overrides": overrides}
    ):
        assert gap(generate(RolloutClient(tmp_path / "other"), weights), model.float()) < TOLERANCE


def test_qlora_is_served_on_the_trainers_own_base(client, base):
    model, bases = qlora(base), set()
    for _ in range(2):
        weights = client.publish(model, run="qlora")
        result = generate(client, weights)
        assert training_gap(result, model) < TOLERANCE
        assert result.witness_gap < TOLERANCE
        bases.add(read_manifest(weights.path).base.weights_dir)
        model(ids := torch.tensor([[5, 6, 7]]), labels=ids).loss.backward()
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
    assert bases == {"checkpoints/qlora.quantized-base/00000001"}


@pytest.mark.wide
def test_qlora_in_8_bits_is_too(client, base):
    weights = client.publish(model := qlora(base, "int8"), run="int8")
    assert "quantized-base" in read_manifest(weights.path).base.weights_dir
    assert training_gap(generate(client, weights), model) < 0.1


def test_qlora_on_a_base_that_is_named_must_match_it_or_opt_in(client, base, tmp_path):
    model = qlora(base)
    with pytest.raises(WeightsError, match=r'with bitsandbytes.*allow_mismatch="quantization"'):
        client.publish(model, run="named", base=base)
    weights = client.publish(model, run="named", allow_mismatch="quantization")
    assert Path(read_manifest(weights.path).base.weights_dir) == base
    assert training_gap(generate(client, weights), model) > 0.05

    config = BitsAndBytesConfig(**QUANTIZED["nf4"])
    saved = small.save(load(base, torch.bfloat16, quantization_config=config), tmp_path)
    for trainer in model, adapted(load(saved, torch.bfloat16)):
        weights = client.publish(trainer, run="named", base=saved)
        assert Path(read_manifest(weights.path).base.weights_dir) == saved
    model.get_base_model().model.layers[0].mlp.up_proj.weight.data[7] ^= 1
    with pytest.raises(WeightsError, match=r"up_proj\.weight has other values"):
        client.publish(model, run="named", base=saved)


@pytest.mark.vllm
@pytest.mark.wide
def test_vllm_refuses_qlora_and_serves_it_after_the_opt_in(base, tmp_path):
    client, model = RolloutClient(tmp_path), qlora(base)
    with models.real_worker(tmp_path, "vllm"):
        with pytest.raises(RolloutError, match=r'bitsandbytes.*allow_mismatch="quantization"'):
            generate(client, client.publish(model))
        result = generate(client, client.publish(model, allow_mismatch="quantization"))
    assert gap(result, adapted(load(base))) < TOLERANCE


def test_the_sums_for_a_gpu_see_signs_and_order():
    values = torch.randn(2**22 + 2, generator=torch.Generator().manual_seed(0)).bfloat16()
    negated, swapped = values.clone(), values.clone()
    negated[[1, 3]] *= -1
    swapped[:4] = values[[2, 3, 0, 1]]
    for start in 0, 1:  # the second cannot be read as whole words
        sums = [
            tuple(checksums.weighted_sums(each[start:].view(torch.uint8)).tolist())
            for each in (values, values.clone(), negated, swapped)
        ]
        assert sums[0] == sums[1]
        assert len(set(sums)) == 3
