"""Each example, briefly, on a tiny model."""

import json
import os
import subprocess
import sys

import pytest

from tests import models
from tests.support import REPO

EXAMPLES = REPO / "extras/examples"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save(models.tiny(1), tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(model, tmp_path):
    def run(name, *arguments):
        env = os.environ | {"ROLLOUT_ENGINE_VENV": str(tmp_path / "none")}
        command = [sys.executable, EXAMPLES / name, *arguments]
        if name != "plot_grpo.py":
            command += ["--spool", tmp_path / "spool", "--model-name", model]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=300)

    return run


@pytest.mark.model
def test_plain_grpo_and_its_plot(run, tmp_path):
    output = run("grpo.py", "--steps=3", "--prompts=1", "--sync-every=2")
    lines = [json.loads(line) for line in output.splitlines()]
    assert ["held_out" in line for line in lines] == [True, False, False, True]
    assert max(line["kl"] for line in lines[:-1]) < 1e-6
    assert sorted(os.listdir(tmp_path / "spool/checkpoints/policy"))[-1] == "00000003"
    (tmp_path / "log").write_text(output)
    run("plot_grpo.py", "log", "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.model
def test_asynchronous_grpo(run):
    lines = [
        json.loads(line) for line in run("grpo_async.py", "--steps=3", "--prompts=1").splitlines()
    ]
    assert [line["step"] for line in lines] == [0, 1, 2]
    assert all(0 <= line["behind"] <= 2 and line["kl"] < 0.01 for line in lines)


@pytest.mark.model
def test_trl(run):
    assert "sampling/importance_sampling_ratio/mean" in run(
        "trl_grpo.py", "--steps=1", "--prompts=1"
    )


@pytest.mark.model
def test_the_tool_loop(run):
    assert "<|im_start|>tool" in run("tool_loop.py")


@pytest.mark.model
def test_training_an_agent_through_the_gateway(run):
    output = run("train_agent.py", "--steps=2", "--prompts=1")
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["step"] for line in lines] == [0, 1]
    assert max(line["kl"] for line in lines) < 1e-6


def test_a_request_from_the_shell(site):
    site.worker()
    output = subprocess.check_output([EXAMPLES / "request.sh", site.root, site.a], timeout=60)
    assert json.loads(output)["logprobs"] == [[[-1.0] * 8]]
