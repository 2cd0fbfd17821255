"""Builds the engine's venv. It holds vLLM and no rollout-spool: a worker lends its own code."""

import os
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from rollout_client.cli.doctor.host import check_host
from rollout_client.pools.spawn import worker_environment
from rollout_spool.errors import SetupError, printable
from rollout_spool.launch.environment import engine_environment
from rollout_spool.launch.settings import WorkerSettings

TESTED_VLLM = "vllm==0.36.0"

_CHECK = "import msgspec, transformers, vllm, xxhash, zstandard; print(vllm.__version__)"


def build_engine_venv(venv: Path, requirement: str, uv_arguments: list[str], kernels: bool) -> str:
    """Create or update the venv, and return the version of vLLM in it."""
    python = venv / "bin" / "python"
    uv = find_uv_bin()
    if not (venv / "pyvenv.cfg").exists():
        if venv.exists() and (not venv.is_dir() or any(venv.iterdir())):
            raise SetupError(f"{venv} exists and is not a venv; name another", "setup_failed")
        _run([uv, "venv", "--no-project", "--python", sys.executable, str(venv)], "make the venv")
    elif Path(sys.prefix).resolve() == venv.resolve():
        raise SetupError(f"{venv} is the trainer's own venv; name another", "setup_failed")
    packages = [requirement, "transformers>=5", "msgspec>=0.19", "xxhash", "zstandard"]
    install = [uv, "pip", "install", "--python", str(python), *packages, *uv_arguments]
    _run(install, f"install {requirement}")
    if kernels:  # FlashInfer installs them with the uv that it finds on PATH
        path = os.pathsep.join([os.path.dirname(uv), os.environ.get("PATH", os.defpath)])
        download = ["env", f"PATH={path}", str(venv / "bin" / "vllm"), "download-kernels"]
        _run(download, "download the kernels")
    _check_host(venv, str(python))
    return _run([str(python), "-I", "-c", _CHECK], "import vLLM").splitlines()[-1]


def _check_host(venv: Path, python: str) -> None:
    """Only warn on a host with no GPU, such as a login node or an image build."""
    env = engine_environment(WorkerSettings(), python, worker_environment(os.environ, {}))
    failures = []
    for finding in check_host(python, env, "vllm"):
        text = f"{finding.detail}. {finding.advice}"
        if finding.verdict == "fail":
            failures.append(text)
        elif finding.verdict == "warn":
            print(printable(f"warning: {text}"), file=sys.stderr)
    if failures:
        message = f"{venv} is built, but vLLM cannot run on this host: {' Also, '.join(failures)}"
        raise SetupError(message, "setup_failed")


def _run(command: list[str], purpose: str) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise SetupError(f"could not {purpose}; the reason is printed above", "setup_failed")
    return done.stdout
