import subprocess
import sys

import psutil
import pytest

from tests.support.harness import all_gone, until

TRAINER = """
import ctypes, sys
from rollout_client import RolloutClient
with RolloutClient(sys.argv[1]).heartbeat("t"):
    print(flush=True)
    ctypes.PyDLL(None).pause()  # holding the GIL, as the decoding of a huge result does
"""


@pytest.mark.slow
def test_a_trainer_beats_while_it_holds_the_gil_and_not_once_it_is_killed(site):
    folder, stamps = site.spool.trainers / "t", set()
    command = [sys.executable, "-c", TRAINER, site.root]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
        try:
            trainer.stdout.readline()
            until(lambda: stamps.add(folder.stamp()) or len(stamps) > 4, timeout=30)
            [beater] = psutil.Process(trainer.pid).children()
            beater.terminate()  # as a scheduler warns every process of a job
            until(lambda: stamps.add(folder.stamp()) or len(stamps) > 6, timeout=30)
        finally:
            trainer.kill()
        until(lambda: all_gone([beater]))


def test_leaving_the_block_leaves_no_process_and_no_folder(site):
    before = set(psutil.Process().children())  # of earlier tests, and they may end meanwhile
    with site.client.heartbeat("t"):
        assert site.spool.trainers.names() == ["t"]
    assert (set(psutil.Process().children()) - before, site.spool.trainers.names()) == (set(), [])
