"""`Gateway`: the server on a thread of the trainer's process."""

import importlib.util
import os
import socket
import threading
import time
from typing import Any, Self

from rollout_client.agents.parse import response_template
from rollout_client.aio import AsyncRolloutClient
from rollout_client.client import Path, RolloutClient
from rollout_client.gateway.policy import Policy
from rollout_client.gateway.service import Service
from rollout_client.gateway.sessions import Session, Sessions, new_key
from rollout_spool.errors import SetupError
from rollout_spool.records import request

MAX_SESSIONS = 10_000
MAX_SESSION_BYTES = 64 * 2**20
MAX_BODY_BYTES = 16 * 2**20

_EXTRA = ("httptools", "jinja2", "starlette", "transformers", "uvicorn")
_DEFAULTS = {
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "stop", "stop_token_ids", "chat_template_kwargs"),
    *("logit_bias", "follow", "priority", "deadline_s"),
}


class Gateway:
    """Serves agents in vLLM's HTTP format, within a `with` block. Safe to share between threads.

    `defaults` are request options for calls that do not set their own. With `fork_on_rewrite`, a
    chat template that rewrites earlier turns starts a new episode, as in `Episode.add_or_fork`.
    """

    def __init__(
        self,
        client: RolloutClient,
        *,
        weights_dir: Path,
        host: str = "127.0.0.1",
        port: int = 0,
        model: str = "policy",
        api_key: str | None = None,
        defaults: dict[str, Any] | None = None,
        fork_on_rewrite: bool = False,
        trust_remote_code: bool = False,
        max_sessions: int = MAX_SESSIONS,
        max_session_bytes: int = MAX_SESSION_BYTES,
        max_body_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        if absent := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
            raise SetupError(f"the gateway needs {absent[0]}; install rollout-spool[gateway]")
        if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
            raise SetupError("`api_key` must be one word, in ASCII")
        if min(max_sessions, max_session_bytes, max_body_bytes) < 1:
            raise SetupError("the gateway's limits must each be at least 1")
        self._address = host, port
        self._url: str | None = None
        self._service = Service(
            defaults=_checked(defaults or {}),
            client=AsyncRolloutClient(client.spool, worker_wait_s=client.worker_wait_s),
            policy=Policy(client, weights_dir, None, trust_remote_code),
            model=model,
            api_key=api_key or new_key(),
            fork_on_rewrite=fork_on_rewrite,
            trust_remote_code=trust_remote_code,
            max_body_bytes=max_body_bytes,
            max_session_bytes=max_session_bytes,
            sessions=Sessions(max_sessions),
        )
        response_template(self._service.policy.tokenizer)  # it may import TRL, which is slow

    @property
    def url(self) -> str:
        """Where it listens."""
        if self._url is None:
            raise SetupError("the gateway is not running; use it in a `with` block")
        return self._url

    @property
    def base_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def api_key(self) -> str:
        """The trainer's key, which manages sessions. What it samples is not recorded."""
        return self._service.api_key

    @property
    def weights_dir(self) -> Path:
        """Set this to move to new weights. Calls in flight end on those that they began with."""
        return self._service.policy.weights_dir

    @weights_dir.setter
    def weights_dir(self, weights_dir: Path) -> None:
        self._service.move_to(weights_dir)

    def session(self) -> Session:
        """A new session, with a key of its own."""
        return Session(self._service.sessions, self.base_url)

    def __enter__(self) -> Self:
        import uvicorn

        from rollout_client.gateway.routes import build_app

        if self._url or self._service.unrecorded.closed:
            raise SetupError("a gateway runs once; make a new one")
        listener = _listen(*self._address)
        config = uvicorn.Config(
            build_app(self._service),
            loop="asyncio",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,  # the trainer's logging is its own
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=600,  # a tool may run for minutes between two turns
            timeout_graceful_shutdown=5,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="gateway", daemon=True
        )
        host, port = listener.getsockname()[:2]
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                raise SetupError("the gateway's server did not start", "setup_failed")
            time.sleep(0.005)
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        self._url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        return self

    def __exit__(self, *exception: object) -> None:
        self._url = None
        self._service.close()
        self._server.should_exit = True
        self._thread.join()


def _checked(defaults: dict[str, Any]) -> dict[str, Any]:
    for name in sorted(defaults.keys() - _DEFAULTS):
        raise SetupError(f"`defaults` cannot hold {name!r}; {request.suggest(name, _DEFAULTS)}")
    chat = [{"role": "user", "content": "?"}]
    request.validate({"weights_dir": os.curdir, "prompts": [chat], "max_tokens": 1} | defaults)
    return {name: value for name, value in defaults.items() if value is not None}


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host or "127.0.0.1", port), family=family)
    except (OSError, OverflowError) as error:
        raise SetupError(f"the gateway cannot listen on {host}:{port}: {error}") from None
    # Connections inherit this. Without it, a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
