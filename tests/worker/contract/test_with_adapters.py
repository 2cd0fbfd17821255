"""vLLM restarts once to take adapters, so these come after the tests that need no restart."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rollout_client import RolloutClient, WeightsError
from tests import models
from tests import small_models as small
from tests.models import gap
from tests.small_models import LONG_PROMPT
from tests.worker.contract.test_checkpoints import pid
from tests.worker.contract.test_published import assert_spans_match_their_versions

TOLERANCE = 0.05 if models.VLLM_ON_GPU else models.TOLERANCE

if models.VLLM_ON_GPU:  # vLLM's LoRA kernels take no float32, so these tests get another worker

    @pytest.fixture(scope="module")
    def spool(engine, tmp_path_factory):
        return tmp_path_factory.mktemp(f"{engine}-float16")

    @pytest.fixture(scope="module")
    def worker(engine, spool):
        with models.real_worker(spool, engine, dtype="float16") as worker:
            yield worker

    @pytest.fixture(scope="module")
    def client(spool, worker):
        return RolloutClient(spool)


def adapted(base, seed, **options):
    model = models.load(base)
    torch.manual_seed(seed)
    options = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | options
    return get_peft_model(model, LoraConfig(init_lora_weights=False, **options)).eval()


@pytest.mark.v2
def test_adapters_match_peft_and_leave_the_base_as_it_was(client, generate, a):
    results = []
    for model in adapted(a, 1), adapted(a, 2, r=4, use_rslora=True, target_modules=["k_proj"]):
        results.append(generate(LONG_PROMPT, weights_dir=client.publish(model, run="lora")))
        assert gap(results[-1], model) < TOLERANCE < gap(results[-1], a)
        assert results[-1].witness_gap < TOLERANCE
    results.append(generate(LONG_PROMPT))
    assert gap(results[-1], a) < TOLERANCE
    assert len(set(map(pid, results))) == 1


def test_an_adapter_folder_overwritten_under_one_name_gives_new_logprobs(generate, a, tmp_path):
    for seed in 3, 4:
        (model := adapted(a, seed)).save_pretrained(tmp_path)
        assert gap(generate(LONG_PROMPT, weights_dir=tmp_path), model) < TOLERANCE


@pytest.mark.v2
def test_adapters_swap_in_flight(engine, client, status, a):
    def publish(model):
        return client.publish(model, run="lora-flight")

    trainers = [adapted(a, 5), adapted(a, 6)]
    assert_spans_match_their_versions(engine, client, status, trainers, publish, TOLERANCE)


def test_an_adapter_that_matches_no_module_or_is_not_plain_lora_is_refused(generate, a, tmp_path):
    adapted(a, 1, target_modules=["q_proj"]).save_pretrained(tmp_path)
    models.edit_tensors(
        tmp_path,
        lambda tensors: {name.replace("q_proj", "query"): t for name, t in tensors.items()},
        "adapter_model.safetensors",
    )
    with pytest.raises(WeightsError, match=f"{tmp_path}: .*query.* matches no linear layer"):
        generate(weights_dir=tmp_path)
    adapted(a, 1, alpha_pattern={"q_proj": 1}).save_pretrained(tmp_path)
    with pytest.raises(WeightsError, match="sets alpha_pattern"):
        generate(weights_dir=tmp_path)


def test_an_adapter_whose_base_has_changed_is_refused(client, generate, copy):
    adapter = client.publish(adapted(copy, 1), run="lora")
    small.save(small.tiny(9), copy)
    with pytest.raises(WeightsError, match=f"{copy} now holds"):
        generate(weights_dir=adapter)
