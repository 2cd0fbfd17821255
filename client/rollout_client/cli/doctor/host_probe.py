"""A script for the engine's Python. It prints what a first load on a GPU would find on this host.

It imports neither torch nor Triton, which may be what is broken.
"""

import ctypes
import json
import os
import re
import runpy
import shutil
import subprocess
import sysconfig
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs. A forward-compatibility package counts."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) or not version.value:  # a linker's stub
        return None
    return version.value // 1000, version.value % 1000 // 10


def wheel_cuda() -> tuple[int, ...] | None:
    """vLLM's wheels are built for the CUDA of the torch that they require."""
    if (torch := find_spec("torch")) is None or torch.origin is None:
        return None
    version = runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]
    return tuple(map(int, version.split(".")[:2])) if version else None


def has_gpu_vllm() -> bool:
    return any("+cpu" not in found.version for found in metadata.distributions(name="vllm"))


def compiles_with() -> tuple[str, tuple[int, ...] | None] | None:
    """The nvcc that FlashInfer would run at start-up, found as vLLM finds it, and its CUDA."""
    if find_spec("flashinfer") is None or find_spec("flashinfer_jit_cache"):
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    on_path = None if home else shutil.which("nvcc")
    if not (nvcc := on_path or shutil.which(os.path.join(home or "/usr/local/cuda", "bin/nvcc"))):
        return None
    said = subprocess.run([nvcc, "--version"], capture_output=True, errors="replace").stdout
    release = re.search(r"release (\d+)\.(\d+)", said)
    return nvcc, tuple(map(int, release.groups())) if release else None


def compile_error(compiler: str, include: str) -> str | None:
    """Build a library that includes Python.h, with the flags that Triton builds its own with."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.c").write_text("#include <Python.h>\n")
        command = [compiler, "trial.c", "-shared", "-fPIC", "-o", "trial.so", f"-I{include}"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
        except OSError as error:
            return str(error)
    return (done.stderr.strip() or f"status {done.returncode}") if done.returncode else None


def main() -> None:
    # These are found as in triton/runtime/build.py.
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    include = sysconfig.get_paths(scheme)["include"]
    host = {
        "driver_cuda": driver_cuda(),
        "wheel_cuda": wheel_cuda(),
        "gpu_vllm": has_gpu_vllm(),
        "triton": find_spec("triton") is not None,
        "nvcc": compiles_with(),
        "python": sysconfig.get_python_version(),
        "include": include,
        "has_header": Path(include, "Python.h").exists(),
        "compiler": compiler,
        "compile_error": None if compiler is None else compile_error(compiler, include),
    }
    print(json.dumps(host))


if __name__ == "__main__":
    main()
