"""`rollout-spool doctor`: run every check, and print each finding as it comes."""

import os
import signal
import tempfile
import textwrap
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from rollout_client.cli import units
from rollout_client.cli.display import show
from rollout_client.cli.doctor.engine import check_engine
from rollout_client.cli.doctor.filesystem import check_spool, check_type, check_with_peer
from rollout_client.cli.doctor.finding import Finding
from rollout_client.cli.doctor.folders import check_folders
from rollout_client.cli.doctor.host import check_host
from rollout_client.cli.doctor.proof import check_model
from rollout_client.cli.doctor.stack import Stack
from rollout_client.cli.monitor.status import UNHEALTHY
from rollout_client.cli.reporting import Json, SpoolOption, reporting
from rollout_client.core.text import counted, one_line
from rollout_spool.errors import SetupError, printable
from rollout_spool.fs.layout import Spool
from rollout_spool.launch.environment import temp_folder
from rollout_spool.launch.flags import add_flags
from rollout_spool.launch.settings import WorkerSettings, layered_settings
from rollout_spool.records.request import check_id

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}
_INDENT = " " * 6
_ENGINE_SETTINGS = {
    *("engine", "python", "gpus", "tp", "gpu_mem_util", "dtype", "max_model_len", "engine_args"),
    *("trust_remote_code", "tmp_dir", "cache_dir", "stall_s", "load_timeout_s"),
    *("quantization", "proved_swaps"),
}


def doctor(
    spool: SpoolOption,
    create: Annotated[bool, typer.Option("--create", help="Make the spool if need be.")] = False,
    model: Annotated[
        str | None,
        typer.Option(help="A checkpoint or Hub id on which to prove that swapping is exact."),
    ] = None,
    require_root: Annotated[
        Path | None, typer.Option(help="Fail if a temp or cache folder is outside this one.")
    ] = None,
    meet: Annotated[
        str | None,
        typer.Option(
            help="Check only the spool, with a doctor on another host that has this name too."
        ),
    ] = None,
    min_free: Annotated[str, typer.Option(help="The free space that each folder needs.")] = "5GB",
    config: Annotated[Path | None, typer.Option(help="The worker's settings, in TOML.")] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Check the spool, the folders, the driver and the engine. Exits 3 if a check fails."""
    console, findings = Console(highlight=False, soft_wrap=True, quiet=as_json), []
    with reporting(as_json):
        settings = layered_settings(flags, config, os.environ)
        min_free_bytes = units.size("--min-free", min_free)
        filesystem, others = check_type(os.path.expanduser(spool)), iter(list[Finding]())
        if filesystem.verdict != "fail":  # trials on an unfit mount can hang
            opened = Spool(spool, create=create)
            others = _examine(opened, settings, min_free_bytes, require_root, model)
            if meet:
                others = chain(
                    check_with_peer(opened, check_id(meet)), check_spool(opened, min_free_bytes)
                )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the decoy is removed
        with console.status("checking; an engine can take minutes to start"):
            for finding in chain([filesystem], others):
                findings.append(finding)
                _show(console, finding)
    failures = sum(finding.verdict == "fail" for finding in findings)
    proved = any(finding.check == "model" for finding in findings)
    why = "the engine must pass first" if model else "--model does that"
    unproved = "" if proved else f"; logprobs were not checked: {why}"
    summary = f"\n{counted(failures, 'check')} failed{unproved}"
    show(as_json, {"healthy": not failures, "findings": findings}, summary)
    raise typer.Exit(UNHEALTHY if failures else 0)


add_flags(doctor, WorkerSettings, without=set(WorkerSettings.__struct_fields__) - _ENGINE_SETTINGS)


def _examine(
    spool: Spool, settings: WorkerSettings, min_bytes: float, root: Path | None, model: str | None
) -> Iterator[Finding]:
    yield from check_spool(spool, min_bytes)
    try:
        stack = Stack(settings)
    except SetupError as error:
        yield Finding("engine", "fail", error.message, "Correct --python or --gpus.")
        return
    yield from check_folders(settings, stack.env, min_bytes, root)
    try:
        os.makedirs(temp_folder(settings), exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="rollout-doctor-", dir=temp_folder(settings))
    except OSError as error:
        yield Finding("engine", "fail", f"it has no temp folder: {error}", "Set --tmp-dir.")
        return
    with folder as scratch:  # with a spool of its own, so that no real request is ever taken
        findings = list(check_host(stack.python, stack.env | {"TMPDIR": scratch}, settings.engine))
        findings += check_engine(stack, Path(scratch))
        yield from findings
        if model is not None and all(finding.verdict != "fail" for finding in findings):
            yield from check_model(stack, Path(scratch), model)


def _show(console: Console, finding: Finding) -> None:
    verdict = (finding.verdict.ljust(len(_INDENT)), _STYLES[finding.verdict])
    detail = one_line(finding.detail, 2000)
    console.print(Text.assemble(verdict, (f"{finding.check}: ", "bold"), detail))
    if finding.log_tail:
        console.print(Text(textwrap.indent(printable(finding.log_tail), f"{_INDENT}| "), "dim"))
    if finding.advice:
        console.print(Text(_INDENT + one_line(finding.advice, 2000)))
