"""The `rollout-spool` app, and its commands for single requests."""

import inspect
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import typer

from rollout_client.cli import display
from rollout_client.cli import pool as pool_commands
from rollout_client.cli.agent import agent
from rollout_client.cli.batch import batch
from rollout_client.cli.display import show
from rollout_client.cli.doctor.command import doctor
from rollout_client.cli.engine_setup import TESTED_VLLM, build_engine_venv
from rollout_client.cli.gateway import gateway
from rollout_client.cli.gc import gc
from rollout_client.cli.monitor.metrics import metrics
from rollout_client.cli.monitor.status import status
from rollout_client.cli.monitor.top import top
from rollout_client.cli.report import report
from rollout_client.cli.reporting import Json, SpoolOption, WorkerWait, open_once_made, reporting
from rollout_client.client import RolloutClient
from rollout_spool.errors import RequestError, printable
from rollout_spool.fs.layout import Spool
from rollout_spool.launch.flags import add_flags, flag, new_app, read_flags, version_option
from rollout_spool.launch.settings import engine_venv
from rollout_spool.records import request, strict_json
from rollout_spool.records.request import Request
from rollout_spool.records.result import Result

app = new_app(no_args_is_help=True)

Timeout = Annotated[float | None, typer.Option(help="Give up waiting after this many seconds.")]
Prompts = Annotated[list[str] | None, typer.Argument(help="Text prompts.", show_default=False)]
Chat = Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's chat message.")]
File = Annotated[
    typer.FileBinaryRead | None,
    typer.Option(help="A request in JSON, or - for stdin. Flags override its fields."),
]
NewId = Annotated[str | None, typer.Option(help="Name the request, so that a retry is harmless.")]


@app.callback()
def rollout_spool(version: Annotated[bool, version_option("rollout-spool")] = False) -> None:
    """Ask a spool's workers for rollouts."""


def generate(
    spool: SpoolOption,
    prompts: Prompts = None,
    file: File = None,
    chat: Chat = False,
    request_id: NewId = None,
    timeout: Timeout = None,
    worker_wait_s: WorkerWait = 2.0,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Submit a request and print its rollouts."""
    with reporting(as_json):
        fields = _fields(prompts, file, chat, flags)
        with display.progress(opened := open_once_made(spool)):
            client = RolloutClient(opened.root, worker_wait_s=worker_wait_s)
            result = client.generate(**fields, request_id=request_id, timeout=timeout, keep=True)
        _print_result(result, as_json)
        client.discard(result.request_id)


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
        if not os.path.exists(os.path.expanduser(spool)):
            print(printable(f"rollout-spool: making a new spool in {spool}"), file=sys.stderr)
        request_id = RolloutClient(spool).submit(**fields, request_id=request_id)
        with _output_of(request_id):
            show(as_json, {"request_id": request_id}, request_id)


for _command in (generate, submit):
    add_flags(
        _command,
        Request,
        without=("prompts", *request.SET_BY_THE_CLIENT),
        hidden=request.OTHER_APIS,
    )
    app.command()(_command)


@app.command()
def collect(
    request_id: str,
    spool: SpoolOption,
    timeout: Timeout = None,
    worker_wait_s: WorkerWait = 2.0,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the result in the spool.")] = False,
    as_json: Json = False,
) -> None:
    """Wait for a request and print its rollouts."""
    with reporting(as_json):
        with display.progress(Spool(spool, create=False)):
            client = RolloutClient(spool, worker_wait_s=worker_wait_s)
            result = client.collect(request_id, timeout, keep=True)
        _print_result(result, as_json)
        if not keep:
            client.discard(request_id)


@app.command()
def cancel(request_id: str, spool: SpoolOption, as_json: Json = False) -> None:
    """Withdraw a request, waiting or running."""
    with reporting(as_json):
        done = RolloutClient(Spool(spool, create=False).root).cancel(request_id)
        text = f"{request_id} {'is cancelled' if done else 'had already ended'}"
        show(as_json, {"request_id": request_id, "cancelled": done}, text)


@app.command()
def discard(request_id: str, spool: SpoolOption, as_json: Json = False) -> None:
    """End a request and remove its record, so that its id is free."""
    with reporting(as_json):
        done = RolloutClient(Spool(spool, create=False).root).discard(request_id)
        text = f"{request_id} {'is discarded' if done else 'is not in the spool'}"
        show(as_json, {"request_id": request_id, "discarded": done}, text)


@app.command()
def setup(
    uv_arguments: Annotated[
        list[str] | None, typer.Argument(help="After --, passed to `uv pip install`.")
    ] = None,
    venv: Annotated[
        Path | None, typer.Option(help="Build here, and not where workers look by default.")
    ] = None,
    vllm: Annotated[str, typer.Option(help="The vLLM to install.")] = TESTED_VLLM,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Also download FlashInfer's compiled kernels.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Build the engine's venv, with vLLM in it."""
    with reporting(as_json):
        place = (venv or engine_venv()).absolute()
        version = build_engine_venv(place, vllm, uv_arguments or [], kernels)
        how = "workers will find it" if place == engine_venv() else "give it as a worker's `python`"
        show(as_json, {"venv": str(place), "vllm": version}, f"vLLM {version} is in {place}; {how}")


@app.command()
def schema(
    record: Annotated[Literal["request", "result"], typer.Argument()] = "request",
    as_json: Annotated[bool, typer.Option("--json", help="Print it on one line.")] = False,
) -> None:
    """Print the JSON Schema of a request or a result."""
    encoded = msgspec.json.encode(msgspec.json.schema(Request if record == "request" else Result))
    print((encoded if as_json else msgspec.json.format(encoded)).decode())


for _operation in batch, gateway, agent, report, status, top, metrics, doctor, gc:
    app.command()(_operation)
app.add_typer(pool_commands.app, name="pool")
for _info in app.registered_commands + pool_commands.app.registered_commands:
    _info.short_help = inspect.getdoc(_info.callback)  # or the list of commands cuts it short


def _fields(
    prompts: list[str] | None, file: typer.FileBinaryRead | None, chat: bool, flags: dict[str, Any]
) -> dict[str, Any]:
    for name, ours in request.OTHER_APIS.items():
        if flags[name] is not None:
            right = "the prompts as arguments, or --file" if ours == "prompts" else flag(ours)
            raise RequestError(f"there is no {flag(name)}; give {right}")
    fields = request.decode(file.read(request.MAX_BYTES + 1)) if file else {}
    if not isinstance(fields, dict):
        raise RequestError(strict_json.FORM)
    if prompts:
        fields["prompts"] = [[{"role": "user", "content": p}] if chat else p for p in prompts]
    elif chat:
        raise RequestError("--chat is for prompts that are given as arguments")
    fields |= read_flags(Request, flags)
    request.validate(fields)
    return fields


def _print_result(result: Result, as_json: bool) -> None:
    with _output_of(result.request_id):
        show(as_json, result, "") if as_json else display.show_result(result)


@contextmanager
def _output_of(request_id: str) -> Iterator[None]:
    """Once this block has ended, what it printed is written. If not, say how to get it again."""
    try:
        yield
        sys.stdout.flush()
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            os.fsync(sys.stdout)  # NFS reports a full disk no sooner
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        sys.exit(f"rollout-spool: cannot write the output: {error}; collect {request_id} again")


def main() -> None:
    if not isinstance(sys.stdout, io.TextIOWrapper):
        sys.exit("rollout-spool: standard output is closed")
    sys.stdout.reconfigure(errors="backslashreplace")  # a result must print in any locale
    try:
        app()
    except OSError as error:
        sys.exit(printable(f"rollout-spool: {error}"))
