"""The first release, taken from git history, and today's code, each ready to run a program."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from rollout_client import spawn_worker
from tests.support import REPO, missing

FIRST_RELEASE = "8ad6987"
PROGRAMS = Path(__file__).with_name("programs")


@dataclass(frozen=True)
class Release:
    root: Path
    engines: Path  # holds first_engine.py, written against the first release's `Engine`

    @property
    def env(self):
        folders = [self.root, self.root / "client", self.root / "spool", self.engines]
        return {"PYTHONPATH": os.pathsep.join(map(str, folders))}

    def run(self, program, *arguments):
        """What a program in programs/ prints, with this release installed."""
        done = subprocess.run(
            [sys.executable, "-P", PROGRAMS / f"{program}.py", *map(str, arguments)],
            env=os.environ | self.env,
            stdout=subprocess.PIPE,
            check=True,
        )
        printed = json.loads(done.stdout)
        assert Path(printed.pop("imported_from")).is_relative_to(self.root)
        return printed

    @contextmanager
    def worker(self, spool, journal):
        engine = {"engine": "first_engine:ScriptedEngine", "engine_args": {"journal": str(journal)}}
        with spawn_worker(spool, env=self.env, **engine) as worker:
            assert self.env["PYTHONPATH"] in journal.read_text()
            yield worker


@pytest.fixture(scope="session")
def first(tmp_path_factory):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=REPO, capture_output=True)
    if archive.returncode:
        missing(f"this clone lacks the first release, commit {FIRST_RELEASE}")
    root, engines = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("engines")
    subprocess.run(["tar", "-x"], cwd=root, input=archive.stdout, check=True)
    (engines / "first_engine.py").symlink_to(root / "tests/scripted.py")
    return Release(root, engines)


@pytest.fixture(scope="session")
def today(first):
    return Release(REPO, first.engines)
