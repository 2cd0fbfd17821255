"""Checks what an engine needs of its host, and would miss only minutes into its first load."""

import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from rollout_client.cli.doctor.finding import Finding, Verdict

_PROBE = Path(__file__).with_name("host_probe.py")
_FIRST_DRIVER = {12: 525, 13: 580}  # on Linux, for each major release of CUDA
_Cuda = tuple[int, int]  # a release: major and minor


class Host(msgspec.Struct, frozen=True):
    driver_cuda: _Cuda | None
    wheel_cuda: _Cuda | None
    gpu_vllm: bool
    triton: bool
    nvcc: tuple[str, _Cuda | None] | None
    python: str
    include: str
    has_header: bool
    compiler: str | None
    compile_error: str | None


def check_host(python: str, env: Mapping[str, str], engine: str) -> Iterator[Finding]:
    """`python` and `env` are the engine's. A lack fails only if this host would run into it."""
    try:
        done = subprocess.run([python, _PROBE], env=env, capture_output=True, check=True)
        host = msgspec.json.decode(done.stdout, type=Host)
    except (OSError, subprocess.CalledProcessError, msgspec.DecodeError) as error:
        output = getattr(error, "stderr", b"").decode(errors="replace")
        advice = "`rollout-spool setup` builds a venv; --python picks one."
        yield Finding("host", "fail", f"cannot ask {python}: {error}", advice, output or None)
        return
    runs_vllm = host.gpu_vllm and engine in ("auto", "vllm")
    on_gpu = host.driver_cuda is not None and env.get("CUDA_VISIBLE_DEVICES") != ""
    if host.wheel_cuda:
        needed = on_gpu and (runs_vllm or engine == "transformers")
        yield _driver(host.driver_cuda, host.wheel_cuda, "fail" if needed else "warn")
    if host.triton:
        yield _compiler(host, "fail" if on_gpu and runs_vllm else "warn")
    if host.nvcc and host.wheel_cuda:
        yield _kernels(*host.nvcc, host.wheel_cuda, "fail" if on_gpu and runs_vllm else "warn")


def _kernels(nvcc: str, cuda: _Cuda | None, wheel: _Cuda, lack: Verdict) -> Finding:
    detail = f"FlashInfer's kernels are not installed, so it would build them with {nvcc}"
    advice = "`rollout-spool setup --kernels` downloads them, which takes several GB."
    if cuda and cuda[0] == wheel[0]:
        return Finding("kernels", "warn", f"{detail}, for minutes at each fresh start", advice)
    found = "of CUDA {}.{}".format(*cuda) if cuda else "broken"
    detail += ", which is {}; the engine is built for CUDA {}.{}".format(found, *wheel)
    return Finding("kernels", lack, detail, f"{advice} Or set CUDA_HOME to a toolkit that fits.")


def _driver(driver: _Cuda | None, wheel: _Cuda, lack: Verdict) -> Finding:
    major, built = wheel[0], "the engine is built for CUDA {}.{}".format(*wheel)
    first = f"{_FIRST_DRIVER[major]} or later" if major in _FIRST_DRIVER else f"for CUDA {major}"
    if driver is None:
        advice = f"A host that serves on a GPU needs an NVIDIA driver {first}."
        return Finding("driver", "warn", f"this host has no NVIDIA driver; {built}", advice)
    detail = "the driver runs CUDA {}.{}, and {}".format(*driver, built)
    if driver[0] < major:
        advice = (
            f"Install a driver {first}, or put NVIDIA's cuda-compat libraries on LD_LIBRARY_PATH. "
            f"Or give `setup` a vLLM that is built for CUDA {driver[0]}: "
            "--vllm WHEEL -- --torch-backend=auto."
        )
        return Finding("driver", lack, detail, advice)
    if driver < wheel:
        advice = "Most kernels will run. If a load fails on an unsupported PTX, update the driver."
        return Finding("driver", "warn", detail, advice)
    return Finding("driver", "ok", detail)


def _compiler(host: Host, lack: Verdict) -> Finding:
    lacks, remedies = [], []
    if host.compiler is None:
        lacks.append("neither gcc nor clang is on PATH")
        remedies.append("Install gcc, or name a compiler in CC.")
    if not host.has_header and (host.compiler is None or host.compile_error):
        lacks.append(f"{host.include} has no Python.h")
        remedies.append(f"Install python{host.python}-dev, or your system's equivalent.")
    elif host.compile_error:
        lacks.append(f"{host.compiler} cannot build a library: {host.compile_error}")
        remedies.append("Install the C library's headers, or set CC to one working compiler.")
    if lacks:
        detail = f"on a GPU, Triton compiles C at the first load, but {', and '.join(lacks)}"
        return Finding("compiler", lack, detail, " ".join(remedies))
    return Finding("compiler", "ok", f"{host.compiler} builds against Python.h, as Triton needs")
