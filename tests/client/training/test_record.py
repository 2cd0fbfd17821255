"""`log=` and `stream.metrics`."""

import errno
import json
import os
import random
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from rollout_client import Episode, RequestError
from rollout_client.training.record import folder as files
from rollout_client.training.record import writer
from rollout_client.training.record.lines import RecordLine, plain
from tests.support.harness import REPO, until
from tests.support.trainers.agents import three_turns
from tests.support.trainers.learner import Learner, all_groups, numbered, restarted
from tests.support.trainers.records import heading, lines_in, new_record, reply, tasks_in


@pytest.fixture
def log(site):
    return site.folder / "log"


@pytest.fixture
def learner(site):
    site.worker()
    return Learner(site.client, site.folder)


def test_each_sample_has_a_line_and_so_has_what_was_left_out(learner, log):
    rows = [{"prompt": "a", "x": 1}, {"prompt": "drop"}, {"no": "prompt"}, {"prompt": [5, 6]}]
    options = {"group_size": 2, "reward": lambda *_: [0, 1], "max_staleness": 0, "log": log}
    options["keep_if"] = lambda group: group.index != 1
    with learner.stream(rows, **options) as stream:
        assert stream.metrics == {}
        learner.train(stream)
        metrics = stream.metrics
    assert metrics.pop("train/wait_s") == lines_in(log)[0]["wait_s"] > 0
    expected = {"step": 0, "groups": 2, "rollouts": 4, "dropped": 1, "failed": 1, "tied": 0}
    expected |= {"reward_mean": 0.5, "reward_std": 0.5, "staleness_mean": 0, "staleness_max": 0}
    expected |= {"tokens_mean": 3, "tokens_max": 3, "turns_mean": 1, "truncated": 1}
    assert metrics == {f"train/{key}": value for key, value in expected.items()}
    assert [(line["index"], line["status"], line["reward"]) for line in lines_in(log)] == [
        *((0, "used", 0), (0, "used", 1), (3, "used", 0), (3, "used", 1)),
        *((1, "dropped", 0), (1, "dropped", 1), (2, "failed", None)),
    ]
    first, _, of_ids, *_, dropped, failed = lines_in(log)
    assert first["messages"] == [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "3 tokens"},
    ]
    assert (first["task"], first["tokens"], first["prompt_tokens"]) == (rows[0], 3, 1)
    assert first["seconds"] > 0
    assert of_ids["messages"][0] == {"role": "user", "content": None, "token_ids": [5, 6]}
    assert "keep_if" in dropped["reason"]
    assert failed["reason"].startswith("invalid_prompt: the row has no 'prompt'")


@pytest.mark.parametrize("saves", [False, True])
def test_a_take_that_raises_leaves_the_reasons(site, learner, log, saves):
    rows = [{"no": "prompt"}] * 32 + ["a"]
    with learner.stream(rows, log=log) as stream:
        with pytest.raises(RequestError, match="all failed"):
            learner.train(stream)
        checkpoint = saves and learner.checkpoint(stream)
    assert len(lines_in(log, status="failed")) == 32
    if saves:
        all_groups(restarted(site, checkpoint), rows, log=log)
        assert [line["index"] for line in lines_in(log)] == list(range(33))


def test_a_line_names_the_steps_that_drew_it(learner, log):
    all_groups(learner, numbered(8), log=log)
    ages = [line["step"] - line["first_step"] for line in lines_in(log)]
    assert ages == learner.ages and max(ages) > 0


def test_a_rollout_has_its_turns_or_the_reason_that_it_failed(learner, log):
    async def agent(task, rollout):
        if rollout.index == 1:
            raise OSError("the sandbox is gone")
        return await three_turns(task, rollout)

    all_groups(learner, ["a"], agent=agent, group_size=2, min_group_size=1, retries=0, log=log)
    played, failed = lines_in(log)
    said = [message["content"] or message["token_ids"] for message in played["messages"]]
    assert said == [[97], "3 tokens", [1], "3 tokens", [2], "3 tokens"]
    assert (played["turns"], played["tokens"], played["prompt_tokens"]) == (3, 9, 3)
    assert list(played["info"]) == ["tokens"]
    assert (failed["rollout"], failed["status"], failed["reward"]) == (1, "failed", None)
    assert "the sandbox is gone" in failed["reason"] and "Traceback" in failed["info"]["detail"]


@pytest.mark.parametrize("parsed", [0, 1, 2])
def test_the_last_reply_is_there_once_whether_or_not_the_agent_parsed_it(learner, log, parsed):
    asked, told = {"role": "user", "content": "hi"}, {"role": "tool", "content": "ok"}
    answered = {"role": "assistant", "content": "3 tokens"}

    async def agent(task, rollout):
        for first in 1, 2:  # two histories that read the same
            await rollout.sample(episode := Episode([first], [0], [0.0], messages=[asked]))
            episode.messages += [answered, told][:parsed]
            episode.token_ids += [9] * (parsed == 2)
        return 1

    all_groups(learner, ["a"], agent=agent, log=log)
    [line] = lines_in(log)
    assert (line["messages"], line["forks"]) == ([asked, answered, told][: max(2, parsed + 1)], [])


async def plays_a_row(row, rollout):
    return await three_turns(row["prompt"], rollout)


@pytest.mark.parametrize("maker", [{"reward": lambda *_: [1]}, {"agent": plays_a_row}])
def test_take_waits_for_no_disk_and_the_trainer_may_change_its_groups(
    learner, log, monkeypatch, maker
):
    disk, write = threading.Event(), files._write
    monkeypatch.setattr(files, "_write", lambda *args: disk.wait() and write(*args))
    with learner.stream([{"prompt": "a"}], log=log, **maker) as stream:
        [group] = learner.train(stream)
        for held in group.task, group.rewards, group.rollouts[0].info, group.rollouts:
            held.clear()
        if group.result:
            group.result.texts[0].clear()
        assert lines_in(log) == []
        disk.set()
    [line] = lines_in(log)
    assert (line["task"], line["messages"][-1]["content"]) == ({"prompt": "a"}, "3 tokens")
    assert line["reward"] is not None and bool(line["info"]) == ("agent" in maker)


def evaluate(learner, log):
    options = {"name": "test", "max_tokens": 2, "reward": lambda *_: [1], "log": log}
    return learner.client.evaluate(["a"], weights_dir=learner.publish(), **options).result(60)


def test_a_restart_leaves_the_steps_and_evaluations_of_the_surviving_line(site, learner, log):
    with learner.stream(numbered(20), log=log) as stream:
        for step in range(5):
            evaluate(learner, log)
            learner.train(stream)
            if step == 1:
                checkpoint = learner.checkpoint(stream)
    learner = restarted(site, checkpoint)
    with learner.stream(numbered(20), log=log) as stream:
        learner.train(stream, 2)
    assert tasks_in(log) == learner.trained
    assert [line["step"] for line in lines_in(log, kind="evaluation")] == [0, 1, 2]
    assert [line["step"] for line in lines_in(log / ".abandoned")] == [3, 4, 2, 2, 3, 3, 4, 4]
    assert len({line["opened_at"] for line in lines_in(log, kind="step")}) == 2


def test_a_rollback_in_an_open_stream_takes_back_its_steps(learner, log):
    with learner.stream(numbered(20), log=log) as stream:
        learner.train(stream, 4)
        del learner.values[2:], learner.trained[2:]
        learner.train(stream)
    assert tasks_in(log) == learner.trained


def test_two_takes_at_one_step_both_stay_unless_a_restart_falls_between(site, learner, log):
    learner.publish()
    with learner.stream(numbered(20), log=log) as stream:
        first = [group.index for group in stream.take(60)]
        checkpoint = learner.checkpoint(stream)
        rest = [group.index for _ in range(2) for group in stream.take(60)]
    assert tasks_in(log) == first + rest
    learner = restarted(site, checkpoint)
    with learner.stream(numbered(20), log=log) as stream:
        learner.train(stream)
    assert tasks_in(log) == first + learner.trained


@pytest.mark.parametrize("unused", [1, 2])
def test_groups_that_a_restart_gives_again_are_there_once(site, learner, log, unused):
    with learner.stream(numbered(8), log=log) as stream:
        groups = learner.train(stream, 2)
        checkpoint = learner.checkpoint(stream) | {"stream": stream.state_dict(groups[:unused])}
    all_groups(restarted(site, checkpoint), numbered(8), log=log)
    assert sorted(tasks_in(log)) == list(range(8))


def test_a_line_that_was_given_up_comes_back_with_its_evaluations(site, learner, log):
    def live(learner, steps):
        with learner.stream(numbered(40), log=log) as stream:
            for _ in range(steps):
                evaluate(learner, log)
                learner.train(stream)
            return learner.checkpoint(stream)

    def first_steps():
        lines = [line for line in lines_in(log) if line["step"] < 3]
        return [(line["kind"], line["step"], line["weights_id"], line["index"]) for line in lines]

    fork = live(learner, 1)
    first_line = live(restarted(site, fork), 2)
    before = first_steps()
    live(restarted(site, fork), 3)
    assert first_steps() != before
    live(restarted(site, live(restarted(site, first_line), 1)), 1)
    assert first_steps() == before
    assert [line["step"] for line in lines_in(log, kind="evaluation")] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(6))
def test_the_record_is_that_of_whichever_checkpoint_was_restored(site, learner, log, seed):
    """Lives take groups ahead, and roll back without a restart."""
    dice, saved = random.Random(seed), [(None, [])]
    for _ in range(10):
        checkpoint, by_step = dice.choice(saved)
        learner, by_step = restarted(site, checkpoint), list(by_step)
        with learner.stream(numbered(200), log=log, max_staleness=0) as stream:
            for _ in range(dice.randint(1, 3)):
                if learner.step > 2 and dice.random() < 0.2:
                    del learner.values[-2:], by_step[-2:]
                groups = learner.train(stream)
                tasks, unused = [group.index for group in groups], dice.choice([0, 0, 1, 2])
                state = {"stream": stream.state_dict(groups[:unused])}
                saved.append((learner.checkpoint(stream) | state, [*by_step, tasks[unused:]]))
                by_step.append(tasks)
                assert tasks_in(log) == [task for tasks in by_step for task in tasks]


KILLED = """
import json, os, signal, sys, time
from rollout_client import RolloutClient
from tests.support.trainers.agents import three_turns
from tests.support.trainers.learner import Learner, numbered
spool, folder, log, with_agent = sys.argv[1:]
learner, fsync = Learner(RolloutClient(spool), folder), os.fsync
def slow_for_the_record(file):
    if str(getattr(file, "name", "")).startswith(log):
        time.sleep(0.3)
        if "-000002-" in file.name:
            os.kill(os.getpid(), signal.SIGKILL)
    fsync(file)
os.fsync = slow_for_the_record
with learner.stream(numbered(10), log=log, agent=three_turns if with_agent else None) as stream:
    learner.train(stream, 2)
    print(json.dumps([learner.checkpoint(stream), os.listdir(log)]), flush=True)
    learner.train(stream)
    time.sleep(60)
"""


@pytest.mark.slow
@pytest.mark.parametrize("agent", [pytest.param(None, marks=pytest.mark.wide), three_turns])
def test_a_kill_in_mid_write_loses_no_step_of_the_checkpoint_and_tears_none(site, log, agent):
    site.worker()
    command = [sys.executable, "-c", KILLED, site.root, site.folder, log, "yes" if agent else ""]
    killed = subprocess.run(command, cwd=REPO, stdout=subprocess.PIPE, timeout=120)
    checkpoint, at_the_checkpoint = json.loads(killed.stdout)
    assert killed.returncode == -9
    assert [name.endswith(".jsonl") for name in at_the_checkpoint] == [True, True]
    assert tasks_in(log) == checkpoint["trained"]
    all_groups(learner := restarted(site, checkpoint), numbered(10), log=log, agent=agent)
    assert tasks_in(log) == learner.trained and len(learner.trained) == 10
    assert list(log.glob(".*.tmp")) == []


def test_a_full_disk_ends_nothing_and_a_bounded_backlog_is_written_later(
    learner, log, monkeypatch, caplog
):
    is_full, fsync = True, os.fsync

    def refusing(file):
        if is_full and str(getattr(file, "name", "")).startswith(str(log)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(file)

    monkeypatch.setattr(os, "fsync", refusing)
    monkeypatch.setattr(writer, "_BACKLOG", 3)
    with learner.stream(numbered(20), log=log, groups_per_step=1) as stream:
        learner.train(stream, 5)
        assert evaluate(learner, log)[0].rewards == [1]
        stream.state_dict()
        assert list(log.iterdir()) == []
        is_full = False
    assert [line["step"] for line in lines_in(log)] == [0, 3, 4]
    for words in "No space left", "lacks step 1", "lacks step 2", "lacks the evaluation test":
        assert words in caplog.text


def test_a_disk_that_hangs_is_waited_for_once(monkeypatch):
    monkeypatch.setattr(writer, "_PATIENCE_S", 0.01)
    disk, written, backlog = threading.Event(), [], writer.RecordWriter()
    backlog.add("step 0", lambda: written.append(disk.wait()))
    backlog.flush()
    monkeypatch.setattr(writer, "_PATIENCE_S", 3600)
    backlog.flush()
    disk.set()
    until(lambda: written)


def test_a_log_that_is_no_folder_is_refused_at_once(site, log):
    log.touch()
    with pytest.raises(RequestError, match="`log` must be a folder"):
        Learner(site.client, site.folder).stream(["a"], log=log)


def test_images_and_what_is_not_data_take_a_few_words():
    @dataclass
    class Box:
        size: tuple

    task = {"image": Image.new("RGB", (640, 480)), "raw": bytes(10**6), 3: Box((1, np.int8(2)))}
    task |= {"url": "data:image/png;base64," + "A" * 3978, "pixels": np.zeros((99, 99))}
    task |= {"lock": threading.Lock(), "text": "é\ud800"}
    task["itself"] = task
    assert plain(task) == {
        "image": "<image of 640 x 480>",
        "raw": "<1,000,000 bytes>",
        "3": {"size": [1, 2]},
        "url": "<image of 3,000 bytes>",
        "pixels": "<array of shape (99, 99)>",
        "lock": "<lock>",
        "text": "é\\ud800",
        "itself": "<dict>",
    }


@pytest.mark.slow
def test_datasets_and_duckdb_read_the_folder_as_it_is(tmp_path):
    import datasets
    import duckdb

    record = new_record(tmp_path)
    failed = RecordLine(index=0, status="failed", reason="agent_failed: no", task=None)
    record.add(heading(0, kind="evaluation", name="test"), [failed])
    for step in range(40):  # more files without a reward than DuckDB samples
        record.add(heading(step), [reply(step, "2027-01-01", reward=None, task="2027-01-01")])
    shapes = ["text", [1, 2], {"a": {"b": 1}}, {"a": ["\ud800\0"]}, 7, {"a": float("nan")}]
    for step, shape in enumerate(shapes, 40):
        said = {"role": "assistant", "content": shape, "tool_calls": [shape]}
        record.add(heading(step), [failed, reply(1, said, 0.5, task=shape, info={"x": shape})])
    (record.path / ".step-000050.1.tmp").write_text('{"torn')
    (record.path / ".abandoned").mkdir()
    (record.path / ".abandoned/step-000051.jsonl").write_text('{"other": 1}')

    for where in {"data_dir": str(record.path)}, {"data_files": f"{record.path}/*.jsonl"}:
        [rows] = datasets.load_dataset("json", **where, cache_dir=tmp_path / "cache").values()
        assert (len(rows), sum(filter(None, rows["reward"]))) == (53, 3)
        assert json.loads(rows[4]["task"]) == shapes[2]
    query = f"count(*), sum(reward), max(messages->>'$[0].content') from '{record.path}/*.jsonl'"
    assert duckdb.sql(f"select {query}").fetchall() == [(53, 3, "question 9")]
