"""Job scripts, written and submitted by submitit. Every reach into its internals is here.

Its public `submit` runs a pickle that it puts in place only after sbatch has returned, so a crash
in between would leave a job that cannot run. The step below that takes a plain command.
"""

import io
import math
import os
import re
import shlex
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import SlurmExecutor, _make_sbatch_string

from rollout_client.pools import runner
from rollout_client.pools.identity import Identity
from rollout_client.pools.spec import PoolSpec
from rollout_spool.errors import SetupError

_REQUEUE_S = 30  # after draining, to stop the engine and reach the controller
_SIGNAL_SLACK_S = 60  # Slurm may send its warning this much too early
_LONGEST_WARNING_S = 65535

# Options that would hide a job from its pool, or change how it ends. sbatch takes any prefix.
_RESERVED = """array clusters dependency error job-name no-requeue nodes ntasks output signal
    test-only time uid wait wrap""".split()  # noqa: SIM905
# sbatch lets the environment override a script. Only a site's usual defaults are let through.
_UNWANTED = re.compile(
    r"SBATCH_(?!(ACCOUNT|PARTITION|QOS|RESERVATION)$).*|CUDA_VISIBLE_DEVICES|SLURM_CLUSTERS"
)


class _Executor(SlurmExecutor):
    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        chosen = {f"SBATCH_{name.upper()}" for name in self.parameters["additional_parameters"]}
        unset = [f"--unset={n}" for n in os.environ if _UNWANTED.fullmatch(n) or n in chosen]
        return ["env", *unset, *super()._make_submission_command(submission_file_path)]


def script(pool: Identity, spec: PoolSpec, slot: int) -> str:
    parameters = _parameters(pool, spec, slot)
    return _make_sbatch_string(_command(pool, spec, slot), pool.folder, **parameters)


def submit(pool: Identity, spec: PoolSpec, slot: int) -> None:
    try:
        executor = _Executor(pool.make_folder())
        executor.update_parameters(**_parameters(pool, spec, slot))
        with redirect_stderr(io.StringIO()):  # submitit prints the error that it then raises
            executor._submit_command(_command(pool, spec, slot))
    except (FailedJobError, FailedSubmissionError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise SetupError(f"Slurm did not take the job: {cause}", "setup_failed") from None


def _command(pool: Identity, spec: PoolSpec, slot: int) -> str:
    """With `exec` the runner is the batch process, the one that Slurm can signal alone."""
    words = [*runner.COMMAND, pool.job_name(slot), *spec.runner_flags(pool.spool)]
    return f"exec {shlex.join(words)}"


def _parameters(pool: Identity, spec: PoolSpec, slot: int) -> dict[str, Any]:
    settings = spec.pool
    warning_s = math.ceil(spec.worker.drain_s) + _REQUEUE_S
    if warning_s > _LONGEST_WARNING_S:
        raise SetupError(f"on Slurm, drain_s is at most {_LONGEST_WARNING_S - _REQUEUE_S}")
    if settings.time_min and settings.time_min * 60 <= warning_s + _SIGNAL_SLACK_S:
        raise SetupError(
            f"time_min={settings.time_min} leaves no time to work, as a job starts to drain up to "
            f"{warning_s + _SIGNAL_SLACK_S} s before its limit"
        )
    if not str(pool.folder).isprintable() or re.search(r"[%\\]", str(pool.folder)):
        raise SetupError(f"Slurm cannot write logs to {str(pool.folder)!r}; set XDG_STATE_HOME")
    options = _checked(settings.sbatch)
    names_gpus = "gpu" in str(options.get("gres")) or any(n.startswith("gpus") for n in options)
    names_cpus = any(name.startswith(("cpus-per-", "exclusive")) for name in options)
    return {
        "job_name": pool.job_name(slot),
        # Of the jobs with one name, `singleton` lets one run: the guard against a racing launcher.
        "dependency": "singleton" + (f",afterany:{settings.after}" if settings.after else ""),
        "time": settings.time_min,
        "cpus_per_task": settings.cpus if names_cpus else spec.cpus_per_worker,
        "gpus_per_node": None if names_gpus else spec.gpus_per_worker or None,
        "wckey": None,
        "stderr_to_stdout": True,
        "use_srun": False,
        "additional_parameters": {
            **options,
            "requeue": True,
            "signal": f"B:{runner.REQUEUE.name.removeprefix('SIG')}@{warning_s}",
        },
    }


def _checked(given: dict[str, str | int | bool]) -> dict[str, str | int]:
    options = {}
    for spelling, value in given.items():
        name = spelling.replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise SetupError(f"{spelling!r} is not the long name of an sbatch option")
        if any(reserved.startswith(name) for reserved in _RESERVED):
            raise SetupError(f"a pool cannot be given the sbatch option {name!r}")
        if not str(value).isprintable():  # a line break would end the #SBATCH comment
            raise SetupError(f"the sbatch option {name!r} holds a control character: {value!r}")
        if value is not False:
            options[name] = value
    return options
