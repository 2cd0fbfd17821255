"""`rollout-spool gc`: remove what nobody will come for."""

import json
import math
from typing import Annotated

import msgspec
import typer
from rich.filesize import decimal

from rollout_client.cli import units
from rollout_client.cli.reporting import Json, SpoolOption, reporting
from rollout_client.core.text import counted, duration, one_line
from rollout_spool.errors import SetupError
from rollout_spool.fs.layout import Spool
from rollout_spool.upkeep.cleanup import MIN_AGE_S, Removal, sweep


def gc(
    spool: SpoolOption,
    older_than: Annotated[str, typer.Option(help="Remove what is older than this.")] = "1d",
    max_size: Annotated[
        str | None,
        typer.Option(help="Remove younger things too, oldest first, down to this, as in 20GB."),
    ] = None,
    keep_checkpoints: Annotated[
        int | None,
        typer.Option(help="Remove published versions too, but for this many of each run."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would go, and remove nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove old results, temp files, and what dead workers left. Your own files stay."""
    with reporting(as_json):
        older_than_s = units.seconds("--older-than", older_than)
        if older_than_s < MIN_AGE_S:
            raise SetupError(
                f"--older-than must be at least {duration(MIN_AGE_S)}: a younger file may be in use"
            )
        if keep_checkpoints is not None and keep_checkpoints < 1:
            raise SetupError("--keep-checkpoints must be at least 1")
        max_bytes = math.inf if max_size is None else units.size("--max-size", max_size)
        opened = Spool(spool, create=False)
        try:
            removals = sweep(
                opened,
                older_than_s,
                max_bytes=max_bytes,
                keep_checkpoints=keep_checkpoints,
                dry_run=dry_run,
            )
        except OSError as error:
            raise SetupError(f"cannot clean {opened.root}: {error}", "bad_spool") from None
    if as_json:
        print(json.dumps({"dry_run": dry_run, "removals": msgspec.to_builtins(removals)}))
    else:
        _show(removals, dry_run)
    raise typer.Exit(1 if any(removal.error for removal in removals) else 0)


def _show(removals: list[Removal], dry_run: bool) -> None:
    for removal in removals:
        name = one_line(removal.name)
        if removal.error:
            print(f"cannot remove {removal.kind} {name}: {one_line(removal.error)}")
        elif dry_run:
            age, size = duration(removal.age_s), decimal(removal.bytes)
            print(f"{removal.kind:12} {age:>4} {size:>10}  {name}")
    done = [removal for removal in removals if not removal.error]
    kinds = [removal.kind for removal in done]
    what = ", ".join(counted(kinds.count(kind), kind) for kind in sorted(set(kinds)))
    freed = decimal(sum(removal.bytes for removal in done))
    verb = "would remove" if dry_run else "removed"
    print(f"{verb} {what}: {freed}" if done else f"{verb} nothing")
