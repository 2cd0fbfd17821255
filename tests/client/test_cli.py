import json
import os
import subprocess

import pytest

from tests import scripted
from tests.support import BIN, REPO, Site


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("served")) as site:
        site.worker()
        yield site


def run(*arguments, stdin=None):
    command = [BIN / "rollout-spool", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=60)


def ask(site, verb, *arguments):
    return run(verb, "--spool", site.root, "--weights-dir", site.a, "--max-tokens", 2, *arguments)


def test_generate_prints_rollouts_and_progress_on_a_long_wait(served):
    done = ask(served, "generate", "slow 1.5", "--n-samples-per-prompt", 2, "--seed", 5)
    assert "prompt 0, sample 1: 2 tokens, logprob -2.00, length" in done.stdout
    assert "seed 5" in done.stdout
    assert "waiting 1 s: 1 worker" in done.stderr


def test_submit_then_collect_as_json(served):
    request_id = ask(served, "submit", "hi").stdout.strip()
    result = json.loads(run("collect", request_id, "--spool", served.root, "--json").stdout)
    assert (result["request_id"], result["logprobs"]) == (request_id, [[[-1.0, -1.0]]])


def test_a_request_can_come_from_stdin_with_flags_on_top(served):
    request = json.dumps({"weights_dir": str(served.b), "prompts": [[4]], "max_tokens": 9})
    done = run(
        "generate", "--spool", served.root, "--file=-", "--max-tokens=1", "--json", stdin=request
    )
    assert json.loads(done.stdout)["logprobs"] == [[[-2.0]]]


def test_cancel_then_collect_reports_the_code(served):
    ask(served, "submit", served.gated, "--request-id", "x")
    assert run("cancel", "x", "--spool", served.root).stdout == "x is cancelled\n"
    done = run("collect", "x", "--spool", served.root, "--json")
    assert (done.returncode, json.loads(done.stdout)["error_code"]) == (1, "cancelled")


def test_an_error_is_one_line_in_which_text_stays_text(served):
    done = ask(served, "generate", "hi", "--weights-dir", served.folder / "[red]\x1b[2J")
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "weights_not_found" in done.stderr
    assert "[red]\\x1b[2J" in done.stderr


def test_the_schema_requires_three_fields_and_allows_no_others():
    schema = json.loads(run("schema").stdout)["$defs"]["Request"]
    assert set(schema["required"]) == {"weights_dir", "prompts", "max_tokens"}
    assert schema["additionalProperties"] is False


def test_setup_leaves_a_folder_that_is_no_venv_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "is not a venv" in run("setup", "--venv", tmp_path).stderr
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_the_daemon_serves_until_sigterm_and_logs_to_stderr(site):
    command = [BIN / "rollout-worker", "--spool", site.root, "--engine", scripted.NAME]
    env = os.environ | {"PYTHONPATH": str(REPO)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert site.record(site.by_hand("x"))["logprobs"] == [[[-1.0] * 3]]
        finally:
            daemon.terminate()
        assert "answered request 'x'" in daemon.stderr.read()
    assert daemon.returncode == 0
