"""What a worker records about itself, so that a run can be traced. None of it is secret."""

import platform
import re
import shutil
import subprocess
import sys
from typing import Any

import msgspec

from rollout_spool.launch.settings import WorkerSettings

_PACKAGES = ("vllm", "transformers", "torch", "tokenizers", "safetensors", "peft")
_SECRET = re.compile(r"(^|_)(token|secret|password|key|credentials?|auth)(_|$)", re.IGNORECASE)


def public_settings(settings: WorkerSettings) -> dict[str, Any]:
    def redact(fields: dict[str, Any]) -> dict[str, Any]:
        return {
            name: "<hidden>" if _SECRET.search(name) else redact(v) if isinstance(v, dict) else v
            for name, v in fields.items()
        }

    return redact(msgspec.structs.asdict(settings))


def engine_stack() -> dict[str, Any]:
    """Called in the engine's process, once the engine has made its imports."""
    packages = {
        name: str(sys.modules[name].__version__) for name in _PACKAGES if name in sys.modules
    }
    return {"python": platform.python_version(), "packages": packages, "gpus": _gpus()}


def _gpus() -> list[str]:
    """From nvidia-smi, since asking torch would create a CUDA context ahead of vLLM."""
    if not shutil.which("nvidia-smi"):
        return []
    columns = "index,name,memory.total,driver_version"
    query = ["nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=20).splitlines()
    except (OSError, subprocess.SubprocessError) as error:
        return [f"nvidia-smi failed: {error}"]
