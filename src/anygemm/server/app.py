"""The routes."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from anygemm.core.errors import FormatError
from anygemm.server.errors import HttpError, bad, http_error
from anygemm.server.fields import MOST_BODY_BYTES, Fields, generation
from anygemm.server.guards import LOCAL_ORIGIN, Guard
from anygemm.server.replies import Json, Reply
from anygemm.server.service import Job, Service

Handler = Callable[[Fields, ExitStack], Coroutine[Any, Any, Response]]

_TEXTS_AT_ONCE = 128  # so that answers, and a client that leaves, need not wait for them all
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Api:
    def __init__(self, service: Service, guard: Guard, name: str, speculate: str) -> None:
        self._service, self._guard, self._name, self._speculate = service, guard, name, speculate
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "you"}
        posts: dict[str, Handler] = {
            "/v1/chat/completions": partial(self._generate, is_chat=True),
            "/v1/completions": partial(self._generate, is_chat=False),
            "/v1/embeddings": self._embed,
        }
        self._router = Router(
            [
                *(Route(path, partial(_post, it), methods=["POST"]) for path, it in posts.items()),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),
                Route("/health", self._health),
            ]
        )
        self.app: ASGIApp = CORSMiddleware(
            self._serve, allow_origin_regex=LOCAL_ORIGIN, allow_methods=["*"], allow_headers=["*"]
        )

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # with one, the router raises its 404 and 405
        try:
            self._guard.check(scope["path"], Headers(scope=scope))
            with ExitStack() as scope["held"], suppress(ClientDisconnect):
                await self._router(scope, receive, send)
            return
        except HTTPException as error:
            where = f"{scope['method']} {scope['path']:.80}"
            refusal = HttpError(error.status_code, f"{error.detail}: {where}.")
        except Exception as error:
            refusal = http_error(error)
        await _json(refusal.body, refusal.status, refusal.headers)(scope, receive, send)

    async def _health(self, request: Request) -> Response:
        self._service.model  # noqa: B018  (it refuses while there is none)
        return _json({"status": "ok", "answers": self._service.taken})

    async def _models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def _model(self, request: Request) -> Response:
        if request.path_params["name"] != self._name:
            raise HttpError(404, f"The only model here is {self._name!r}.", "model_not_found")
        return _json(self._card)

    async def _generate(self, fields: Fields, held: ExitStack, is_chat: bool) -> Response:
        asked = generation(fields, is_chat, self._service.model.chat_template)
        job = held.enter_context(self._service.admit(len(asked.prompts)))
        try:
            reply = await asyncio.to_thread(Reply, self._name, job.model, asked, self._speculate)
        except FormatError as error:  # the template's, on these messages
            raise HttpError(400, str(error)) from None
        except Exception:
            job.check()  # the model may have been closed meanwhile
            raise
        self._service.run(job, reply)
        await job.news()  # so that an early failure has its own status
        if not asked.streams:
            return _json(reply.whole())
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_events(job, reply), 200, headers, "text/event-stream")

    async def _embed(self, fields: Fields, held: ExitStack) -> Response:
        texts, encoding = fields.prompts("input"), fields.take("encoding_format", str, "float")
        if encoding not in ("float", "base64"):
            raise bad("encoding_format", 'encoding_format is "float" or "base64".')
        fields.refuse_rest()
        job = held.enter_context(self._service.admit(1))
        encode, context = (
            partial(job.model.tokenizer.encode, parse_special=False),
            job.model.context,
        )
        ids = await asyncio.to_thread(
            lambda: [encode(t) if isinstance(t, str) else t for t in texts]
        )
        for index, own in enumerate(ids):
            if not 0 < len(own) <= context:
                message = f"Input {index} has {len(own):,} tokens, and may have 1 to {context:,}."
                raise HttpError(400, message, "context_length_exceeded" if own else None, "input")
        data: list[Json] = []
        for first in range(0, len(ids), _TEXTS_AT_ONCE):
            try:
                vectors = await asyncio.to_thread(job.model.embed, ids[first:][:_TEXTS_AT_ONCE])
            except Exception as error:
                self._service.fail(job, error)
            job.check()
            for index, it in enumerate(vectors, first):
                own = it.tolist() if encoding == "float" else base64.b64encode(it).decode()
                data.append({"object": "embedding", "index": index, "embedding": own})
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))
        return _json({"object": "list", "data": data, "model": self._name, "usage": usage})


async def _post(handler: Handler, request: Request) -> Response:
    """Cancels the handler if the client leaves. What it puts in `held` outlasts the response."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MOST_BODY_BYTES:
            raise HttpError(413, f"A body may take {MOST_BODY_BYTES >> 20} MiB. Send less.")
    work = asyncio.create_task(handler(Fields(bytes(body)), request.scope["held"]))
    left = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
        return work.result()
    finally:
        work.cancel()
        left.cancel()


async def _events(job: Job, reply: Reply) -> AsyncIterator[str]:
    try:
        while True:
            events = "".join(f"data: {_dumps(it)}\n\n" for it in reply.chunks())
            if reply.is_finished:
                yield events + "data: [DONE]\n\n"
                return
            yield events
            await job.news()
    except HttpError as error:
        yield f"data: {_dumps(error.body)}\n\n"


def _json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_dumps(content), status, headers, "application/json")
