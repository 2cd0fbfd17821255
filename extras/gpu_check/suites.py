"""The checks that are commands of their own: the doctor and the contract suite."""

import json
import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from extras.benchmarks.measure import REPO
from extras.gpu_check.machine import Machine
from extras.gpu_check.report import Outcome, table
from rollout_spool.launch.flags import write_flags
from rollout_spool.launch.settings import parse_settings


def doctor(machine: Machine, engine: str, **changes: Any) -> Outcome:
    """The driver, the compiler and the GPU, and that a swap leaves nothing of the old weights."""
    command = [sys.executable, "-P", "-m", "rollout_client", "doctor", "--json", "--create"]
    command += [f"--spool={machine.scratch / 'doctor'}", f"--model={machine.checkpoints[0]}"]
    command += write_flags(parse_settings(machine.settings(engine) | changes))
    command += ["--min-free=100MB"] if machine.small else []
    answer = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    if "findings" not in answer:
        return Outcome("failed", answer["error"])
    findings = answer["findings"]
    failed = [finding["check"] for finding in findings if finding["verdict"] == "fail"]
    rows = [[f["check"], f["verdict"], f["detail"], f["advice"] or ""] for f in findings]
    details = table(["check", "verdict", "finding", "advice"], rows)
    details += "".join(f"\n\n```\n{f['log_tail']}\n```" for f in findings if f["log_tail"])
    if failed:
        return Outcome("failed", ", ".join(failed), details)
    swaps = [f["detail"] for f in findings if f["check"] in ("model", "swap in place")]
    return Outcome("passed", f"{len(findings)} checks; {swaps[-1]}", details)


def fp8(machine: Machine, engine: str) -> Outcome:
    """The doctor again, with weights that are quantized as they load."""
    if engine != "vllm":
        return Outcome("not run", "only vLLM quantizes")
    return doctor(machine, engine, dtype="bfloat16", quantization="fp8_per_channel")


def two_cards(machine: Machine, engine: str) -> Outcome:
    """The doctor again, with `tp=2`."""
    if engine != "vllm" or torch.cuda.device_count() < 2:
        return Outcome("not run", "it needs vLLM and two GPUs")
    return doctor(machine, engine, tp=2)


def contract(machine: Machine, engine: str, keyword: str | None = None) -> Outcome:
    marks = f"not hub and {'vllm' if engine == 'vllm' else 'not vllm'}"
    marks += "" if machine.on_gpu else " and not wide"
    chosen = ["tests/worker/contract", "-m", marks, *(["-k", keyword] if keyword else [])]
    left_out = [
        "the tests that download a model",
        *[f"tests outside -k {keyword!r}"] * bool(keyword),
    ]
    left_out += ["the wide tests"] * (not machine.on_gpu)
    return run_tests(machine, f"contract-{engine}", chosen, left_out)


def run_tests(machine: Machine, name: str, chosen: list[str], left_out: list[str]) -> Outcome:
    if lacking := [each for each in ("pytest", "hypothesis", "peft") if not find_spec(each)]:
        return Outcome("not run", f"it needs {', '.join(lacking)}, from the [dev] extra")
    results, log = machine.scratch / f"{name}.xml", machine.out / f"{name}.log"
    command = [sys.executable, "-m", "pytest", *chosen, f"--junitxml={results}"]
    command += [f"--basetemp={machine.scratch / 'pytest'}"]
    env = os.environ | {"TEST_VLLM_VENV": str(Path(machine.python).parents[1])}
    with open(log, "w") as output:
        status = subprocess.run(command, cwd=REPO, env=env, stdout=output, stderr=output).returncode
    counts: Counter[str] = Counter()
    rows = []
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
        ending = next((e for e in case if e.tag in ("failure", "error", "skipped")), None)
        verdict = "passed" if ending is None else "skipped" if ending.tag == "skipped" else "failed"
        counts[verdict] += 1
        if ending is not None:
            rows.append([case.attrib["name"], verdict, ending.get("message", "")[:300]])
    summary = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    return Outcome(
        "passed" if status == 0 and counts["passed"] else "failed",
        f"{summary or 'no test ran'}; the output is in {log.name}",
        table(["test", "verdict", "why"], rows) if rows else "",
        left_out,
    )
