"""Real servers on loopback, each on a thread of its own."""

import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from anygemm.llm import Model
from anygemm.server.serve import Server
from tests.llm.stand_in import stand_in, write_chat_model
from tests.llm.vocabularies import CHATML

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Use <think>, </think> and <tool_call>.{% endif %}" + CHATML
)


def client_of(url, kind=openai.OpenAI, key="none"):
    """It goes through no proxy, whatever the environment says."""
    http = openai.DefaultHttpxClient if kind is openai.OpenAI else openai.DefaultAsyncHttpxClient
    return kind(
        base_url=url, api_key=key, max_retries=0, timeout=60, http_client=http(trust_env=False)
    )


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def serve(load, **options):
            usual = {"parallel": 4, "queue": 64, "speculate": "auto", "api_key": None}
            server = Server(load, "tiny", host="127.0.0.1", port=0, **usual | options)
            thread = threading.Thread(target=server.run)
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return server, stack.enter_context(client_of(server.url))

        yield serve


@pytest.fixture
def scripted(serve, monkeypatch, tmp_path):
    """A server over a stand-in network. After `say(text)`, that is the next chat's answer."""
    networks = stand_in(monkeypatch)
    path = write_chat_model(tmp_path / "m.gguf", template=TEMPLATE)

    def scripted(context=1024, **options):
        server, client = serve(lambda: Model(path, context=context), **options)
        model = server.service.model
        opening, (end,) = model.tokenize("<|im_start|>assistant\n"), model.tokenize("<|im_end|>")

        def say(text):
            def next_token(ids):
                starts = [at for at, id in enumerate(ids) if id == opening[0]]
                said = len(ids) - starts[-1] - len(opening) if starts else -1
                return text.encode()[said] if 0 <= said < len(text.encode()) else end

            networks[-1].next_token = next_token

        return SimpleNamespace(
            server=server, client=client, model=model, networks=networks, say=say
        )

    return scripted
