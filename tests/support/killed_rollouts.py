"""Kills a trainer at its rollout's first change to a file, then at its second, and so on.

    python -m tests.support.killed_rollouts SPOOL FOLDER

Each kill gets a stream and a task of its own, which a second life then finishes. A kill at a read
leaves the same files as one at the next change. The lives are forks, to save time.
"""

import asyncio
import itertools
import os
import signal
import sys

import rollout_client.rollouts.host  # noqa: F401  (once, and not in each fork)
from rollout_client import RolloutClient
from rollout_client.core.background_requests import GATHER_S
from rollout_spool.fs.files import Folder
from tests.support.trainers.agents import begun
from tests.support.trainers.learner import Learner

TURNS = 2


def die_at(point):
    calls, append = itertools.count(), Folder.append

    def step():
        if next(calls) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def guarded(name, real):
        def call(*arguments, **options):
            if name == "open" and not arguments[1] & os.O_CREAT:
                return real(*arguments, **options)
            step()
            value = real(*arguments, **options)
            if name == "open":  # the file is still empty
                step()
            return value

        return call

    def torn(folder, name, data):
        for piece in data[: len(data) // 2], data[len(data) // 2 :]:
            step()
            append(folder, name, piece)

    for name in "open", "rename", "link", "unlink", "mkdir", "rmdir":
        setattr(os, name, guarded(name, getattr(os, name)))
    Folder.append = torn


def live(root, folder, point, *, dies):
    def note(event):
        with open(f"{folder}/calls", "a") as file:
            print(point, event, file=file)

    async def agent(task, rollout):
        episode = begun(task)
        for turn in range(TURNS):
            await rollout.sample(episode)
            await rollout.record(note, f"{turn} runs")
            note(f"{turn} ended")
            episode.add_tokens([turn + 1])
            await asyncio.sleep(3 * GATHER_S)  # so that kills fall on its request's removal too
        return {"reward": 1, "tokens": episode.token_ids[:-1]}

    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    learner = Learner(RolloutClient(root), folder)
    stream = learner.stream([f"task {point}:"], name=f"s{point}", agent=agent, seed=1).__enter__()
    learner.publish()
    if dies:
        die_at(point)
    [group] = learner.learn(stream.take(60))
    [rollout] = group.rollouts
    os._exit(rollout.episodes[0].token_ids != rollout.info["tokens"])


if __name__ == "__main__":
    for point in itertools.count():
        if (status := live(*sys.argv[1:], point, dies=True)) == 0:
            break
        assert (status, live(*sys.argv[1:], point, dies=False)) == (-signal.SIGKILL, 0), point
    print(point + 1)
