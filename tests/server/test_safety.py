"""Guards, crowds, clients that leave or stall, a lost device, and SIGTERM."""

import asyncio
import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from itertools import product
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest

from anygemm.cli import main
from anygemm.core.errors import DeviceLostError
from anygemm.llm import Model
from anygemm.runtime.internals import engine_of
from tests.llm.reference import Reference
from tests.llm.stand_in import StandIn, babble, write_chat_model
from tests.llm.test_model import HELLO, expected
from tests.server.conftest import client_of, until
from tests.server.test_interface import pytestmark, write_tiny  # noqa: F401

CAPITALS = list(b"QRVWXYZ")


def connect(server):
    return closing(http.client.HTTPConnection("127.0.0.1", urlsplit(server.url).port, timeout=30))


def call(server, path, headers=(), body=None):
    with connect(server) as connection:
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        with connection.getresponse() as response:
            return response.status, json.load(response)


def slowly(ids):
    time.sleep(0.01)
    return babble(ids)


def test_guards(scripted):
    server, key = scripted(api_key="secret").server, {"Authorization": "Bearer secret"}
    for headers, status in [
        (key, 200),
        (key | {"Host": "localhost:1", "Origin": "http://127.0.0.1:3000"}, 200),
        (key | {"Host": "[::1]:8080"}, 200),
        (key | {"Host": "a.example"}, 403),
        (key | {"Host": "127.0.0.1.a.example"}, 403),
        (key | {"Origin": "http://localhost.a.example"}, 403),
        (key | {"Origin": "null"}, 403),
        ({"Authorization": "Bearer secre\xe9"}, 401),
        ({}, 401),
    ]:
        found, body = call(server, "/v1/models", headers)
        assert (found, "error" in body) == (status, status != 200), headers
    assert call(server, "/health") == (200, {"status": "ok", "answers": 0})
    assert [call(server, it, key)[0] for it in ("/v1/files", "/v1/completions")] == [404, 405]
    for body in (b"{", b"[]", b"[" * 99999, b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": [[]]}'):
        assert call(server, "/v1/completions", key, body)[0] == 400
    assert call(server, "/v1/completions", key, iter([b" " * 2**21] * 3))[0] == 413  # chunked


def test_what_does_not_start(scripted, capsys, monkeypatch):
    """The model does not exist, so these come before loading."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    port = urlsplit(scripted().server.url).port
    for flags, message in [
        (["--port", str(port)], "Use another --host or --port"),
        (["--api-key", ""], "a key is ASCII"),
        (["--host", "0.0.0.0"], "Give --api-key, or --no-api-key"),
    ]:
        if "--host" in flags:
            monkeypatch.setattr(socket, "create_server", None)  # it must not get that far
        with pytest.raises(SystemExit) as exit:
            main(["serve", "missing.gguf", *flags])
        assert exit.value.code and message in capsys.readouterr().err


def test_overload_and_clients_that_leave(scripted):
    it = scripted(context=10**5, parallel=1, queue=1)
    service, it.networks[0].next_token = it.server.service, slowly
    complete = partial(it.client.completions.create, model="tiny", prompt="Q")
    with complete(max_tokens=9999, stream=True), connect(it.server) as waiting:
        waiting.request("POST", "/v1/completions", json.dumps({"prompt": "R", "max_tokens": 9999}))
        until(lambda: service.taken == 2)
        with pytest.raises(openai.RateLimitError) as caught:
            complete()
        assert caught.value.response.headers["retry-after"] == "1"
    until(lambda: service.taken == 0)
    assert complete(max_tokens=3).choices[0].text == expected(it.model, "Q", 3)
    assert len(it.networks[0].runs) < 1000


def test_a_client_that_does_not_read_stalls_nobody(scripted):
    it = scripted(parallel=1, queue=0)
    it.server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    asked = {"messages": HELLO, "max_tokens": 400, "logprobs": True, "top_logprobs": 20}
    with connect(it.server) as slow:
        slow.request("POST", "/v1/chat/completions", json.dumps(asked | {"stream": True}))
        until(lambda: it.networks[0].runs and not it.server.service.taken)
        assert it.server.server_state.tasks  # it is still sending
        assert it.client.completions.create(model="tiny", prompt="Q").usage.completion_tokens == 16
        with slow.getresponse() as response:
            *events, done = response.read().decode().split("data: ")[1:]
    text = "".join(json.loads(own)["choices"][0]["delta"].get("content", "") for own in events)
    assert (len(text), done) == (400, "[DONE]\n\n")


async def crowd(url, longest):
    """32 clients make 3 requests each, and leave a third of them. The others must end."""
    rng, heard = np.random.default_rng(0), []
    start = rng.choice(CAPITALS, 70).tolist()  # over a page, which they share

    async def request(client, prompt, count, patience):
        text, logprobs = "", []
        asked = {"prompt": prompt, "max_tokens": count, "logit_bias": dict.fromkeys(CAPITALS, 50)}
        if patience is None and count % 2:
            (it,) = (await client.completions.create(model="", logprobs=0, **asked)).choices
            text, logprobs = it.text, it.logprobs.token_logprobs
        else:
            async with await client.completions.create(
                model="", logprobs=0, stream=True, **asked
            ) as stream:
                async for chunk in stream:
                    text += chunk.choices[0].text
                    logprobs += chunk.choices[0].logprobs.token_logprobs
                    if patience is not None and len(text) > patience:
                        break
        assert len(text) == count or patience is not None
        heard.append((prompt, list(text.encode()), logprobs))

    async def one(client, plans):
        for prompt, count, fate in plans:
            if fate == 0:  # it leaves at any moment, perhaps while it waits
                task = asyncio.create_task(request(client, prompt, count, count))
                await asyncio.wait([task], timeout=count / longest / 5)
                task.cancel()
                await asyncio.wait([task])
            else:
                await request(client, prompt, count, count // 3 if fate == 1 else None)

    def plan():
        prompt = start[: rng.choice([0, 70])] + rng.choice(CAPITALS, rng.integers(1, 20)).tolist()
        return prompt, int(rng.integers(1, longest)), rng.integers(6)

    async with client_of(url, openai.AsyncOpenAI) as client:
        await asyncio.gather(*(one(client, [plan() for _ in range(3)]) for _ in range(32)))
    return heard


def test_a_crowd_on_a_device_and_then_its_loss(serve, tmp_path, monkeypatch):
    """A float64 model gives each answer's logprobs from its own prompt, so no text was mixed."""
    path = write_tiny(tmp_path / "m.gguf", "llama", {})
    server, client = serve(lambda: Model(path, "vulkan", context=128), parallel=4)
    model, reference = server.service.model, Reference(path)
    network = model.scheduler.network
    recorded = set(network._executables.values())
    heard = asyncio.run(crowd(server.url, 12))
    assert len(heard) > 64 and set(network._executables.values()) == recorded
    for prompt, ids, logprobs in heard:
        rows = reference.logits(prompt + ids)[len(prompt) - 1 : -1]
        wanted = rows[range(len(ids)), ids] - np.logaddexp.reduce(rows, axis=1)
        np.testing.assert_allclose(logprobs, wanted, atol=0.02)
    until(lambda: not server.service.taken)
    assert network.cache.pages_in_use
    model.scheduler.forget()
    assert network.cache.pages_in_use == 0

    def lose(*_):
        raise DeviceLostError("The driver gave it up.")

    complete = partial(client.completions.create, model="", prompt="Q", temperature=0, max_tokens=2)
    before = complete().choices[0].text
    monkeypatch.setattr(Model, "prepare", lambda *_, **__: None)  # which would take as long again
    monkeypatch.setattr(engine_of(model.device).backend, "start_read", lose)
    with pytest.raises(openai.InternalServerError, match=r"503.*gave it up"):
        complete()
    until(lambda: call(server, "/health")[0] == 200)
    assert complete().choices[0].text == before and server.service.model is not model


def test_a_loss_ends_streams_and_gives_503_until_the_model_is_back(scripted, monkeypatch):
    it, is_loaded = scripted(), threading.Event()
    monkeypatch.setattr(StandIn, "prepare", lambda *_: is_loaded.wait(30))
    complete = partial(it.client.completions.create, model="tiny", prompt="Q")

    def lose(ids):
        raise DeviceLostError("The driver gave it up.")

    it.networks[0].next_token = slowly
    with complete(max_tokens=999, stream=True) as stream:
        it.networks[0].next_token = lose
        with pytest.raises(openai.APIError, match="loading again"):
            list(stream)
    assert call(it.server, "/health")[0] == call(it.server, "/v1/completions", (), "{}")[0] == 503
    is_loaded.set()
    until(lambda: call(it.server, "/health")[0] == 200)
    assert complete().choices[0].text == expected(it.model, "Q", 16) and it.networks[0].closed


STAND_IN = """
import sys, time
from anygemm import cli
from anygemm.llm import model
from anygemm.server import serve
from tests.llm import stand_in

model.Network, serve._GRACE_SECONDS = stand_in.StandIn, 0.2
stand_in.babble = lambda ids: time.sleep(0.01) or 81
cli.main(sys.argv[1:])
"""


def test_sigterm_tells_clients_and_ends_cleanly(tmp_path, request):
    flags = ["serve", write_chat_model(tmp_path / "m.gguf"), "--port", "0", "--context", "9999"]
    command, root = [sys.executable, "-c", STAND_IN, *flags], request.config.rootpath
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stderr.readline()
            assert ready.startswith("Serving m on No GPU at http://127.0.0.1:")
            with client_of(ready.split()[-1]) as client:
                stream = client.chat.completions.create(model="m", messages=HELLO, stream=True)
                process.terminate()
                with pytest.raises(openai.APIError, match="shutting down"):
                    list(stream)
            assert (process.wait(30), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_no_value_of_any_field_is_the_servers_fault(scripted):
    server = scripted().server
    values = [-1, 10**30, 1e999, True, "", "\ud800", [], [[]], [10**30], [None], {}, {"1": {}}]
    shared = "max_tokens seed n stop temperature top_k logit_bias logprobs response_format"
    chat = "messages tools tool_choice chat_template_kwargs top_logprobs stream_options"
    for path, usual, names in [
        ("/v1/chat/completions", {"messages": HELLO}, f"{shared} {chat}"),
        ("/v1/completions", {"prompt": "Q"}, "prompt logprobs"),
    ]:
        for name, value in product(names.split(), values):
            asked = usual | {"max_tokens": 1, name: value}
            asked |= {"stop": list("QRVWXYZ")} if name == "max_tokens" else {}
            assert call(server, path, (), json.dumps(asked))[0] in (200, 400, 413), (name, value)
