"""TRL's real asynchronous trainer, with no vLLM in its venv and no server."""

import asyncio
import json
import os
import re
import subprocess
import sys
import traceback
from dataclasses import replace

import pytest
import trl
from peft import LoraConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, DataCollatorForRollout

from rollout_client import RolloutClient, SetupError
from rollout_client.trl.sampler import RunSampler, SamplerPlan
from rollout_spool.checkpoints import manifest
from rollout_spool.fs.layout import Spool
from rollout_spool.queue import claims
from tests.support import models
from tests.support import small_models as small
from tests.support.engines.arguments import CRAMPED
from tests.support.harness import BIN, REPO, all_gone, family, until
from tests.support.trainers.checks import GAP, assert_on_policy
from tests.support.trainers.trl_async_run import Recording, build, logs_of, without_a_gpu

pytestmark = pytest.mark.model

CONTEXT = 60


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small.save(small.tiny(1, max_position_embeddings=CONTEXT), tmp_path_factory.mktemp("m"))


@pytest.fixture(scope="module")
def spool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spool")
    with models.real_worker(folder, "transformers", max_model_len=-1), without_a_gpu():
        yield folder


def head(spool):
    return manifest.head_of(f"{spool}/checkpoints/policy")


def requests_in(spool):
    return claims.all_ids(Spool(spool))


def test_full_weights_train_on_policy_before_and_after_a_rollback(spool, model, tmp_path):
    trainer = build(spool, model, tmp_path, save_strategy="steps", save_steps=1, token_budget=None)
    trainer.train()
    assert trainer.args.token_budget == CONTEXT
    assert_on_policy(logs := logs_of(trainer), [1, 2, 3])
    assert all(logs[0][f"spool/{name}_s"] > 0 for name in ("publish", "wait", "draw"))
    assert logs[0]["sampling/sampler_mass"] > 0
    assert not requests_in(spool)
    before = head(spool)
    assert before.witness
    assert [point.step for point in before.history.points] == [0, 1, 2, 3]

    client, plan = RolloutClient(spool), SamplerPlan(str(spool), 2, "policy", {})
    left_by_a_killed_trainer, someone_elses = (
        client.submit(["a"], weights_dir=model, max_tokens=1, request_id=name)
        for name in (f"{plan.label.stem}.1", "other")
    )
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_on_policy(logs_of(trainer), [1, 2, 3])
    assert left_by_a_killed_trainer not in requests_in(spool)
    client.collect(someone_elses)
    assert not requests_in(spool)
    points = head(spool).history.points
    assert points[:2] == before.history.points[:2]
    assert [(p.step, p.version > before.version) for p in points[2:]] == [(2, True), (3, True)]


class FirstPromptOnly(AsyncRolloutLoop):
    def filter_prompt(self, row_index, row, epoch):
        return row_index == 0

    async def generate_one_turn(self, prompt_ids):
        return await super().generate_one_turn([*prompt_ids, 7, 7, 7])


def test_lora_with_filters_and_a_users_loop_runs_ahead_within_the_bound(
    spool, model, tmp_path, monkeypatch
):
    ages, steps, collate = [], [], DataCollatorForRollout.__call__

    def noting(collator, examples):
        steps.append(min(sample["metrics"]["sample/step"] for sample in examples[0][0].samples))
        return collate(collator, examples)

    monkeypatch.setattr(DataCollatorForRollout, "__call__", noting)

    class Custom(Recording):
        loop_cls = FirstPromptOnly

        def compute_loss(self, *positional, **options):
            ages.append(self.state.global_step - steps.pop(0))
            return super().compute_loss(*positional, **options)

    lora = LoraConfig(target_modules="all-linear")
    options = {"top_k": 6, "top_p": 0.9, "max_staleness": 1, "max_steps": 8}
    options["learning_rate"] = 2e-3  # at 1e-2, eight steps on one prompt can leave one answer
    trainer = build(spool, model, tmp_path, Custom, lora, {"keep": 1}, token_budget=None, **options)
    trainer.train()
    assert trainer.args.token_budget == CONTEXT
    logs = logs_of(trainer)
    assert_on_policy(logs[:1], [1])
    assert logs[0]["sampling/sampler_mass"] == pytest.approx(1, abs=1e-4)
    assert max(ages) == 1
    assert all(
        entry[GAP] < models.TOLERANCE for entry, age in zip(logs, ages, strict=True) if not age
    )
    for row in trainer.rows:
        assert "Number 0:" in small.tokenizer().decode(row)
        assert row.count(7) >= 3
    assert head(spool).base
    assert not requests_in(spool)


@pytest.mark.wide
def test_the_default_budget_is_a_workers_own_limit(model, tmp_path):
    with models.real_worker(tmp_path / "spool", "transformers", max_model_len=50), without_a_gpu():
        (trainer := build(tmp_path / "spool", model, tmp_path, token_budget=None)).train()
    assert trainer.args.token_budget == 50
    assert_on_policy(logs_of(trainer), [1, 2, 3])


class Straggling(AsyncRolloutLoop):
    """The second prompt waits for three steps, and then meets a fault that is not its own."""

    async def generate_one_turn(self, prompt_ids):
        if number_in(prompt_ids) == 1:
            while self.model_version < 3:
                await asyncio.sleep(0.05)
            self._plan.options["regex"] = "a"  # which this worker cannot serve
        return await super().generate_one_turn(prompt_ids)


def number_in(token_ids):
    return int(re.search(r"Number (\d+):", small.tokenizer().decode(token_ids))[1])


@pytest.mark.wide
@pytest.mark.skipif(trl.__version__.startswith("1.20."), reason="its checkpoints name no groups")
def test_a_fault_stops_training_and_a_resumed_epoch_has_each_unused_prompt(spool, model, tmp_path):
    class Faulty(Recording):
        loop_cls = Straggling

    options = {"max_steps": -1, "num_train_epochs": 1, "max_staleness": 1000, "prompts": 40}
    options |= {"save_strategy": "steps", "save_steps": 3, "learning_rate": 1e-4}
    first = build(spool, model, tmp_path, Faulty, **options)
    with pytest.raises(RuntimeError) as caught:
        first.train()
    assert "regex" in "".join(traceback.format_exception(caught.value))
    assert not requests_in(spool)
    used = set(map(number_in, first.rows[:3]))
    assert 1 not in used and max(used) > 1
    second = build(spool, model, tmp_path, **options | {"save_strategy": "no"})
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    trained = list(map(number_in, second.rows))
    assert 1 in trained
    assert not used & set(trained[:20])  # the next epoch may begin before this one has ended


class LongerLater(AsyncRolloutLoop):
    """From its second step on, its samples are longer than the worker's context."""

    async def generate_one_turn(self, prompt_ids):
        turn = await super().generate_one_turn(prompt_ids)
        return replace(turn, prompt_ids=[7] * CONTEXT * bool(self.model_version) + prompt_ids)


@pytest.mark.wide
def test_the_default_budget_grows_for_a_longer_sample_as_from_a_later_worker(
    spool, model, tmp_path
):
    class Custom(Recording):
        loop_cls = LongerLater

    (trainer := build(spool, model, tmp_path, Custom, token_budget=None)).train()
    assert [len(row) > CONTEXT for row in trainer.rows] == [False, True, True]
    assert not any("batch/dropped_oversize_count" in entry for entry in logs_of(trainer))


@pytest.mark.parametrize("weights", ["lora", pytest.param("full", marks=pytest.mark.wide)])
def test_two_ranks(spool, model, tmp_path, weights):
    launch = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch += ["--master-port=29642", "-m", "tests.support.trainers.trl_async_run"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [*launch, spool, model, tmp_path, weights, "3"]
    subprocess.run(command, cwd=REPO, env=env, check=True, timeout=400)
    (logs, first), (_, second) = (
        json.loads((tmp_path / f"rank-{n}.json").read_text()) for n in "01"
    )
    assert_on_policy(logs, [1, 2, 3])
    assert len(set(map(tuple, first + second))) == 6
    assert head(spool).step == 3
    assert not requests_in(spool)


@pytest.mark.wide
def test_a_killed_trainer_leaves_no_process_and_no_request(site, model, tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests.support.trainers.trl_async_run",
        site.root,
        model,
        tmp_path,
    ]
    site.client.sleep(site.worker().worker_id)  # so that the requests stay
    with subprocess.Popen([*command, "full", "1000"], cwd=REPO) as trainer:
        try:
            until(lambda: requests_in(site.root), 300)
            processes = family(trainer.pid)
        finally:
            trainer.kill()
    until(lambda: all_gone(processes))
    assert len(processes) > 1
    assert not requests_in(site.root)


@pytest.mark.wide
@pytest.mark.vllm
def test_through_vllm(tmp_path):
    model = small.save(small.tiny(1), tmp_path / "model")
    env = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
    small_cache = {"max_model_len": -1, "engine_args": CRAMPED}
    spool, options = tmp_path / "spool", {"weight_sync_steps": 2, "token_budget": None}
    with models.real_worker(spool, "vllm", env, **small_cache), without_a_gpu():
        with pytest.raises(SetupError, match=r"top_k=0.* V1"):
            build(spool, tmp_path / "no model", tmp_path, top_k=20)
        (trainer := build(spool, model, tmp_path, max_steps=4, **options)).train()
    assert 0 < trainer.args.token_budget < trainer.model.config.max_position_embeddings
    logs = logs_of(trainer)
    assert_on_policy(logs[::2], [1, 3])
    assert [point.step for point in head(spool).history.points] == [0, 2, 4]


def test_the_sampler_outlives_its_version_and_not_its_trainers_hold_on_the_run(site):
    site.worker()
    site.client.publish(site.a, step=0)
    plan = SamplerPlan(str(site.root), 60, "policy", {"max_tokens": 3})
    sampler = RunSampler(plan)
    site.client.publish(site.b, step=1, keep=1)  # which prunes the version that the sampler knows
    assert asyncio.run(sampler.draw([5], 0, None)).oldest_step == 1
    code = (
        "import sys, rollout_client as r; r.RolloutClient(sys.argv[1]).publish(sys.argv[2], step=2)"
    )
    subprocess.run([sys.executable, "-c", code, site.root, site.a], check=True)
    with pytest.raises(SetupError, match=r"another trainer .* has published version 3"):
        asyncio.run(sampler.draw([5], 1, None))
    sampler.close()
    assert not requests_in(site.root)


def test_a_rollout_that_is_cancelled_takes_its_request_with_it_and_no_other(site):
    site.client.publish(site.a, step=0)
    plans = [SamplerPlan(str(site.root), 600, "policy", {"max_tokens": 3}) for _ in range(2)]
    sampler, other = map(RunSampler, plans)

    async def until_there_are(count):
        await asyncio.to_thread(until, lambda: len(requests_in(site.root)) == count)

    async def rollouts():
        cancelled, kept = (
            asyncio.create_task(each.draw([5], 0, None)) for each in (sampler, other)
        )
        await until_there_are(2)
        cancelled.cancel()
        await until_there_are(1)
        sampler.close()
        await asyncio.to_thread(site.worker)
        assert (await kept).logprobs == [[[-1.0] * 3]]
        await until_there_are(0)

    asyncio.run(rollouts())
    other.close()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"publish": {"step": 1}}, "`step`"),
        ({"num_sampler_logprobs": 200}, "num_sampler_logprobs"),
        ({"peft_config": LoraConfig(target_modules=["q_proj"], use_dora=True)}, "use_dora"),
        ({"peft_config": LoraConfig(target_modules=["embed_tokens"])}, "target_modules"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(spool, model, tmp_path, options, named):
    with pytest.raises(SetupError, match=named):
        build(spool, model, tmp_path, **options)


def test_raw_logprobs_are_refused_before_loading(site, tmp_path):
    site.worker(logprobs="raw")
    with pytest.raises(SetupError, match=r'temperature.*logprobs="raw"'):
        build(site.root, tmp_path / "no model", tmp_path)
