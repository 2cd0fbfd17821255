"""The `rollout-spool gateway` command."""

import gc
import hashlib
import math
import os
import signal
import threading
from typing import Annotated

import msgspec
import typer

from rollout_client.cli.display import show
from rollout_client.cli.reporting import Json, SpoolOption, reporting
from rollout_client.client import RolloutClient
from rollout_client.gateway import server
from rollout_client.serving import settings
from rollout_spool.checkpoints import weights
from rollout_spool.errors import SetupError
from rollout_spool.fs.layout import Spool

KEY_VARIABLE = "ROLLOUT_GATEWAY_KEY"  # not a flag, which other users could read in `ps`


def gateway(
    spool: SpoolOption,
    weights_dir: Annotated[str, typer.Option(help="The weights to start with.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port. 0 takes a free one.")] = 0,
    model: Annotated[str, typer.Option(help="The model name that agents ask for.")] = "policy",
    defaults: Annotated[
        str, typer.Option(help="Request options in JSON, for calls that set none.")
    ] = "{}",
    fork_on_rewrite: Annotated[
        bool,
        typer.Option("--fork-on-rewrite", help="Follow a chat template that rewrites history."),
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the tokenizer's own code.")
    ] = False,
    worker_wait_s: Annotated[
        float | None,
        typer.Option(
            help="Fail calls once no worker has been alive for this long. "
            "Default: 2, or never with --vllm-admin."
        ),
    ] = None,
    max_sessions: Annotated[
        int, typer.Option(help="The most open sessions.")
    ] = server.MAX_SESSIONS,
    max_session_bytes: Annotated[
        int, typer.Option(help="The most that a session may record.")
    ] = settings.MAX_SESSION_BYTES,
    max_body_bytes: Annotated[
        int, typer.Option(help="The largest call.")
    ] = settings.MAX_BODY_BYTES,
    max_memory_bytes: Annotated[
        int, typer.Option(help="The most that calls in flight may take.")
    ] = settings.MAX_MEMORY_BYTES,
    retry_wait_s: Annotated[
        float, typer.Option(help="How long a call runs on for a caller that has left.")
    ] = server.RETRY_WAIT_S,
    name: Annotated[
        str | None,
        typer.Option(help="Under which it keeps its state. Default: one made from the command."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the saved weights, if there are any.")
    ] = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Forget the weights and sessions of its last run.")
    ] = False,
    vllm_admin: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER", help="Also answer vLLM's admin routes, for weights in this folder."
        ),
    ] = None,
    allow_keyless: Annotated[
        bool,
        typer.Option(
            "--allow-keyless",
            help="With --vllm-admin, let anyone who can reach it sample and replace its weights.",
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Serve agents through OpenAI's API. The key is $ROLLOUT_GATEWAY_KEY, or is made and shown."""
    with reporting(as_json):
        try:
            options = msgspec.json.decode(defaults, type=dict[str, object])
        except msgspec.DecodeError as error:
            raise SetupError(f"--defaults must be a JSON object: {error}") from None
        given_key = os.environ.get(KEY_VARIABLE)
        if worker_wait_s is None:  # some of those trainers end at their first failed call
            worker_wait_s = 2.0 if vllm_admin is None else math.inf
        location = weights.locate(os.path.expanduser(weights_dir), os.getcwd())
        settings = location, host, port, model, vllm_admin and os.path.abspath(vllm_admin)
        served = server.Gateway(
            RolloutClient(Spool(spool, create=False).root, worker_wait_s=worker_wait_s),
            weights_dir=weights_dir,
            host=host,
            port=port,
            model=model,
            api_key=given_key,
            defaults=options,
            fork_on_rewrite=fork_on_rewrite,
            trust_remote_code=trust_remote_code,
            max_sessions=max_sessions,
            max_session_bytes=max_session_bytes,
            max_body_bytes=max_body_bytes,
            max_memory_bytes=max_memory_bytes,
            retry_wait_s=retry_wait_s,
            name=name or _name_for(settings),
            resume=resume,
            fresh=fresh,
            vllm_admin=vllm_admin,
            allow_keyless=allow_keyless,
        )
        # Python's collector would walk transformers, and each call in flight, again and again.
        gc.freeze()
        gc.set_threshold(20_000)
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        with served:
            facts = {"url": served.url, "weights_dir": os.fspath(served.weights_dir)}
            facts |= {} if given_key else {"api_key": served.api_key}
            show(as_json, facts, "\n".join(f"{name}: {value}" for name, value in facts.items()))
            stop.wait()


def _name_for(settings: tuple[object, ...]) -> str:
    """The same command gets the same name. Stored states have this form, suffix and all."""
    return f"{hashlib.sha256(ascii(settings).encode()).hexdigest()[:12]}-1"
