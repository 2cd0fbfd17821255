"""Builds the engine's venv. It holds vLLM and no rollout-spool: a worker lends its own code."""

import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from rollout_spool.errors import SetupError

TESTED_VLLM = "vllm==0.32.0"

_CHECK = "import msgspec, transformers, vllm, xxhash, zstandard; print(vllm.__version__)"


def build_engine_venv(venv: Path, requirement: str, uv_arguments: list[str]) -> str:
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
    return _run([str(python), "-I", "-c", _CHECK], "import vLLM").splitlines()[-1]


def _run(command: list[str], purpose: str) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise SetupError(f"could not {purpose}; the reason is printed above", "setup_failed")
    return done.stdout
