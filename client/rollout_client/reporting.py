"""What the commands share: their common flags, and how they report a failure."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from rollout_spool.errors import RolloutError, WorkerError

SpoolOption = Annotated[Path, typer.Option("--spool", help="The spool folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for errors too.")]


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
