"""`doctor --model`, on real engines."""

import os

import pytest
import torch
from safetensors.torch import load_file

from rollout_client import RolloutClient
from rollout_client.cli.doctor import reference
from rollout_client.cli.doctor.proof import check_model
from rollout_client.cli.doctor.stack import Stack
from rollout_spool.launch.settings import WorkerSettings
from tests import small_models as small
from tests.ops.support import run_json

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return small.save(small.tiny(1, tie_word_embeddings=True), tmp_path_factory.mktemp("tied"))


def test_a_sound_engine_passes_at_the_tightest_tolerance(tmp_path, tied):
    published = os.fspath(RolloutClient(tmp_path / "real").publish(tied))
    stack = Stack(WorkerSettings(engine="transformers", dtype="float32"))
    findings = list(check_model(stack, tmp_path, published))
    assert [finding.verdict for finding in findings] == ["ok"] * 4, findings


def test_a_stale_head_fails_even_at_the_loosest_and_the_swap_is_blamed(tmp_path, tied):
    flags = ("--engine=tests.worker.stale_head:transformers", "--dtype=bfloat16", "--min-free=1MB")
    code, report = run_json("doctor", tmp_path / "spool", "--create", "--model", tied, *flags)
    failed = {f["check"]: f["advice"] for f in report["findings"] if f["verdict"] == "fail"}
    assert (code, failed.keys()) == (3, {"swapped vs transformers", "swapped vs fresh"})
    assert all("survives a swap" in advice for advice in failed.values())


def test_the_decoy_differs_in_every_tensor_and_the_prompt_is_long(tmp_path):
    model = small.save(small.tiny(1, attention_bias=True), tmp_path / "model")
    prepared = reference.prepare(str(model), str(tmp_path / "decoy"), None, 16, False)
    real, decoy = (load_file(tmp_path / name / "model.safetensors") for name in ("model", "decoy"))
    assert "lm_head.weight" in real and real.keys() == decoy.keys()
    assert [name for name in real if torch.equal(real[name], decoy[name])] == []
    assert len(prepared["prompts"][0]) == 300
