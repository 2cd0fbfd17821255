"""Agent workers for a `Site`, and an agent that does what its task says."""

import asyncio
import ctypes
import json
import os
import subprocess
from pathlib import Path

from rollout_client import Episode
from rollout_spool.queue import claims, orders
from rollout_spool.queue.heartbeat import read_status

PLAY, OVER_HTTP = f"{__name__}:play", f"{__name__}:over_http"


def note(task, event):
    with open(f"{task['folder']}/events", "a") as file:
        print(json.dumps([event, task["name"], os.environ["WORKER"]]), file=file)


async def play(task, rollout):
    """Two turns with a recorded call between them, and perhaps a wait for a file."""
    note(task, "begun")
    if os.path.exists(f"{task['folder']}/{os.environ['WORKER']}.broken"):
        raise ConnectionError("the sandbox service is down")
    for number, prompt in enumerate([task["name"], task.get("second", f"{task['name']} again")]):
        (episode := Episode()).add_tokens(prompt.encode())
        await rollout.sample(episode)
        if number == 0:
            await rollout.record(note, task, "recorded")
            if task.get("fault") == "exit":
                os._exit(7)
            if task.get("fault") == "segfault":
                ctypes.string_at(0)
            if task.get("fault") == "raise":
                raise ValueError("a bad task")
            for stage in range(task.get("stages", 0)):
                await rollout.record(str, stage)
                note(task, f"stage {stage}")
                while not os.path.exists(f"{task['folder']}/stage {stage}"):
                    await asyncio.sleep(0.01)
            note(task, "waiting")
            while not os.path.exists(task.get("gate", "/")):
                await asyncio.sleep(0.01)
    return {"reward": 1, "worker": os.environ["WORKER"], "extra": repr(task.get("extra"))}


def over_http(prompts, rollout):
    import httpx2

    for prompt in prompts:
        options = {"headers": {"Authorization": f"Bearer {rollout.api_key}"}, "timeout": None}
        body = {"prompt": list(prompt.encode())}
        httpx2.post(f"{rollout.base_url}/completions", json=body, **options).raise_for_status()
    return 1


class AgentFleet:
    def __init__(self, site):
        self.site, self.queue = site, orders.queue_of(site.spool, PLAY)
        self.env = {"PYTHONPATH": str(Path(__file__).parents[2]), "WORKER": "a"}

    def start(self, name="a", *flags, function=PLAY, **options):
        from tests.support.operations import command

        words = command("agent", self.site.root, function, *flags)
        process = subprocess.Popen(words, env=os.environ | self.env | {"WORKER": name}, **options)
        self.site.callback(process.wait)
        self.site.callback(process.kill)
        return process

    def tasks(self, count, **fields):
        folder = str(self.site.folder)
        return [{"name": f"task {n}", "folder": folder, **fields} for n in range(count)]

    def events(self, kind):
        """Each as its task and its worker."""
        path = self.site.folder / "events"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [tuple(rest) for event, *rest in map(json.loads, lines) if event == kind]

    def statuses(self):
        found = (read_status(self.queue, name) for name in self.queue.workers.names())
        return [status for status in found if status]

    def states(self):
        return sorted(status.state for status in self.statuses())

    def orders(self):
        return claims.all_ids(self.queue)
