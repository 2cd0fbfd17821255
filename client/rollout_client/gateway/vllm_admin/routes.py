"""vLLM's admin routes, and what they change about a call: its key, its model, and a pause."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from rollout_client.gateway.routes import SMALL_BODY_BYTES, Routes
from rollout_client.gateway.service import Service
from rollout_client.gateway.session_call import SessionCall
from rollout_client.gateway.sessions import SessionState
from rollout_client.gateway.vllm_admin import facts
from rollout_client.gateway.vllm_admin.access import Access
from rollout_client.gateway.vllm_admin.models import ServedModels
from rollout_client.openai import bodies
from rollout_client.openai.errors import HttpError, unsupported
from rollout_client.serving.app import RouteTable, key_of, model_card
from rollout_client.serving.keys import could_be_ours
from rollout_client.serving.responses import as_json, read_body
from rollout_spool import __version__
from rollout_spool.queue.heartbeat import WorkerStatus

_DRAIN_POLL_S = 0.02
_NO_TRANSFER = HttpError(
    400,
    "unsupported",
    "workers open no port, so weights cannot reach them by NCCL or IPC. Save them under the "
    "gateway's `vllm_admin` folder, and send the path to /update_weights as `weight_dir`, or to "
    "/v1/load_lora_adapter. In TRL, train a LoRA or use rollout_client.trl.AsyncGRPOTrainer; in "
    "prime-rl, set the weight broadcast's type to filesystem",
)
_TRANSFER_ROUTES = (
    *("/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update"),
    "/init_broadcaster",
)

_Text = Annotated[str, Meta(min_length=1, max_length=4096)]
_Handler = Callable[[Request], Awaitable[Response]]
T = TypeVar("T")


class _UnloadBody(bodies.Body, kw_only=True):
    lora_name: _Text


class _LoadBody(_UnloadBody, kw_only=True):
    neutral: ClassVar[dict[str, Any]] = {"is_3d_lora_weight": False}

    lora_path: _Text
    load_inplace: bool = False


class _Update(bodies.Body, kw_only=True):
    weight_dir: _Text | None = None
    update_info: Any = None


class VllmRoutes(Routes):
    def __init__(self, service: Service, served: ServedModels, access: Access) -> None:
        super().__init__(service)
        self._served, self._access = served, access
        self._publishing = ThreadPoolExecutor(1, "gateway-publish")
        self._resumed = asyncio.Event()
        self._resumed.set()
        self._held: set[SessionCall] = set()  # by a pause
        self._running: set[SessionCall] = set()

    def table(self) -> RouteTable:
        admin: RouteTable = [
            ("GET", "/server_info", self.server_info),
            ("GET", "/version", self.version),
            ("GET", "/openapi.json", self.openapi),
            ("GET", "/get_world_size", self.world_size),
            ("GET", "/metrics", self.metrics),
            ("POST", "/pause", self.pause),
            ("POST", "/resume", self.resume),
            ("GET", "/is_paused", self.is_paused),
            ("POST", "/update_weights", self.update_weights),
            ("POST", "/v1/load_lora_adapter", self.load_adapter),
            ("POST", "/load_lora_adapter", partial(self.load_adapter, in_place=True)),  # prime-rl's
            ("POST", "/v1/unload_lora_adapter", self.unload_adapter),
            *(("POST", path, self.refuse_transfer) for path in _TRANSFER_ROUTES),
        ]
        guarded = [(verb, path, self._for_trainers(handler)) for verb, path, handler in admin]
        return super().table() + guarded

    def close(self) -> None:
        self._publishing.shutdown(cancel_futures=True)

    def caller(self, request: Request) -> SessionState:
        """The key of a closed session is still refused, or its calls would go unrecorded."""
        if not self._access.keyless or could_be_ours(key_of(request)):
            return super().caller(request)
        self._access.refuse_web_pages(request.headers)
        self._access.refuse_other_users(request.scope["client"], request.scope["server"])
        return self.service.unrecorded

    def _for_trainers(self, handler: _Handler) -> _Handler:
        async def guarded(request: Request) -> Response:
            if self.caller(request) is not self.service.unrecorded:
                raise HttpError(403, "forbidden", "a session's key does not open this route")
            return await handler(request)

        return guarded

    @asynccontextmanager
    async def admitted(self, call: SessionCall, body: Any) -> AsyncIterator[None]:
        """A call that came before its adapter was unloaded is served, however long the pause."""
        served, name = self._served, body.model
        policy = served.named(name) or await self._change(served.find, name)
        call.model = name or served.names[0]
        if isinstance(body, bodies.GenerateBody):
            call.masks = facts.keep_ids(await asyncio.to_thread(self.service.fleet.last_known))
        try:
            self._held.add(call)
            while not self._resumed.is_set():
                await self._resumed.wait()
            self._held.remove(call)
            self._running.add(call)
            if served.is_on_an_old_base(name):
                await self._change(served.rebase, name)
            call.policy = served.named(name) or policy
            yield
        finally:
            self._held.discard(call)
            self._running.discard(call)

    async def pause(self, request: Request) -> Response:
        """Workers may serve others too, so they draw on. New calls wait here until `resume`."""
        if (mode := request.query_params.get("mode", "abort")) not in ("abort", "wait", "keep"):
            raise unsupported("mode", "must be abort, wait or keep")
        self._resumed.clear()
        while mode != "keep" and self._running and not self._resumed.is_set():
            if mode == "abort":
                drawing = [call.drawing for call in self._running if call.drawing]
                await asyncio.gather(*map(self.service.requests.cut_short, drawing))
            await asyncio.sleep(_DRAIN_POLL_S)
        return as_json({"status": "paused"})

    async def resume(self, request: Request) -> Response:
        self._resumed.set()
        return as_json({"status": "resumed"})

    async def is_paused(self, request: Request) -> Response:
        return as_json({"is_paused": not self._resumed.is_set()})

    async def update_weights(self, request: Request) -> Response:
        # The body of an NCCL transfer lists every tensor, so it is not small.
        body = bodies.read(await read_body(request, self.service.max_body_bytes), _Update)
        if body.weight_dir is None or body.update_info is not None:
            return await self.refuse_transfer(request)
        await self._change(self._served.update, body.weight_dir)
        return as_json({"status": "ok"})

    async def load_adapter(self, request: Request, in_place: bool = False) -> Response:
        body = bodies.read(await read_body(request, SMALL_BODY_BYTES), _LoadBody)
        load = partial(self._served.load, in_place=in_place or body.load_inplace)
        await self._change(load, body.lora_name, body.lora_path)
        return as_json({"status": "ok"})

    async def unload_adapter(self, request: Request) -> Response:
        body = bodies.read(await read_body(request, SMALL_BODY_BYTES), _UnloadBody)
        await self._change(self._served.unload, body.lora_name)
        return as_json({"status": "ok"})

    async def refuse_transfer(self, request: Request) -> Response:
        return as_json(_NO_TRANSFER.body(), _NO_TRANSFER.status)

    async def health(self, request: Request) -> Response:
        """Trainers wait for this before they ask what the fleet can do."""
        await self._workers()
        return Response()

    async def models(self, request: Request) -> Response:
        self.caller(request)
        workers, names = await asyncio.to_thread(self.service.fleet.last_known), self._served.names
        length = {"max_model_len": facts.max_model_len(workers, self.service.policy)}
        cards = [model_card(name) | length | {"parent": None} for name in names]
        cards += [
            model_card(name) | length | {"parent": names[0]} for name in self._served.adapters
        ]
        return as_json({"object": "list", "data": cards})

    async def server_info(self, request: Request) -> Response:
        name = self._served.names[0]
        return as_json(facts.server_info(await self._workers(), self.service.policy, name))

    async def version(self, request: Request) -> Response:
        return as_json({"version": facts.DIALECT, "rollout_spool": __version__})

    async def openapi(self, request: Request) -> Response:
        paths: dict[str, dict[str, Any]] = {}
        for verb, path, _ in self.table():
            if path not in _TRANSFER_ROUTES:
                paths.setdefault(path, {})[verb.lower()] = {}
        about = {"title": "rollout-spool", "version": __version__}
        return as_json({"openapi": "3.1.0", "info": about, "paths": paths})

    async def world_size(self, request: Request) -> Response:
        return as_json({"world_size": facts.world_size(await self._workers())})

    async def metrics(self, request: Request) -> Response:
        service, held, name = self.service, len(self._held), self._served.names[0]

        def text() -> bytes:
            queued = held + len(service.store.spool.requests.names())
            return generate_latest(facts.Metrics(service.fleet.statuses(), queued, name))

        return Response(await asyncio.to_thread(text), media_type=CONTENT_TYPE_LATEST)

    async def _workers(self) -> list[WorkerStatus]:
        if workers := await asyncio.to_thread(self.service.fleet.last_known):
            return workers
        message = f"no worker has started on {self.service.store.spool.root} yet"
        raise HttpError(503, "no_worker", message)

    async def _change(self, change: Callable[..., T], *arguments: str) -> T:
        return await asyncio.wrap_future(self._publishing.submit(change, *arguments))
