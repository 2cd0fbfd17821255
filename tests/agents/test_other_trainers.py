"""Trainers that were written for `vllm serve`, unmodified, while a worker is killed."""

import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import AsyncGRPOConfig, AsyncGRPOTrainer

from rollout_spool.fs.layout import Spool
from tests import models, processes
from tests import small_models as small
from tests.agents.command import kill_in_a_call, serving
from tests.agents.test_clients import NO_TELEMETRY
from tests.client.test_trl_async import assert_on_policy
from tests.client.trl_async_run import logs_of, reward, without_a_gpu
from tests.models import TOLERANCE
from tests.support import BIN, REPO, missing, until

pytestmark = pytest.mark.model


@contextmanager
def preempted(spool, when, engine="transformers", **settings):
    """One worker. Once `when` holds, it is killed in a call, and only then is another started."""
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start():
            worker = models.real_worker(spool, engine, **settings)
            stack.callback(worker.stop, drain=False)
            return worker

        def replace(worker):
            until(lambda: when() or ended, 500)
            if not ended:
                kill_in_a_call(worker, spool)
                return start()
            return None

        ended = False
        second = pool.submit(replace, start())
        try:
            yield
        finally:
            ended = True
        assert second.result()


@pytest.mark.parametrize(
    ("engine", "filters"),
    [
        ("transformers", {}),
        ("transformers", {"top_k": 6, "top_p": 0.9}),
        pytest.param("vllm", {}, marks=[pytest.mark.wide, pytest.mark.vllm]),
    ],
)
def test_trls_own_asynchronous_trainer_with_lora(tmp_path, engine, filters):
    model, out = small.save(small.tiny(1), tmp_path / "model"), tmp_path / "out"
    spool, adapters = Spool(tmp_path / "spool").root, out / ".vllm_lora"
    chats = [[{"role": "user", "content": f"Number {n}:"}] for n in range(8)]
    with (
        preempted(spool, (adapters / "trl-policy-v2").exists, engine, max_model_len=60),
        serving(spool, model, "--vllm-admin", adapters) as served,
        without_a_gpu(),
    ):
        args = AsyncGRPOConfig(
            str(out),
            vllm_server_base_url=served.url,
            use_cpu=True,
            bf16=False,
            report_to="none",
            save_strategy="no",
            max_steps=4,
            max_staleness=0,
            learning_rate=1e-2,
            temperature=0.7,
            **{"num_generations": 4, "max_completion_length": 6, **filters},
        )
        lora = LoraConfig(target_modules="all-linear")
        data = Dataset.from_dict({"prompt": chats})
        (trainer := AsyncGRPOTrainer(str(model), reward, args, data, peft_config=lora)).train()
        metrics = httpx2.get(f"{served.url}/metrics").text
    assert trainer.args.token_budget == 60
    assert_on_policy(logs := logs_of(trainer), [1, 2, 3, 4])
    assert not any(entry.get("rollout/vllm_retry_count") for entry in logs)
    if filters:
        assert logs[0]["sampling/sampler_mass"] == pytest.approx(1, abs=1e-4)
    if engine == "vllm":  # by TRL's own pattern
        (size,) = re.findall(
            r'^vllm:cache_config_info\{.*kv_cache_size_tokens="(\d+)"', metrics, re.M
        )
        # A token has keys and values in 2 layers, of 2 heads with 32 floats.
        assert int(size) <= models.CPU_CACHE["kv_cache_memory_bytes"] // 1024 < 3 * int(size)


@pytest.mark.wide
def test_skyrls_tinker_server_driven_by_the_tinker_sdk(tmp_path):
    if not (venv := REPO / ".cache/agent-skyrl").exists():
        missing("the venv of SkyRL is not built; run make test-all")
    model, adapters = small.save(base := small.tiny(1), tmp_path / "model"), tmp_path / "adapters"
    spool = Spool(tmp_path / "spool").root
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    env = os.environ | NO_TELEMETRY | {"TINKER_TELEMETRY": "0", "JAX_PLATFORMS": "cpu"}
    env |= {"VIRTUAL_ENV": str(venv), "PATH": f"{venv}/bin:{BIN}:{os.environ['PATH']}"}
    env |= {"UV_OFFLINE": "1", "TMPDIR": str(tmp_path)}

    def is_up():
        assert not processes.has_exited(server)
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/api/v1/healthz").is_success

    with (
        preempted(spool, lambda: any(adapters.glob("*step1"))),
        serving(spool, model, "--vllm-admin", adapters) as served,
    ):
        command = ["uv", "run", "--no-project", "-m", "skyrl.tinker.api", "--backend", "jax"]
        command += ["--host", "127.0.0.1", "--port", str(port), "--base-model", model]
        command += ["--external-inference-url", served.url]
        command += ["--external-inference-lora-base", adapters]
        command += ["--checkpoints-base", tmp_path / "checkpoints"]
        command += ["--database-url", f"sqlite:///{tmp_path}/tinker.db"]
        command += ["--backend-config", '{"max_lora_adapters": 2, "max_lora_rank": 8}']
        server = subprocess.Popen(command, env=env, cwd=tmp_path, start_new_session=True)
        try:
            until(is_up, 200)
            program = Path(__file__).parent / "programs/tinker_training.py"
            training = [venv / "bin/python", program, url, model]
            output = subprocess.check_output(training, env=env, timeout=450)
        finally:
            processes.kill_group(server)

    def gaps(sample):
        """To the trainer's logprobs, and to the untrained model's."""
        tokens, sampled = sample["tokens"], torch.tensor(sample["sampled"])
        logits = models.logits_of(base, [5, 6, 7, 8], tokens)
        others = torch.tensor(sample["trained"]), logits.log_softmax(1)[range(len(tokens)), tokens]
        return [float((sampled - other).abs().max()) for other in others]

    steps = torch.tensor([list(map(gaps, step)) for step in json.loads(output.splitlines()[-1])])
    to_trainer, to_base = steps.amax(1).T
    assert to_trainer.max() < TOLERANCE
    assert (to_base > TOLERANCE).tolist() == [False, True, True]
