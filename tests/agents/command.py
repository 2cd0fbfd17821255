"""`rollout-spool gateway` in a process of its own, under limits, and without torch."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2

from tests import processes

_PROGRAM = """
import resource, sys
descriptors, memory = {limits}
resource.setrlimit(resource.RLIMIT_NOFILE, descriptors)
resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
sys.modules["torch"] = sys.modules["trl"] = None
from rollout_client.cli import main
main()
"""


class Served:
    def __init__(self, process):
        self.process, self.facts = process, json.loads(process.stdout.readline())
        self.url, self.key = self.facts["url"], self.facts.get("api_key")

    def send(self, path, body=None, method="POST", key=None, headers=(), **options):
        headers = {"Authorization": f"Bearer {key or self.key}", **dict(headers)}
        options = {"timeout": 120, "json": body} | options
        return httpx2.request(method, self.url + path, headers=headers, **options)

    def kill(self):
        self.process.kill()
        self.process.wait()


def kill_in_a_call(worker, spool):
    """Kill a worker at a moment when it holds a request. Returns that request's file."""
    claims = Path(spool, "claimed", worker.worker_id)

    def caught():
        if any(claims.iterdir()):
            processes.send(worker, signal.SIGSTOP)
            if held := list(claims.iterdir()):
                return held[0]
            processes.send(worker, signal.SIGCONT)
        return None

    deadline = time.monotonic() + 400
    while not (file := caught()):
        assert time.monotonic() < deadline, "the worker got no request"
        time.sleep(0.001)
    processes.send(worker, signal.SIGKILL)
    return file


@contextmanager
def serving(spool, weights, *flags, descriptors=(1024, 1024)):
    program = _PROGRAM.format(limits=(descriptors, 3 * 2**30))
    flags = ["--spool", spool, "--weights-dir", weights, "--json", *flags]
    command = [sys.executable, "-c", program, "gateway", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield Served(process)
        finally:
            process.terminate()
