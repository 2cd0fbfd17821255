import json
import os
import re
import subprocess
import time

import pytest
from typer.testing import CliRunner

from rollout_client.cli.commands import app
from rollout_spool import __version__
from rollout_spool.launch.flags import flag, read_flags
from rollout_spool.records import request
from tests.support import scripted
from tests.support.harness import BIN, REPO, Site


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("served")) as site:
        site.worker()
        yield site


def run(*arguments, stdin=None, stdout=subprocess.PIPE):
    command = [BIN / "rollout-spool", *map(str, arguments)]
    streams = {"input": stdin, "stdout": stdout, "stderr": subprocess.PIPE}
    return subprocess.run(command, text=True, timeout=60, **streams)


def ask(site, verb, *arguments, **streams):
    common = ["--spool", site.root, "--weights-dir", site.a, "--max-tokens", 2]
    return run(verb, *common, *arguments, **streams)


def test_generate_prints_rollouts_and_progress_on_a_long_wait(served, tmp_path):
    gate, began = tmp_path / "gate", time.monotonic()
    command = [BIN / "rollout-spool", "generate", f"until {gate}", "--n-samples-per-prompt=2"]
    command += ["--spool", served.root, "--weights-dir", served.a, "--max-tokens=2", "--seed=5"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--timeout=60"], **pipes) as asking:
        progress = asking.stderr.readline()
        gate.touch()
        printed = asking.communicate()[0]
    assert "prompt 0, sample 1: 2 tokens, logprob -2.00, length" in printed
    assert "seed 5" in printed
    waited = re.match(r"waiting (\d+) s: 1 worker", progress)
    assert waited and 1 <= int(waited[1]) <= round(time.monotonic() - began), progress


def test_submit_then_collect_as_json(served):
    request_id = ask(served, "submit", "hi").stdout.strip()
    result = json.loads(run("collect", request_id, "--spool", served.root, "--json").stdout)
    assert (result["request_id"], result["logprobs"]) == (request_id, [[[-1.0, -1.0]]])


def test_a_request_can_come_from_stdin_with_flags_on_top(served):
    fields = json.dumps({"weights_dir": str(served.b), "prompts": [[4]], "max_tokens": 9})
    done = run(
        "generate", "--spool", served.root, "--file=-", "--max-tokens=1", "--json", stdin=fields
    )
    assert json.loads(done.stdout)["logprobs"] == [[[-2.0]]]


def test_cancel_then_collect_reports_the_code(served):
    ask(served, "submit", served.gated, "--request-id", "x")
    assert run("cancel", "x", "--spool", served.root).stdout == "x is cancelled\n"
    done = run("collect", "x", "--spool", served.root, "--json")
    assert (done.returncode, json.loads(done.stdout)["error_code"]) == (1, "cancelled")


def test_discard_frees_an_id(site):
    site.submit(request_id="x")
    assert run("discard", "x", "--spool", site.root).stdout == "x is discarded\n"
    assert site.files() == []


@pytest.mark.slow
@pytest.mark.parametrize("style", [[], ["--json"]])
def test_a_result_stays_until_it_has_been_written_out(served, tmp_path, style):
    with open("/dev/full", "w") as full:
        done = ask(served, "generate", "hi", *style, stdout=full)
        [request_id] = re.fullmatch(
            r"(?:waiting .*\n)*.*No space left.*; collect (\S+) again\n", done.stderr
        ).groups()
        collect = ["collect", request_id, "--spool", served.root, *style]
        assert run(*collect, stdout=full).returncode == 1
    with open(tmp_path / "out", "w") as file:
        assert run(*collect, stdout=file).returncode == 0
    assert "2 tokens" in (tmp_path / "out").read_text()
    assert f"results/{request_id}.json" not in served.files()


def test_flags_take_what_people_type(site):
    flags = ["--stop", "</answer>", "--stop", "[/INST]", "--top-k", -1, "--max-tokens", "3,4"]
    ask(site, "submit", "a", "b", "--request-id=x", *flags, "--logit-bias", '{"5": -100}')
    parsed = request.parse((site.root / "requests/x.json").read_bytes())
    assert (parsed.stop, parsed.top_k) == (["</answer>", "[/INST]"], 0)
    assert (parsed.max_tokens, parsed.logit_bias) == ([3, 4], {5: -100})


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *[("stop", text, [text]) for text in ["42", "null", "a,b", '"', " ", "[1]", "\n"]],
        ("stop", '["a", "\\n"]', ["a", "\n"]),
        ("stop", '"a","b"', ["a", "b"]),
        ("stop_token_ids", "1,2", [1, 2]),
        ("max_tokens", "8", 8),
        ("max_tokens", "[8]", [8]),
    ],
)
def test_a_flag_is_text_where_text_is_meant(name, typed, meant):
    assert read_flags(request.Request, {name: typed}) == {name: meant}


@pytest.mark.parametrize(
    ("arguments", "stdin", "hint"),
    [
        (["hi", "--model", "m"], None, "there is no --model; give --weights-dir"),
        (["--file=-"], '{"prompt": "a"}\n{"prompt": "b"}\n', 'JSONL.*{"prompts": \\["first"'),
        (["hi", "--stop", '["a"'], None, "as stop, which takes JSON"),
    ],
)
def test_a_wrong_form_is_answered_with_the_right_one(site, arguments, stdin, hint):
    done = ask(site, "generate", *arguments, stdin=stdin)
    assert (done.returncode, site.files()) == (1, [])
    assert re.search(hint, done.stderr)


def test_generate_makes_no_spool_of_a_mistyped_path(site):
    done = ask(site, "generate", "hi", "--spool", site.folder / "spol")
    assert "check --spool" in done.stderr
    assert not (site.folder / "spol").exists()


def test_generate_waits_for_a_spool_that_a_daemon_is_about_to_make(site):
    spool, env = site.folder / "new", os.environ | {"PYTHONPATH": str(REPO)}
    script = f"read go; exec {BIN}/rollout-worker --spool={spool} --engine={scripted.NAME}"
    command = [BIN / "rollout-spool", "generate", "hi", "--max-tokens=1", "--timeout=60"]
    command += ["--spool", spool, "--weights-dir", site.a]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, env=env) as daemon:
        try:
            with subprocess.Popen(command, **pipes) as asking:
                first_line = asking.stderr.readline()
                daemon.stdin.close()
                assert "1 tokens" in asking.communicate()[0]
        finally:
            daemon.terminate()
    assert "is starting rollout-worker" in first_line


def test_help_at_80_columns_has_whole_names_and_sentences():
    def help_of(*command):
        text = CliRunner().invoke(app, [*command, "--help"], env={"COLUMNS": "80"}).output
        assert max(map(len, text.splitlines())) <= 80
        assert not re.search(r"…|\w\.\.\.$", text, re.MULTILINE)
        return " ".join(text.split())

    assert "End a request and remove its record, so that its id is free." in help_of()
    assert "handing its requests back, and forget the pool." in help_of("pool")
    assert "--engine-args" in help_of("pool", "launch")
    shown = help_of("generate").split()
    assert {name for name in request.Request.__struct_fields__ if flag(name) not in shown} == {
        "prompts",
        *request.SET_BY_THE_CLIENT,
    }


def test_version():
    assert run("--version").stdout == f"rollout-spool {__version__}\n"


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
