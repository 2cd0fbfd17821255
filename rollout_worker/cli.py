"""The `rollout-worker` command."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from rollout_spool.errors import RolloutError
from rollout_spool.fs.layout import Spool
from rollout_spool.launch.flags import add_flags, new_app, version_option
from rollout_spool.launch.settings import WorkerSettings, layered_settings, new_worker_id
from rollout_spool.records.request import check_id
from rollout_worker.supervisor.daemon import serve


def worker(
    spool: Annotated[Path, typer.Option(help="The spool folder. It is made if need be.")],
    config: Annotated[
        Path | None,
        typer.Option(help="Settings in TOML. ROLLOUT_WORKER_* and flags override them."),
    ] = None,
    worker_id: Annotated[str | None, typer.Option(hidden=True)] = None,
    parent_pid: Annotated[int | None, typer.Option(hidden=True)] = None,
    version: Annotated[bool, version_option("rollout-worker")] = False,
    **flags: Any,
) -> None:
    """Serve rollout requests from a spool until SIGTERM."""
    settings = layered_settings(flags, config, os.environ)
    serve(Spool(spool), settings, check_id(worker_id or new_worker_id()), parent_pid)


add_flags(worker, WorkerSettings)
app = new_app()
app.command()(worker)


def main() -> None:
    try:
        app()
    except RolloutError as error:
        sys.exit(f"rollout-worker: {error}")
