"""`doctor --model`, on real engines."""

import pytest
import torch
from safetensors.torch import load_file

from rollout_client.ops.doctor import reference
from tests import models
from tests.ops.support import run_json

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return models.save(models.tiny(1, tie_word_embeddings=True), tmp_path_factory.mktemp("tied"))


def verdicts(tmp_path, model, *arguments):
    flags = ("--create", "--min-free=1MB", "--model", model, *arguments)
    code, report = run_json("doctor", tmp_path / "spool", *flags)
    return code, {finding["check"]: finding["verdict"] for finding in report["findings"][-4:]}


def test_a_sound_engine_passes_at_the_tightest_tolerance(tmp_path, tied):
    code, found = verdicts(tmp_path, tied, "--engine=transformers", "--dtype=float32")
    assert (code, found["swapped vs fresh"], set(found.values())) == (0, "ok", {"ok"})


def test_a_stale_head_fails_even_at_the_loosest_and_the_swap_is_blamed(tmp_path, tied):
    assert verdicts(tmp_path, tied, "--engine=tests.ops.stale:StaleHead", "--dtype=bfloat16") == (
        3,
        {
            "model": "ok",
            "fresh vs transformers": "ok",
            "swapped vs transformers": "fail",
            "swapped vs fresh": "fail",
        },
    )


def test_the_decoy_differs_in_every_tensor_and_the_prompt_is_long(tmp_path):
    model = models.save(models.tiny(1, attention_bias=True), tmp_path / "model")
    prepared = reference.prepare(str(model), str(tmp_path / "decoy"), None, 16, False)
    real, decoy = (load_file(tmp_path / name / "model.safetensors") for name in ("model", "decoy"))
    assert "lm_head.weight" in real and real.keys() == decoy.keys()
    assert [name for name in real if torch.equal(real[name], decoy[name])] == []
    assert len(prepared["prompts"][0]) == 300
