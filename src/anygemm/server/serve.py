"""Listening, starting and stopping."""

import asyncio
import gc
import ipaddress
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

import uvicorn
from starlette.concurrency import run_in_threadpool

from anygemm.core.errors import ArgumentError
from anygemm.llm import Model
from anygemm.server.app import Api
from anygemm.server.guards import Guard
from anygemm.server.service import Service

_GRACE_SECONDS = 3  # for running answers to end in, once the server is told to stop


class Server(uvicorn.Server):
    """Takes its port, then loads and prepares a model. Early clients wait for `run`."""

    def __init__(
        self,
        load: Callable[[], Model],
        name: str,
        *,
        host: str,
        port: int,
        parallel: int,
        queue: int,
        speculate: str,
        api_key: str | None,
        is_open: bool = False,
    ) -> None:
        with ExitStack() as stack:
            self._socket, is_loopback = _listen(host, port, api_key is not None or is_open)
            stack.enter_context(self._socket)
            self.service = Service(lambda: _prepared(load(), parallel, speculate), parallel + queue)
            stack.pop_all()
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        config = uvicorn.Config(
            Api(self.service, Guard(is_loopback, api_key), name, speculate).app,
            loop="asyncio",
            http="h11",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # longer than clients', so that they never reuse a closing one
            timeout_graceful_shutdown=_GRACE_SECONDS + 2,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await run_in_threadpool(int)  # or the first stream waits for anyio to be imported
        await super().startup([self._socket])
        self.service.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self.service.stop)
        try:
            await super().shutdown([self._socket])
        finally:
            self.service.close()


def _listen(host: str, port: int, may_be_public: bool) -> tuple[socket.socket, bool]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found)  # IPv4, if it has both
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not is_loopback and not may_be_public:
            raise ArgumentError(
                f"Other machines could reach {host}. Give --api-key, or --no-api-key to let anyone "
                "use the model."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(
            f"Cannot listen on port {port} of {host!r} ({error}). Use another --host or --port."
        ) from None
    # Connections inherit it. Without it, a token may wait 40 ms for the last to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, is_loopback


def _prepared(model: Model, parallel: int, speculate: str) -> Model:
    with ExitStack() as stack:
        stack.enter_context(model)
        model.tokenizer  # noqa: B018  (it refuses a file with no vocabulary)
        with suppress(ArgumentError):  # it writes no text, or has no token that ends one
            model.generate([0], json_schema={})  # the first schema indexes the vocabulary
        model.prepare(parallel, speculate=speculate)
        stack.pop_all()
    gc.collect()
    gc.freeze()  # walking the recordings would stall every answer
    return model
