"""What the commands share: their common flags, their spool, and how they report a failure."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from rollout_client.pools.pending import launched_worker
from rollout_spool.errors import RolloutError, SetupError, WorkerError
from rollout_spool.fs.layout import Spool

SpoolOption = Annotated[Path, typer.Option("--spool", help="The spool folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for errors too.")]
WorkerWait = Annotated[
    float, typer.Option(help="Give up once no worker has been alive for this many seconds.")
]


def open_once_made(spool: Path) -> Spool:
    """Only a worker that is just starting makes up for a spool that is not there."""
    announced = False
    while True:
        try:
            return Spool(spool, create=False)
        except SetupError as error:
            if not (awaited := launched_worker(os.path.expanduser(spool), [])):
                message = f"{error.message}; check --spool, or start a worker on it first"
                raise SetupError(message, error.code) from None
        if not announced:
            print(f"waiting for a worker: {awaited}", file=sys.stderr)
            announced = True
        time.sleep(0.2)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    try:
        yield
    except RolloutError as error:
        if as_json:
            record = {"error": error.message, "error_code": error.code, "detail": error.detail}
            print(json.dumps(record | {"request_id": error.request_id}))
        else:
            print(f"rollout-spool: {error.code}: {error}", file=sys.stderr)
            if isinstance(error, WorkerError) and error.request_id:
                print(f"The request's id is {error.request_id}.", file=sys.stderr)
        raise typer.Exit(1) from None
