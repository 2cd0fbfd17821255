"""What goes in and what comes out, with a scripted engine."""

import gzip
import json
import math
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from rollout_client.jsonl_batch.chunks import Chunk
from rollout_client.jsonl_batch.input_file import Line
from rollout_client.jsonl_batch.row import Row

ROWS = [{"id": "a", "prompt": "héllo", "answer": 4}, {"id": 7, "prompt": [5, 6]}]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def test_each_row_gets_the_samples_that_one_large_request_would(job, served):
    prompts = [f"question {n}" for n in range(100)]
    job.write(*({"id": n, "prompt": prompt} for n, prompt in enumerate(prompts)))
    rows = job.run("--seed", 5, "--n-samples-per-prompt", 2)
    whole = served.generate(*prompts, seed=5, n_samples_per_prompt=2)
    assert [(row["line"], row["id"]) for row in rows] == [(n + 1, n) for n in range(100)]
    for name in "completions", "logprobs", "texts", "finish_reasons", "prompt_token_ids":
        assert [row[name] for row in rows] == getattr(whole, name)
    assert {(row["weights_id"], row["error"]) for row in rows} == {(whole.weights_id, None)}
    assert served.files() == []


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.rstrip().encode(),
        TEXT.replace("\n", " \t\n\n\ufeff").encode(),
    ],
    ids=["bom", "powershell", "cr", "no last newline", "blank lines and joined files"],
)
def test_files_as_people_save_them(job, data):
    job.input.write_bytes(data)
    found = [(row["id"], row["prompt_token_ids"]) for row in job.run()]
    assert found == [("a", list("héllo".encode())), (7, [5, 6])]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps(ROWS).encode(), "jq -c '.[]'"),
        (b"[\n" + TEXT.replace("\n", ",\n", 1).encode() + b"]", "jq -c '.[]'"),
        (json.dumps(ROWS[0], indent=2).encode(), "jq -c ."),
        (b"id,prompt\n1,hello\n", "line 1: the line is not JSON"),
        (gzip.compress(TEXT.encode(), mtime=0), "not UTF-8"),
    ],
    ids=["array", "array in lines", "indented", "csv", "gzip"],
)
def test_a_file_of_another_kind_is_refused_whole(job, data, cause):
    job.input.write_bytes(data)
    assert cause in job.refusal()
    assert not job.output.exists()


def test_an_empty_input_has_an_empty_output(job):
    job.write()
    assert job.run() == []


def test_other_columns_are_carried_and_a_clash_loses_nothing(job, caplog):
    clashing = {"texts": 1, "input_texts": 2, "line": 3, "error": "theirs", "batch_id": 4}
    odd = {"big": 2**70, "half": "\ud83d", "breaks": "a\u2028b\x85", "deep": {"x": [None]}}
    job.write({"prompt": "a", "messages": None, "gap": math.nan, "max_tokens": 9} | clashing | odd)
    [row] = job.run()
    assert {name: row[name] for name in odd} == odd
    assert math.isnan(row["gap"])
    renamed = "input_input_texts", "input_texts", "input_line", "input_error", "input_batch_id"
    assert [row[name] for name in renamed] == list(clashing.values())
    assert (row["id"], row["line"], row["texts"], row["error"]) == (None, 1, ["3 tokens"], None)
    assert "`max_tokens` is only carried through" in caplog.text


def test_a_column_of_images_that_no_part_takes_is_mentioned_once(job, caplog):
    job.write({"prompt": "a", "images": []}, *[{"prompt": "What is this?", "image": "cat.png"}] * 2)
    job.run()
    assert caplog.text.count("the model does not see the column `image` of line 2") == 1
    assert "`images`" not in caplog.text


def test_rows_whose_schemas_differ_only_in_order_do_not_share_a_request():
    def row(index, names):
        schema = {"properties": {name: {} for name in names}}
        return Row(Line(index + 1, index, ""), "a", 1, {"json_schema": schema}, False, None, None)

    chunk = Chunk([row(0, ["reasoning", "answer"])])
    assert chunk.takes(row(1, ["reasoning", "answer"]))
    assert not chunk.takes(row(1, ["answer", "reasoning"]))


def test_a_bad_row_becomes_an_error_row_and_the_rest_go_on(job, served):
    bad = {
        '{"prompt": "cut': "not JSON",
        "[1, 2]": "a row is a JSON object",
        '{"prompt": "a", "prompt": "b"}': "appears twice",
        '{"promt": "a"}': "did you mean 'promt'",
        '{"prompt": ""}': "nothing in `prompt`",
        '{"prompt": 5}': "must be one text",
        '{"prompt": ["a", "b"]}': "must be one text",
        '{"prompt": "\\ud83d"}': "not valid Unicode",
        '{"messages": "hi"}': "must be a list of messages",
        '{"messages": [{"content": "hi"}]}': "have a `role`",
        '{"prompt": "a", "messages": [{"role": "user"}]}': "--prompt-column",
        '{"prompt": [50000]}': "the prompt has the token id 50000",
        '{"prompt": "refuse"}': "scripted refusal",
        '{"prompt": "dead end", "id": "kept"}': "scripted dead end",
    }
    job.write(*(line for text in bad for line in ({"prompt": "good"}, text, "")))
    job.input.write_bytes(job.input.read_bytes() + '{"prompt": "é"}\n'.encode("cp1252"))
    *rows, last = job.run()
    assert [(row["error"], row["texts"]) for row in rows[::2]] == [(None, ["3 tokens"])] * len(bad)
    for place, (row, cause) in enumerate(zip(rows[1::2], bad.values(), strict=True)):
        assert cause in row["error"]
        assert (row["line"], row["texts"]) == (3 * place + 2, None)
    assert rows[-1]["id"] == "kept"
    assert "not UTF-8" in last["error"]
    assert served.files() == []


@pytest.mark.slow
def test_no_depth_of_nesting_stops_the_run(job):
    job.write(
        {"prompt": "a"}, *(f'{{"prompt":"a","x":{"[" * n}{"]" * n}}}' for n in range(1, 1100))
    )
    assert job.start().wait() == job.start().wait() == 0
    assert job.output.read_text().count("\n") == 1100


def test_the_prompt_may_be_in_any_column(job):
    job.write({"question": "ab", "prompt": "other"})
    assert job.run("--prompt-column", "question")[0]["prompt_token_ids"] == list(b"ab")


def test_a_terminal_shows_a_bar(job):
    job.write(*ROWS, "\x1b[2J")
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = job.start("--json", stderr=theirs, stdout=subprocess.PIPE, env=env)
    os.close(theirs)
    frames = bytearray()
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # EIO, once it has exited
        while data := terminal.read(4096):
            frames += data
    summary, shown = json.loads(process.communicate()[0]), frames.decode()
    assert "3 of 3 rows, 1 failed" in shown
    assert "━" in shown
    assert (summary["rows"], summary["failed"], summary["first_error"][:7]) == (3, 1, "line 3:")
