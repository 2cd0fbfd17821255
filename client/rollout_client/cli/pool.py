"""The `rollout-spool pool` commands."""

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from rollout_client.cli.display import show
from rollout_client.cli.reporting import Json, SpoolOption, reporting
from rollout_client.core.text import one_line
from rollout_client.pools.pool import Pool, PoolStatus
from rollout_client.pools.spec import PoolSettings
from rollout_spool.errors import RolloutError
from rollout_spool.launch.flags import add_flags, read_flags
from rollout_spool.launch.settings import WorkerSettings, layered_settings

app = typer.Typer(help="Run named pools of workers: local, Slurm or Ray.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The pool's name.")]


def launch(
    name: Name,
    spool: SpoolOption,
    config: Annotated[
        Path | None,
        typer.Option(help="Worker settings in TOML. ROLLOUT_WORKER_* and flags override them."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan. Contact nothing, write nothing.")
    ] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Start a pool, or the workers that it lacks. On Ray, stay as its driver."""
    with reporting(as_json):
        pool = Pool(spool, name)
        worker = layered_settings(flags, config, os.environ)
        settings = read_flags(PoolSettings, flags) | msgspec.to_builtins(worker)
        if dry_run:
            plan = pool.plan(**settings)
            text = "\n".join(f"# worker {slot}\n{step}" for slot, step in enumerate(plan))
            show(as_json, {"name": name, "plan": plan}, text or "# no workers")
        else:
            _show_status(pool.launch(**settings), as_json)
            pool.hold()


add_flags(launch, PoolSettings, WorkerSettings)
app.command()(launch)


@app.command("list")
def list_pools(spool: SpoolOption, as_json: Json = False) -> None:
    """Show the pools and their jobs. Exits 1 if a pool's scheduler could not be asked."""
    with reporting(as_json):
        pools = Pool.all(spool)
    records: list[PoolStatus | dict[str, str]] = []
    lines = []
    for pool in pools:
        try:
            records.append(status := pool.status())
            lines.append(_describe(status))
        except RolloutError as error:
            records.append({"name": pool.name, "error": error.message, "error_code": error.code})
            lines.append(f"{pool.name}: {error.code}: {error.message}")
    show(as_json, records, "\n".join(lines) or "no pools")
    if any(isinstance(record, dict) for record in records):
        raise typer.Exit(1)


@app.command()
def resize(name: Name, size: int, spool: SpoolOption, as_json: Json = False) -> None:
    """Add workers, or drain the last ones."""
    with reporting(as_json):
        pool = Pool(spool, name)
        _show_status(pool.resize(size), as_json)
        pool.hold()


@app.command()
def drain(name: Name, spool: SpoolOption, as_json: Json = False) -> None:
    """End every worker once its running requests are done, or its drain_s is up."""
    with reporting(as_json):
        _show_status(Pool(spool, name).drain(), as_json)


@app.command()
def stop(name: Name, spool: SpoolOption, as_json: Json = False) -> None:
    """End every worker now, handing its requests back, and forget the pool."""
    with reporting(as_json):
        Pool(spool, name).stop()
        show(as_json, {"name": name, "stopped": True}, f"{name} is stopped")


@app.command()
def forget(name: Name, spool: SpoolOption, as_json: Json = False) -> None:
    """Drop the records of a pool whose scheduler is gone. No job is touched."""
    with reporting(as_json):
        Pool(spool, name).forget()
        show(as_json, {"name": name, "forgotten": True}, f"{name} is forgotten")


def _show_status(status: PoolStatus, as_json: bool) -> None:
    show(as_json, status, _describe(status))


def _describe(status: PoolStatus) -> str:
    running = sum(job.state == "running" for job in status.jobs)
    lines = [f"{status.name} ({status.backend}): {running} of {status.size} running"]
    rows: list[tuple[int, str, str]]
    rows = [(job.slot, job.state, f"{job.job_id}  {one_line(job.detail)}") for job in status.jobs]
    rows += [(slot, "failed", one_line(cause)) for slot, cause in status.gave_up.items()]
    lines += [f"  {slot:>3}  {state:<7}  {detail}".rstrip() for slot, state, detail in sorted(rows)]
    if len(status.jobs) < status.size:
        lines.append(f"  some workers have ended; see the spool's logs/ and {status.logs}")
    return "\n".join(lines)
