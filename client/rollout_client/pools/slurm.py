"""One Slurm job for each worker. A job is known by its owner and its name."""

import os
import shutil
import subprocess

from rollout_client.pools import runner, sbatch
from rollout_client.pools.backend import Backend, PoolJob, PoolJobState
from rollout_client.pools.spec import PoolSpec
from rollout_spool.errors import SetupError

_ANSWER_S = 120.0
_FILTERS = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")  # a user's defaults could hide jobs from us
_STATES: dict[str, PoolJobState] = {"RUNNING": "running", "COMPLETING": "ending"}


class SlurmBackend(Backend):
    poll_s = 1.0

    def describe(self, spec: PoolSpec, slot: int) -> str:
        return sbatch.script(self.pool, spec, slot)

    def jobs(self) -> list[PoolJob]:
        done = _slurm("squeue", "--all", "--noheader", "--format=%i|%T|%R|%j")
        if done.returncode:
            raise SetupError(f"cannot ask Slurm: {' '.join(done.stderr.split())}", "setup_failed")
        jobs = []
        for line in done.stdout.splitlines():
            job_id, state, detail, name = [*line.split("|", 3), "", "", ""][:4]
            if job_id.isdecimal() and (slot := self.pool.slot_of(name)) is not None:
                jobs.append(PoolJob(slot, job_id, _STATES.get(state, "waiting"), detail))
        return sorted(jobs, key=lambda job: int(job.job_id))

    def start(self, spec: PoolSpec, slot: int) -> None:
        sbatch.submit(self.pool, spec, slot)

    def end(self, job: PoolJob, *, drain: bool) -> None:
        if drain and job.state == "ending":
            return
        gently = drain and job.state == "running"
        how = ["--batch", f"--signal={runner.DRAIN.name}"] if gently else []
        # It fails if the job has just ended. Any other failure shows as a job that does not end.
        _slurm("scancel", f"--name={self.pool.job_name(job.slot)}", *how, job.job_id)


def _slurm(program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run a command of Slurm's on this user's jobs alone."""
    if not shutil.which(program):
        raise SetupError(f"Slurm is not installed here: {program} is not on PATH", "setup_failed")
    try:
        return subprocess.run(
            [program, f"--user={os.getuid()}", *arguments],
            env={k: value for k, value in os.environ.items() if not k.startswith(_FILTERS)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_S,
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"{program} gave no answer in {_ANSWER_S:g} s", "setup_failed") from None
