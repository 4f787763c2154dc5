"""`hf:` addresses, through the real client to a server on this machine."""

import hashlib
import json
import re
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

import anygemm as ag
from anygemm.llm import Model
from anygemm.llm import hub as hub_module
from anygemm.llm.hub import download, is_remote
from tests.cli.conftest import run as run
from tests.llm.anchors import write_anchor
from tests.llm.stand_in import stand_in, write_chat_model
from tests.llm.vocabularies import byte_level, write_file

_REFUSALS = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound"), "odd": (400, "")}


class _Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, name = self.path.partition("/resolve/")
        data = self.server.files.get(name.partition("/")[2])
        usual = (404, "EntryNotFound") if data is None else (200, "")
        status, code = _REFUSALS.get(repository.rpartition("/")[2], usual)
        body = data if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        if self.path.startswith("/api/models/"):
            listing = [
                {"type": "file", "path": it, "size": 1, "oid": "1"} for it in self.server.files
            ]
            return self.reply(200, json.dumps(listing).encode())
        if (part := self.headers["Range"]) and self.server.serves_ranges:
            first, last = map(int, re.findall(r"\d+", part))
            data = self.server.files[self.path.partition("/resolve/main/")[2]]
            return self.reply(206, data[first : last + 1])
        if part:
            return self.reply(200, b"")
        self.server.fetched.append(self.path)
        self.wfile.write(self.do_HEAD())

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def _stay_on_this_machine(monkeypatch):
    """A client that ignores the settings below fails here, before it connects."""
    resolve = socket.getaddrinfo

    def only_local(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"The client looked up {host}.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_local)


@pytest.fixture(scope="module")
def server():
    with HTTPServer(("127.0.0.1", 0), _Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    server.files, server.fetched, server.serves_ranges = {}, [], False
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The client reads HF_ENDPOINT into these two when it is imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return server


def test_run_downloads_once(hub, run, tmp_path, monkeypatch):
    stand_in(monkeypatch)
    path = write_chat_model(tmp_path / "model.gguf")
    hub.files["q4/model.gguf"] = path.read_bytes()
    expected = run("run", path, "Hi", "--max-tokens", 6)[:2]
    for _ in range(2):
        assert run("run", "hf:owner/repo/q4/model.gguf", "Hi", "--max-tokens", 6)[:2] == expected
    assert len(hub.fetched) == 1


def test_every_shard_comes(hub):
    hub.files = {f"m-0000{number}-of-00003.gguf": bytes([number]) for number in (1, 2, 3)}
    path = Path(download("hf:owner/repo/m-00002-of-00003.gguf"))
    assert path.read_bytes() == b"\2"
    assert {each.name: each.read_bytes() for each in path.parent.iterdir()} == hub.files


FILES = ["m-Q4_K_M", "mmproj-F16", "m-UD-Q4_K_M", "m.q8_0", "m-BF16", "F16/m-F16-00001-of-00001"]


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("owner/repo", "m-Q4_K_M"),
        ("hf:owner/repo:Q8_0", "m.q8_0"),
        ("hf:owner/repo:UD-Q4_K_M", "m-UD-Q4_K_M"),
        ("hf.co/owner/repo:f16", FILES[-1]),
        ("https://huggingface.co/owner/repo/", "m-Q4_K_M"),
        ("https://huggingface.co/owner/repo/tree/main/F16", FILES[-1]),
        ("https://huggingface.co/owner/repo/blob/main/m-BF16.gguf", "m-BF16"),
        ("https://huggingface.co/owner/repo/resolve/v1/m-BF16.gguf?download=true", "m-BF16"),
        ("https://huggingface.co/owner/repo?show_file_info=m-BF16.gguf", "m-BF16"),
    ],
)
def test_names(hub, address, expected):
    hub.files = {f"{name}.gguf": name.encode() for name in FILES}
    assert is_remote(address) and Path(download(address)).read_text() == expected
    assert ("/v1/" in hub.fetched[0]) == ("/v1/" in address)


def test_a_tag_that_is_not_there_lists_the_files(hub):
    hub.files = {f"{name}.gguf": b"" for name in FILES}
    with pytest.raises(ag.Error, match=r"no models for Q4_K\..*m-BF16\.gguf"):
        download("hf:owner/repo:Q4_K")


def test_paths_stay_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert not any(map(is_remote, ["models/typo", "absent/m.gguf", "/a/b", "./a", Path("a/b")]))


def test_the_header_is_read_before_the_download(hub, run, tmp_path, monkeypatch):
    stand_in(monkeypatch)
    monkeypatch.setattr(hub_module, "_FIRST_RANGE", 1000)
    good = write_anchor(tmp_path / "good.gguf", "qwen2").read_bytes()
    hub.serves_ranges = True
    hub.files = {
        "good.gguf": good,
        "odd.gguf": write_file(tmp_path / "odd.gguf", byte_level(), None, "mamba").read_bytes(),
        "tensor.gguf": good.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"),
    }
    for name, message in (("odd", "architecture is 'mamba'"), ("tensor", "ffn_up")):
        with pytest.raises(ag.Error, match=message):
            Model(f"hf:owner/repo/{name}.gguf")
    assert run("bench", "hf:owner/repo:odd", "--tests", "tg1", "--device", "sim:nvidia").code == 1
    assert run("inspect", "hf:owner/repo:good") == run("inspect", tmp_path / "good.gguf")
    assert not hub.fetched
    Model("hf:owner/repo:good")
    assert run("explain", "hf:owner/repo:good", "output.weight", "--device", "sim:nvidia").code == 0
    assert len(hub.fetched) == 1


def test_offline_the_cache_serves(hub, monkeypatch):
    hub.files = {"a.gguf": b"a", "b.gguf": b"b"}
    path = download("hf:owner/repo/a.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with ThreadPoolExecutor(1) as fresh:  # old clients read that once on each thread
        assert set(fresh.map(download, ["hf:owner/repo/a.gguf", "hf:owner/repo"])) == {path}
        with pytest.raises(ag.Error, match="not in the cache"):
            fresh.submit(download, "hf:owner/repo/b.gguf").result()


@pytest.mark.parametrize(
    ("address", "kind", "message"),
    [
        ("hf:repo", ValueError, "hf:owner/repo/file.gguf"),
        ("hf:owner/repo", FileNotFoundError, "owner/repo has no GGUF model"),
        ("hf:owner/repo/../a.gguf", ValueError, "hf:owner/repo/file.gguf"),
        ("hf:own er/repo/a.gguf", ValueError, "not a repository's name"),
        ("hf:owner/repo/a.gguf", FileNotFoundError, "owner/repo has no file a.gguf"),
        ("hf:owner/absent/a.gguf", FileNotFoundError, "no repository owner/absent"),
        ("hf:owner/gated/a.gguf", OSError, "gated.*HF_TOKEN"),
        ("hf:owner/odd/a.gguf", OSError, "Bad request"),
    ],
)
def test_refusals(hub, address, kind, message):
    with pytest.raises(kind, match=message) as caught:
        download(address)
    assert isinstance(caught.value, ag.Error)


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ag.Error, match=r"pip install 'anygemm\[llm\]'"):
        download("hf:owner/repo/a.gguf")
