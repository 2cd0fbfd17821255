"""A user's program of the second release, with what that release added. Never update it.

python second_trainer.py SPOOL FOLDER
"""

import json
import sys
import time
from pathlib import Path

import msgspec
import second_engine

import rollout_client
from rollout_client import Episode, RolloutClient, RolloutError, to_tensors

spool, folder = map(Path, sys.argv[1:])
client = RolloutClient(spool, worker_wait_s=60)
seen = {"imported_from": rollout_client.__file__}
SHORT, ENDLESS = [4, 0], [10_000 * 4, 0]  # a sample is as long as its prompt's first id

FIELDS = """completions logprobs texts finish_reasons stop_reasons prompt_token_ids seed keep_kv
    weights_version oldest_version weight_spans routed_experts""".split()  # noqa: SIM905


def plain(value):
    return msgspec.to_builtins(value, enc_hook=lambda array: {str(array.dtype): array.tolist()})


def publish(value, **options):
    return client.publish(second_engine.save(folder / "trainer", value), **options)


def generate(name, prompt=SHORT, **options):
    try:
        result = client.generate([prompt], **usual | options, timeout=120)
    except RolloutError as error:
        seen[name] = [type(error).__name__, error.code]
        return None
    seen[name] = {field: plain(getattr(result, field)) for field in FIELDS}
    seen[name]["attempts"] = [(p.attempt, p.earlier_workers) for p in result.provenance]
    return result


oldest = publish(1)
usual = {"weights_dir": oldest, "max_tokens": 8, "seed": 7}

arrays = generate("arrays", arrays=True, n_samples_per_prompt=2)
seen["tensors"] = plain(to_tensors(arrays, framework="numpy").input_ids)
generate("penalties", presence_penalty=0.5, frequency_penalty=0.5, logit_bias={3: -5})
generate("no experts", return_routed_experts=True)
generate("no keep_kv", follow=True, keep_kv=True)

episode = Episode()
episode.add_sample(generate("first turn", session=episode.session))
episode.add_tokens([9, 9])
episode.add_sample(generate("second turn", episode.token_ids, session=episode.session))
seen["episode"] = [episode.token_ids, episode.mask, episode.logprobs, plain(episode.turns[1].end)]

with client.pin(oldest):
    for value in 2, 3, 4:
        newest = publish(value, keep=1)
    generate("pinned")
    generate("stale", max_staleness=2)
    generate("follower", follow=True, max_staleness=0)

endless = client.submit([ENDLESS], weights_dir=newest, max_tokens=ENDLESS[0], seed=7, arrays=True)
while len((partial := client.partial(endless)).completions[0][0]) < 3:
    time.sleep(0.02)
seen["partial"] = [plain(partial.completions[0][0][:3]), partial.finish_reasons, partial.seed]
seen["discard"] = [client.discard(endless), client.discard("never-sent")]

print(json.dumps(seen))
