"""A user's program of the first release. It prints what each call gave. Never update it.

python trainer.py SPOOL FOLDER
"""

import asyncio
import json
import os
import random
import sys
import time
from pathlib import Path

import first_engine
import msgspec

import rollout_client
from rollout_client import RolloutClient, RolloutError, to_tensors
from rollout_client.aio import AsyncRolloutClient

spool, folder = map(Path, sys.argv[1:])
client = RolloutClient(spool, worker_wait_s=60)
plain = first_engine.save(folder / "plain", 1)
usual = {"weights_dir": plain, "max_tokens": 3, "seed": 7}
seen = {"imported_from": rollout_client.__file__}

FIELDS = """completions logprobs texts finish_reasons stop_reasons skipped_prompts metadata seed
    n_samples_per_prompt logprob_convention weights_version error error_code""".split()  # noqa: SIM905


def note(name, call):
    try:
        result = call()
    except RolloutError as error:
        seen[name] = [type(error).__name__, error.code]
        return
    seen[name] = {field: getattr(result, field) for field in FIELDS} | {
        "prompt_token_ids": result.prompt_token_ids,
        "first_prompts": [part.first_prompt for part in result.provenance],
        "content_id": result.weights_version and result.weights_id,
        "spans": msgspec.to_builtins(result.weight_spans),
        "input_ids": to_tensors(result, framework="numpy").input_ids.tolist(),
    }


def generate(name, *prompts, **options):
    note(name, lambda: client.generate(list(prompts), **usual | options, timeout=120))


def publish(value):
    saved = first_engine.save(folder / "trainer", value)
    (saved / "model.safetensors").write_bytes(bytes([value]) + random.Random(0).randbytes(100_000))
    return client.publish(saved, delta=True)


generate("plain", "hello", [1, 2, 3], n_samples_per_prompt=2, metadata={"step": 3})
generate("split", "a", "b", "c", "d", n_samples_per_prompt=16)
generate(
    "options",
    "hello",
    temperature=0.5,
    top_p=0.9,
    top_k=5,
    min_p=0.1,
    min_tokens=1,
    repetition_penalty=1.1,
    stop=["never"],
    stop_token_ids=[49_999],
    ignore_eos=True,
    return_text=False,
    skip_long_prompts=True,
    priority=2,
    deadline_s=600,
)

vision = first_engine.save(folder / "vision", 2)
(vision / "preprocessor_config.json").write_text("{}")
(vision / "additional_chat_templates").mkdir()
(vision / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
generate("folder with a processor", "hello", weights_dir=vision)

for value in 3, 4, 5:
    published = publish(value)
    generate(f"{published.kind} {published.version}", "hello", weights_dir=published)
generate("follow", "hello", weights_dir=published, follow=True)

twice = [client.submit(["hello"], request_id="step-1", **usual) for _ in range(2)]
note("kept", lambda: client.collect(twice[0], 120, True))
generate("conflict", "other", request_id="step-1")
note("named", lambda: client.collect(twice[1], 120))
note("collected", lambda: client.collect("step-1", 120))

endless = client.submit([f"until {folder}/never"], **usual)
seen["cancel"] = client.cancel(endless)
note("cancelled", lambda: client.collect(endless, 120))
generate("missing weights", "hello", weights_dir=folder / "missing")
generate("bad option", "hello", temperature=-1)
generate("bad token", [10**6])
generate("not finite", "nan")

client.sleep(timeout=120)
asleep = client.submit(["hello"], **usual)
client.wake(timeout=120)
note("after sleep", lambda: next(client.as_completed([asleep], timeout=120)))
note("asyncio", lambda: asyncio.run(AsyncRolloutClient(spool).generate(["hello"], **usual)))

# As the first release's docs/protocol.md has it for other languages.
(spool / "tmp/shell").write_text(json.dumps(usual | {"prompts": ["hello"]}, default=str))
(spool / "tmp/shell").rename(spool / "requests/shell.json")
while "shell.json" not in os.listdir(spool / "results"):
    time.sleep(0.02)
record = json.loads((spool / "results/shell.json").read_text())
seen["by hand"] = {field: record[field] for field in FIELDS}

print(json.dumps(seen))
