"""Real TRL, with no vLLM in its venv."""

import json
import os
import subprocess

import pytest
from peft import LoraConfig

from tests import models
from tests.client.trl_run import train
from tests.support import BIN, REPO

pytestmark = pytest.mark.model

GAP = "sampling/sampling_logp_difference/max"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save(models.tiny(1), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def spool(tmp_path_factory):
    with models.real_worker(folder := tmp_path_factory.mktemp("spool"), "transformers"):
        yield folder


def assert_in_step(logs):
    """At this learning rate, weights one step old would be far off."""
    assert len(logs) == 3
    assert any(entry["grad_norm"] > 0 for entry in logs[:2])
    assert max(entry[GAP] for entry in logs) < models.TOLERANCE


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 8}, {"peft_config": LoraConfig(target_modules="all-linear")}],
    ids=["plain", "top_k", "lora"],
)
def test_the_sampler_keeps_in_step_with_the_trainer(spool, model, tmp_path, options):
    assert_in_step(train(spool, model, tmp_path, **options)[0])


def test_the_importance_correction_reaches_the_loss(spool, model, tmp_path):
    # With this bound the correction masks every token, which only shows if it is applied.
    options = {"vllm_importance_sampling_mode": "token_mask"}
    logs, _ = train(spool, model, tmp_path, vllm_importance_sampling_clip_max=1e-9, **options)
    assert any(entry["reward_std"] > 0 for entry in logs)
    assert [entry["grad_norm"] for entry in logs] == [0, 0, 0]


@pytest.mark.vllm
def test_two_ranks_train_through_vllm(model, tmp_path):
    launch = [
        BIN / "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29641",
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with models.real_worker(tmp_path / "spool", "vllm"):
        command = [*launch, "-m", "tests.client.trl_run", tmp_path / "spool", model, tmp_path]
        subprocess.run(command, cwd=REPO, env=env, check=True, timeout=400)
    (logs, first), (_, second) = (
        json.loads((tmp_path / f"rank-{n}.json").read_text()) for n in "01"
    )
    assert_in_step(logs)
    assert len({tuple(ids) for ids in first + second}) == 12
    assert max(int(p.name) for p in (tmp_path / "spool/checkpoints/policy").iterdir()) == 3
