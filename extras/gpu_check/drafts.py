"""Speculative decoding, by the tests in tests/worker/drafts: here they meet the card's kernels."""

from extras.gpu_check.machine import Machine
from extras.gpu_check.report import Outcome
from extras.gpu_check.suites import run_tests

_METHODS = ["ngram", "draft_model", "eagle3", "mtp"]


def drafts(machine: Machine, engine: str) -> Outcome:
    if engine != "vllm":
        return Outcome("not run", "only vLLM has drafts")
    methods = _METHODS[:1] if machine.small else _METHODS
    chosen = ["tests/worker/drafts", "-m", "vllm", "-k", " or ".join(f"vllm-{m}" for m in methods)]
    left_out = [f"{method}, since this is a small run" for method in _METHODS[len(methods) :]]
    left_out += ["drafts with adapters, which take no float32"] * machine.on_gpu
    return run_tests(machine, "drafts", chosen, left_out)
