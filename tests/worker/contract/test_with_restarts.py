"""Each of these costs the engine a restart, so they come last."""

import math
import re

import pytest
import torch

from rollout_client import EngineError
from tests import models
from tests import small_models as small
from tests.models import SMOLLM, TOLERANCE, gap
from tests.small_models import LONG_PROMPT
from tests.worker.contract.test_checkpoints import assert_a_b_a_is_exact, pid


def compile_cache_keys(worker):
    """The config's share of vLLM's key, at each start so far."""
    return re.findall(r"config hash (\w+)", worker.log_path.read_text())


def test_nan_weights_give_an_error_naming_the_position_and_poison_nothing(generate, copy, a):
    name = "model.layers.0.mlp.up_proj.weight"
    models.edit_tensors(copy, lambda tensors: tensors | {name: tensors[name] * math.nan})
    with pytest.raises(EngineError, match="prompt 0, sample 0, token 0 is nan") as caught:
        generate(LONG_PROMPT, weights_dir=copy)
    assert caught.value.code == "nonfinite_logprob"
    assert gap(generate(), a) < TOLERANCE


def test_a_worker_sleeps_and_wakes_to_the_same_logprobs(vllm_on_cpu, client, generate, status, a):
    before = generate()
    client.sleep()
    # vLLM cannot sleep in place on a CPU, so there its process ends.
    assert (status().state, status().engine_pid) == (
        "sleeping",
        None if vllm_on_cpu else pid(before),
    )
    client.wake()
    assert gap(generate(), a) < TOLERANCE


def test_a_config_with_another_rope_theta_restarts_the_engine(engine, worker, generate, copy, b):
    before = generate()
    models.edit_json(copy / "config.json", ("rope_parameters",), rope_theta=50.0)
    result = generate(LONG_PROMPT, weights_dir=copy)
    model = small.tiny(2, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    assert gap(result, model) < TOLERANCE < gap(result, b)
    assert pid(result) != pid(before)
    if engine == "vllm":
        assert len(set(compile_cache_keys(worker)[-2:])) == 2


def test_a_b_a_with_a_tied_head(generate, tmp_path):
    a, b = (small.save(small.tiny(s, tie_word_embeddings=True), tmp_path / str(s)) for s in (1, 2))
    assert_a_b_a_is_exact(generate, a, b)


def test_a_b_a_with_experts_and_a_sliding_window(vllm_on_cpu, worker, generate, tmp_path):
    options = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 64}
    a, b = (small.save(small.tiny(s, "mixtral", **options), tmp_path / str(s)) for s in (1, 2))
    # On CPU, vLLM's reload scrambles experts, so each change of weights gets a new engine.
    assert_a_b_a_is_exact(generate, a, b, engine_processes=3 if vllm_on_cpu else 1)
    if vllm_on_cpu:  # and each start would find what the last had compiled, from another folder
        first, second, third = compile_cache_keys(worker)[-3:]
        assert first == second == third


@pytest.mark.hub
def test_a_b_a_with_smollm2_from_the_hub(generate, tmp_path):
    model = models.load(SMOLLM)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    assert_a_b_a_is_exact(generate, SMOLLM, models.save(model, tmp_path))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    result = generate(question, weights_dir=SMOLLM, temperature=0, max_tokens=12)
    assert "Paris" in result.texts[0][0]
    assert result.weights_id.startswith(f"hub:{SMOLLM}@")
