"""What `engine_args` may not do, and proof of those that change how vLLM batches and draws."""

import re

import pytest
from transformers import TopKLogitsWarper

from rollout_client import RolloutClient, SetupError
from rollout_spool.fs.layout import Spool
from rollout_spool.queue.heartbeat import read_status
from rollout_worker.engines.vllm import refused
from tests.support import models
from tests.support import small_models as small
from tests.support.engines.arguments import CRAMPED
from tests.support.engines.checks import (
    adapted,
    assert_kept_as_transformers_would,
    assert_spans_match_their_versions,
)
from tests.support.engines.vllm_settings import REVIEWED
from tests.support.harness import REPO, until
from tests.support.models import CONTEXT, TOLERANCE, gap
from tests.support.small_models import LONG_PROMPT

SINCE_0_36 = {"cache_aware_admission_window": 4, "cache_aware_admission_threshold": 0.0}
FOR_ADAPTERS = {
    "enable_lora": True,
    "max_loras": 2,
    "max_cpu_loras": 3,
    "max_lora_rank": 16,
    "enable_prefix_caching": False,
    "async_scheduling": False,
    "performance_mode": "throughput",
    "skip_tokenizer_init": True,
    "disable_hybrid_kv_cache_manager": True,
    "enforce_eager": True,
}


def test_every_argument_that_is_called_proved_is_run_here():
    assert set(REVIEWED["arguments"]["proved"]) == set(CRAMPED | SINCE_0_36 | FOR_ADAPTERS)


def test_every_refusal_is_in_the_manual():
    text = (REPO / "docs/engines.md").read_text()
    patterns = [name.replace("*", ".*") for name in re.findall(r"`([\w.*]+)`", text)]
    names = [*refused.ARGUMENTS, *refused.VARIABLES]
    assert [name for name in names if not re.fullmatch("|".join(patterns), name)] == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"watermark_config": {"key": 1}}, "'watermark_config': tokens would not be drawn"),
        ({"spec_method": "ngram"}, "'spec_method': write it in speculative_config"),
        ({"data_parallel_rank": 0}, "'data_parallel_rank': .* start more workers"),
        ({"distributed_executor_backend": "ray"}, "'distributed_executor_backend'"),
        ({"attention_config": {"use_non_causal": True}}, "'attention_config.use_non_causal'"),
    ],
)
def test_a_refusal_names_the_argument_and_the_reason(arguments, named):
    with pytest.raises(SetupError, match=named):
        refused.check_arguments(arguments, lambda name: None)


@pytest.mark.vllm
@pytest.mark.model
@pytest.mark.parametrize(
    "engine", ["vllm-v2", pytest.param("vllm-official", marks=pytest.mark.wide)]
)
def test_a_cramped_engine_takes_the_context_that_fits_and_stays_exact(engine, tmp_path):
    args = CRAMPED | (SINCE_0_36 if engine == "vllm-official" else {})
    client, trainers = RolloutClient(tmp_path), [small.tiny(1), small.tiny(2)]

    def publish(model):
        return client.publish(model, small.tokenizer())

    with models.real_worker(tmp_path, engine, engine_args=args, max_model_len=-1) as worker:
        weights = publish(trainers[0])
        options = {"weights_dir": weights, "ignore_eos": True}
        # Two of these start in 5 blocks each and grow to 6, of the 11 that there are.
        prompts = [[first, *LONG_PROMPT[:154]] for first in (5, 6)]
        result = client.generate(prompts, max_tokens=12, top_k=9, return_kept_ids=True, **options)
        assert_kept_as_transformers_would(result, trainers[0], [TopKLogitsWarper(9)])
        scored = client.score(["a"] * 3, [p * 2 for p in (*prompts, [7] * 99)], weights_dir=weights)
        assert gap(scored, trainers[0]) < TOLERANCE

        context = int(re.search(r"a context of (\d+)", worker.log_path.read_text())[1])
        assert 300 < context <= 11 * 32 < CONTEXT
        last = client.generate([[7] * (context - 2)], max_tokens=9, **options)
        assert len(last.completions[0][0]) == 2

        def status():
            return read_status(Spool(tmp_path), worker.worker_id)

        assert_spans_match_their_versions(engine, client, status, trainers, publish)


@pytest.mark.vllm
@pytest.mark.model
def test_spare_adapter_slots_change_nothing_and_an_idle_engine_notices_a_dead_device(tmp_path):
    """Two matters at once, since each start of vLLM is slow."""
    spool, base = tmp_path / "spool", small.save(small.tiny(1), tmp_path / "base")
    client = RolloutClient(spool)
    env = {"PYTHONPATH": str(REPO), "DEVICE_DIES": str(tmp_path / "dies")}
    planted = "tests.support.engines.dead_device:LosesItsDevice"
    with models.real_worker(spool, "vllm", env, planted, engine_args=FOR_ADAPTERS) as worker:
        pids = set()
        for model in None, adapted(base, 1), adapted(base, 2), None:
            weights = client.publish(model) if model else base
            result = client.generate([LONG_PROMPT, "a"], weights_dir=weights, max_tokens=8)
            assert gap(result, model or base) < TOLERANCE
            pids.add(result.provenance[0].engine_pid)
        [pid] = pids
        (tmp_path / "dies").touch()
        until(lambda: read_status(Spool(spool), worker.worker_id).engine_pid != pid)
    assert "in check_device" in worker.log_path.read_text()


@pytest.mark.vllm
@pytest.mark.model
def test_a_hybrid_model_gets_no_more_sequences_than_it_has_state_blocks(tmp_path):
    """vLLM refuses more only with CUDA graphs, so this compares the two numbers."""
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    layers = ["linear_attention"] * 3 + ["full_attention"]
    model = small.tiny(1, "qwen3_5_text", num_hidden_layers=4, layer_types=layers, **linear)
    weights, spool = small.save(model, tmp_path / "weights"), tmp_path / "spool"
    settings = {"dtype": "bfloat16", "engine_args": {"kv_cache_memory_bytes": 32 * 2**20}}
    with models.real_worker(spool, "vllm", **settings) as worker:
        options = {"weights_dir": weights, "max_tokens": 4, "n_samples_per_prompt": 64}
        # Seeded, since bfloat16 puts a rare token further off than this.
        assert gap(RolloutClient(spool).generate(["a"], seed=0, **options), model) < 0.25
    limits = re.search(r"up to (\d+) sequences.* (\d+) cache blocks", worker.log_path.read_text())
    sequences, blocks = map(int, limits.groups())
    assert blocks < 256  # the limit that `LLM()` would ask for
    assert blocks / len(layers) / 2 < sequences <= blocks  # a sequence takes a block a layer here
