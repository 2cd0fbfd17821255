"""What holds for vLLM alone. The rest is in the contract suite."""

import os
import subprocess

import pytest

from rollout_client import RolloutClient, WorkerError
from tests import models
from tests import small_models as small
from tests.support import REPO, VLLM_PYTHON, all_gone, family, until
from tests.worker.contract.test_checkpoints import assert_a_b_a_is_exact

pytestmark = [pytest.mark.vllm, pytest.mark.model]


def test_tensor_parallel_2_under_torchrun_in_an_awkward_place(tmp_path, monkeypatch):
    """Several hazards at once, since each start of vLLM takes a minute."""
    a, b = (small.save(small.tiny(s, tie_word_embeddings=True), tmp_path / str(s)) for s in (1, 2))
    long_tmp = tmp_path / ("t" * 150)
    long_tmp.mkdir()
    for name in ("dl", "json", "vllm"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported from the trainer')")
    monkeypatch.chdir(tmp_path)
    launcher = {"RANK": 3, "LOCAL_RANK": 3, "WORLD_SIZE": 8, "MASTER_ADDR": "127.0.0.1"}
    launcher |= {"MASTER_PORT": 1, "TORCHELASTIC_USE_AGENT_STORE": True, "PYTHONPATH": tmp_path}
    for name, value in launcher.items():
        monkeypatch.setenv(name, str(value))
    env = {"VLLM_CPU_OMP_THREADS_BIND": "0|1", "TMPDIR": str(long_tmp)}
    client = RolloutClient(tmp_path / "spool")

    def generate(*prompts, **fields):
        return client.generate(list(prompts), max_tokens=8, **fields)

    settings = {"tp": 2, "engine_args": {"distributed_executor_backend": "mp"}}
    with models.real_worker(tmp_path / "spool", "vllm", env, **settings) as worker:
        assert_a_b_a_is_exact(generate, a, b)
        processes = family(worker.pid)
        assert sum("Worker" in " ".join(p.cmdline()) for p in processes) == 2
        processes[0].kill()
        until(lambda: all_gone(processes), timeout=5)


def test_a_mistaken_engine_argument_is_a_start_up_error(tmp_path):
    with pytest.raises(WorkerError, match="did you mean 'max_num_seqs'"):
        models.real_worker(tmp_path, "vllm", engine_args={"max_num_seq": 8})


def test_a_vllm_that_fails_at_import_gives_its_real_cause(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so.13: no such file')")
    with pytest.raises(WorkerError, match=r"failed to start: ImportError: libcudart"):
        models.real_worker(tmp_path / "spool", "vllm", {"PYTHONPATH": str(tmp_path)})


def test_vllm_has_all_that_the_engine_reaches_for_and_no_setting_that_is_unreviewed():
    both = "from tests.worker import vllm_settings as a, vllm_surface as b; a.main(); b.main()"
    env = os.environ | {"PYTHONPATH": f"{REPO}:{REPO}/spool"}
    output = subprocess.check_output([VLLM_PYTHON, "-c", both], env=env, text=True)
    assert "are all reviewed" in output
    assert "has all" in output
