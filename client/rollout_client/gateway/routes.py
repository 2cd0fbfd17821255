"""The ASGI app: who may call what, how much they may send, and what a disconnect does."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

import msgspec
import xxhash
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from rollout_client.gateway.call import Call
from rollout_client.gateway.chat import chat
from rollout_client.gateway.completions import complete, generate
from rollout_client.gateway.history import History
from rollout_client.gateway.service import Service
from rollout_client.gateway.sessions import Answer, SessionState, digest
from rollout_client.openai import bodies
from rollout_client.openai.errors import HttpError
from rollout_spool.errors import RolloutError, SetupError, WeightsError
from rollout_spool.fs.layout import Spool
from rollout_spool.records.request import check_id
from rollout_spool.upkeep.retention import Version

_log = logging.getLogger(__name__)

_Endpoint = Callable[[Request], Awaitable[Response]]


def build_app(service: Service) -> Starlette:
    routes = _Routes(service)
    return Starlette(
        routes=[
            Route(path, endpoint, methods=[method])
            for method, path, endpoint in (
                ("POST", "/v1/chat/completions", routes.sampling(bodies.ChatBody, chat)),
                ("POST", "/v1/completions", routes.sampling(bodies.CompletionBody, complete)),
                ("POST", "/inference/v1/generate", routes.sampling(bodies.GenerateBody, generate)),
                ("GET", "/v1/models", routes.models),
                ("GET", "/health", routes.health),
                ("POST", "/sessions", routes.open_session),
                ("GET", "/sessions/{id}/episodes", routes.episodes),
                ("DELETE", "/sessions/{id}", routes.close_session),
                ("PUT", "/weights", routes.move_to_weights),
            )
        ],
        exception_handlers=dict.fromkeys(
            (HttpError, RolloutError, HTTPException, ClientDisconnect, Exception), _failure
        ),
    )


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def sampling(
        self, kind: type[bodies.Body], serve: Callable[[Call, Any], Coroutine[Any, Any, Answer]]
    ) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            session = self._caller(request)
            data = await self._read(request)
            headers = request.headers
            idempotency_key = headers.get("idempotency-key", "")
            # OpenAI's and Anthropic's clients number their tries.
            retry = bool(idempotency_key) or headers.get("x-stainless-retry-count", "0") != "0"
            rollout = headers.get("x-session-id", "")
            key = xxhash.xxh3_128(f"{kind.__name__}\n{rollout}\n{idempotency_key}\n".encode())
            key.update(data)

            async def work() -> Answer:
                body = bodies.read(data, kind)
                return await serve(self._call(session, body, rollout), body)

            answer = await _while_connected(request, session.once(key.digest(), retry, work))
            return Response(answer.content, media_type=answer.media_type)

        return endpoint

    def _call(self, session: SessionState, body: Any, rollout: str) -> Call:
        service = self._service
        if body.model not in (None, service.model):
            message = f"this gateway serves only the model {service.model!r}"
            raise HttpError(404, "model_not_found", message, "model")
        if session.size >= service.max_session_bytes:
            message = f"this session has reached its limit of {service.max_session_bytes:,} bytes"
            raise HttpError(413, "session_full", message)
        affinity = session.id if session.history else None
        if rollout:  # one key may carry many rollouts, each with a history of its own
            affinity = f"{session.id}-{hashlib.sha256(rollout.encode()).hexdigest()[:16]}"
        return Call(
            client=service.client,
            policy=service.policy,
            history=session.history or History(),
            model=service.model,
            defaults=service.defaults,
            session=affinity,
            fork_on_rewrite=service.fork_on_rewrite,
        )

    async def models(self, request: Request) -> Response:
        self._caller(request)
        card = {"id": self._service.model, "object": "model", "created": 0}
        return _json({"object": "list", "data": [card | {"owned_by": "rollout-spool"}]})

    async def health(self, request: Request) -> Response:
        return Response()

    async def open_session(self, request: Request) -> Response:
        self._require_trainer(request)
        try:
            session, api_key = self._service.sessions.open()
        except SetupError as error:
            raise HttpError(429, "too_many_sessions", error.message) from None
        base_url = f"{request.base_url}v1"
        return _json({"id": session.id, "base_url": base_url, "api_key": api_key}, 201)

    async def episodes(self, request: Request) -> Response:
        session = self._named_session(request)
        assert session.history
        episodes = await asyncio.to_thread(session.history.episodes, session.id)
        return StreamingResponse(_json_list(episodes), media_type="application/json")

    async def close_session(self, request: Request) -> Response:
        self._service.sessions.close(self._named_session(request).id)
        return Response(status_code=204)

    async def move_to_weights(self, request: Request) -> Response:
        """Only to a version that was published into the spool: no caller names a path."""
        self._require_trainer(request)
        body = bodies.read(await self._read(request), bodies.WeightsBody)
        version = Version(check_id(body.run), body.version)

        def move() -> None:
            folder = version.folder(Spool(self._service.client.sync.spool)).path
            if not os.path.isdir(folder):
                message = f"the run {body.run!r} has no version {body.version}"
                raise HttpError(404, "weights_not_found", message)
            self._service.move_to(folder)

        try:
            await asyncio.to_thread(move)
        except WeightsError as error:
            raise HttpError(400, error.code, error.message) from None
        return Response(status_code=204)

    def _caller(self, request: Request) -> SessionState:
        scheme, _, api_key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if digest(api_key) == digest(self._service.api_key):
                return self._service.unrecorded
            if session := self._service.sessions.with_key(api_key):
                return session
        message = "send `Authorization: Bearer KEY`, with the key of an open session"
        raise HttpError(401, "invalid_api_key", message)

    def _require_trainer(self, request: Request) -> None:
        if self._caller(request) is not self._service.unrecorded:
            raise HttpError(403, "forbidden", "this needs the gateway's own key, not a session's")

    def _named_session(self, request: Request) -> SessionState:
        self._require_trainer(request)
        if session := self._service.sessions.with_id(request.path_params["id"]):
            return session
        raise HttpError(404, "session_not_found", "no open session has this id")

    async def _read(self, request: Request) -> bytes:
        chunks, size, limit = [], 0, self._service.max_body_bytes
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                raise HttpError(413, "body_too_large", f"the body is over {limit:,} bytes")
            chunks.append(chunk)
        return b"".join(chunks)


async def _while_connected(request: Request, work: Coroutine[Any, Any, Answer]) -> Answer:
    """Once the body has been read, the only message left for a request is its disconnect."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _json(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def _json_list(items: list[Any]) -> Iterator[bytes]:
    """One at a time, since each episode's JSON has its own copy of the images that they share."""
    yield b"["
    for index, item in enumerate(items):
        yield b"," * bool(index) + msgspec.json.encode(item)
    yield b"]"


async def _failure(request: Request, error: Exception) -> Response:
    match error:
        case HttpError():
            failure = error
        case RolloutError():
            if (failure := HttpError.of(error)).status >= 500:
                _log.warning("a call failed with %s: %s", error.code, error)
        case HTTPException():
            failure = HttpError(error.status_code, "no_such_route", error.detail)
        case ClientDisconnect():
            failure = HttpError(400, "disconnected", "the caller has left")
        case _:  # uvicorn logs its traceback
            failure = HttpError(500, "internal_error", "the gateway failed; see its log")
    return _json(failure.body(), failure.status)
