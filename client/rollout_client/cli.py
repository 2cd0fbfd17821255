"""The `rollout-spool` command."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import typer

from rollout_client import display
from rollout_client.client import RolloutClient
from rollout_client.engine_setup import TESTED_VLLM, build_engine_venv
from rollout_client.ops.commands import COMMANDS
from rollout_client.pools import cli as pool_commands
from rollout_client.reporting import Json, SpoolOption, reporting
from rollout_spool import request
from rollout_spool.errors import RequestError, printable
from rollout_spool.launch.flags import add_flags, read_flags
from rollout_spool.launch.settings import engine_venv
from rollout_spool.layout import Spool
from rollout_spool.request import Request
from rollout_spool.result import Result

app = typer.Typer(
    help="Ask a spool's workers for rollouts.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Timeout = Annotated[float | None, typer.Option(help="Give up waiting after this many seconds.")]
Prompts = Annotated[list[str] | None, typer.Argument(help="Text prompts.", show_default=False)]
Chat = Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's chat message.")]
File = Annotated[
    typer.FileBinaryRead | None,
    typer.Option(help="A request in JSON, or - for stdin. Flags override its fields."),
]
NewId = Annotated[str | None, typer.Option(help="Name the request, so that a retry is harmless.")]


def generate(
    spool: SpoolOption,
    prompts: Prompts = None,
    file: File = None,
    chat: Chat = False,
    request_id: NewId = None,
    timeout: Timeout = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Submit a request and print its rollouts."""
    with reporting(as_json):
        fields = _fields(prompts, file, chat, flags)
        client = RolloutClient(spool)
        with display.progress(Spool(spool)):
            result = client.generate(**fields, request_id=request_id, timeout=timeout)
        _print_result(result, as_json)


def submit(
    spool: SpoolOption,
    prompts: Prompts = None,
    file: File = None,
    chat: Chat = False,
    request_id: NewId = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Queue a request and print its id."""
    with reporting(as_json):
        fields = _fields(prompts, file, chat, flags)
        request_id = RolloutClient(spool).submit(**fields, request_id=request_id)
        _print(as_json, {"request_id": request_id}, request_id)


for _command in (generate, submit):
    add_flags(_command, Request, typer.Option, without=("prompts", "part"))
    app.command()(_command)


@app.command()
def collect(
    request_id: str,
    spool: SpoolOption,
    timeout: Timeout = None,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the result in the spool.")] = False,
    as_json: Json = False,
) -> None:
    """Wait for a request and print its rollouts."""
    with reporting(as_json):
        with display.progress(Spool(spool, create=False)):
            result = RolloutClient(spool).collect(request_id, timeout, keep)
        _print_result(result, as_json)


@app.command()
def cancel(request_id: str, spool: SpoolOption, as_json: Json = False) -> None:
    """Withdraw a request, waiting or running."""
    with reporting(as_json):
        done = RolloutClient(Spool(spool, create=False).root).cancel(request_id)
        text = f"{request_id} {'is cancelled' if done else 'had already ended'}"
        _print(as_json, {"request_id": request_id, "cancelled": done}, text)


@app.command()
def setup(
    uv_arguments: Annotated[
        list[str] | None, typer.Argument(help="After --, passed to `uv pip install`.")
    ] = None,
    venv: Annotated[
        Path | None, typer.Option(help="Build here, and not where workers look by default.")
    ] = None,
    vllm: Annotated[str, typer.Option(help="The vLLM to install.")] = TESTED_VLLM,
    as_json: Json = False,
) -> None:
    """Build the engine's venv, with vLLM in it."""
    with reporting(as_json):
        place = (venv or engine_venv()).absolute()
        version = build_engine_venv(place, vllm, uv_arguments or [])
        how = "workers will find it" if place == engine_venv() else "give it as a worker's `python`"
        _print(
            as_json, {"venv": str(place), "vllm": version}, f"vLLM {version} is in {place}; {how}"
        )


@app.command()
def schema(
    record: Annotated[Literal["request", "result"], typer.Argument()] = "request",
    as_json: Annotated[bool, typer.Option("--json", help="Print it on one line.")] = False,
) -> None:
    """Print the JSON Schema of a request or a result."""
    encoded = msgspec.json.encode(msgspec.json.schema(Request if record == "request" else Result))
    print((encoded if as_json else msgspec.json.format(encoded)).decode())


for _operation in COMMANDS:
    app.command()(_operation)
app.add_typer(pool_commands.app, name="pool")


def _fields(
    prompts: list[str] | None, file: typer.FileBinaryRead | None, chat: bool, flags: dict[str, Any]
) -> dict[str, Any]:
    fields = request.decode(file.read(request.MAX_BYTES + 1)) if file else {}
    if not isinstance(fields, dict):
        raise RequestError("the request must be a JSON object")
    if prompts:
        fields["prompts"] = [[{"role": "user", "content": p}] if chat else p for p in prompts]
    fields |= read_flags(Request, flags)
    request.validate(fields)
    return fields


def _print(as_json: bool, record: Any, text: str) -> None:
    print(json.dumps(msgspec.to_builtins(record)) if as_json else printable(text))


def _print_result(result: Result, as_json: bool) -> None:
    _print(as_json, result, "") if as_json else display.show_result(result)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a collected result must print in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except OSError as error:
        sys.exit(printable(f"rollout-spool: {error}"))
