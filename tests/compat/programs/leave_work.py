"""A trainer of the second release, which dies inside a pin while its long samples are drawn.

python leave_work.py SPOOL FOLDER
"""

import json
import os
import pickle
import sys
import time
from pathlib import Path

import second_engine

import rollout_client
from rollout_client import Episode, RolloutClient

spool, folder = map(Path, sys.argv[1:])
client = RolloutClient(spool, worker_wait_s=60)


def publish(value):
    return client.publish(second_engine.save(folder / "trainer", value), keep=9)


pinned, _, newest = publish(1), publish(2), publish(3)
usual = {"weights_dir": newest, "max_tokens": 5000, "seed": 7}
client.generate([[4, 0]], request_id="done", arrays=True, keep=True, timeout=120, **usual)

episode = Episode()
episode.add_sample(result := client.generate([[4, 0]], follow=True, timeout=120, **usual))
(folder / "buffer.pickle").write_bytes(pickle.dumps((result, episode, newest, client)))

for name in "lists", "arrays":
    client.submit([[5000, 0]], request_id=name, follow=True, arrays=name == "arrays", **usual)
    while not len(client.partial(name).completions[0][0]):
        time.sleep(0.02)

with client.pin(pinned):
    print(json.dumps({"imported_from": rollout_client.__file__}), flush=True)
    os._exit(0)
