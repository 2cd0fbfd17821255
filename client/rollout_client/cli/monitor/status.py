"""`rollout-spool status`: one look at a spool, for a person or a health probe."""

import json
import socket
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from rollout_client.cli import units
from rollout_client.cli.monitor import view
from rollout_client.cli.monitor.observer import PATIENCE_S, Observer
from rollout_client.cli.monitor.snapshot import HealthLimits, Snapshot
from rollout_client.cli.reporting import Json, SpoolOption, reporting
from rollout_client.core.deadline import Deadline
from rollout_spool.errors import SetupError
from rollout_spool.fs.layout import Spool

UNHEALTHY = 3  # 1 is any command's failure, and 2 a mistake in its arguments

_HUNG_S = 30.0
_PIPE_WIDTH = 10_000


def status(
    spool: SpoolOption,
    worker: Annotated[str | None, typer.Option(help="Judge only the worker with this id.")] = None,
    this_host: Annotated[
        bool, typer.Option("--this-host", help="Judge only the workers on this host.")
    ] = False,
    max_wait: Annotated[
        str | None, typer.Option(help="Unhealthy if a request has waited longer, as in 10m.")
    ] = None,
    patience: Annotated[
        str, typer.Option(help="How long to listen for a worker's heartbeat.")
    ] = f"{PATIENCE_S:g}s",
    as_json: Json = False,
) -> None:
    """Show workers, queue and errors. Exits 0 if a worker is serving, and 3 if none is."""
    with reporting(as_json):
        limits = HealthLimits(
            worker_id=worker,
            host=socket.gethostname() if this_host else None,
            max_wait_s=None if max_wait is None else units.seconds("--max-wait", max_wait),
        )
        snapshot = _look(spool, limits, units.seconds("--patience", patience))
    problems = limits.problems(snapshot)
    if as_json:
        verdict = {"healthy": not problems, "problems": problems}
        print(json.dumps(verdict | msgspec.to_builtins(snapshot)))
    else:
        _show(snapshot, problems)
    raise typer.Exit(UNHEALTHY if problems else 0)


def _look(root: Path, limits: HealthLimits, patience_s: float) -> Snapshot:
    if not 1 <= patience_s <= 3600:
        raise SetupError("--patience must be from 1s to 1h: beats are half a second apart")
    deadline = Deadline(patience_s + _HUNG_S)
    try:
        snapshot = deadline.run(
            lambda: Observer(Spool(root, create=False), patience_s).watch(limits.covers)
        )
    except TimeoutError:
        raise SetupError(f"{root} does not answer; its mount may be hung", "bad_spool") from None
    except OSError as error:
        raise SetupError(f"cannot read the spool {root}: {error}", "bad_spool") from None
    # The others were not waited for, and could wrongly look silent.
    covered = list(filter(limits.covers, snapshot.workers))
    rate = round(sum((worker.tokens_per_s for worker in covered), 0.0), 1)
    return msgspec.structs.replace(snapshot, workers=covered, tokens_per_s=rate)


def _show(snapshot: Snapshot, problems: list[str]) -> None:
    console = Console(highlight=False, soft_wrap=True)
    table = view.workers(snapshot, console.width if console.is_terminal else _PIPE_WIDTH)
    for line in view.stacked(view.summary(snapshot, problems), table, view.errors(snapshot)):
        console.print(line)
