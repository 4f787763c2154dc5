"""Models on Hugging Face, by the names that people type, fetched into its cache."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote

from anygemm.core.errors import ArgumentError, DownloadError, MissingFileError
from anygemm.gguf_file.container import read_header
from anygemm.gguf_file.cursor import Cursor, TruncatedError
from anygemm.gguf_file.shards import shard_names
from anygemm.gguf_file.tensors import TensorInfo
from anygemm.llm.extra import require

_HOST = re.compile(r"hf:(?://)?|(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.I)
_BARE = re.compile(r"(\w[\w.-]*)/[\w.-]+(?<!\.gguf)(?<!\.onnx)(?<!\.json)(:[\w.-]+)?", re.I)
_ADDRESS = re.compile(
    r"(?P<repository>[^/:]+/[^/:]+)(?:/(?:blob|resolve|tree)/(?P<revision>[^/:]+))?"
    r"(?:/(?P<path>[^:]+?))?/?(?::(?P<tag>[^/:]+))?"
)
_USUAL_TAGS = "Q4_K_M", "Q4_0", "MXFP4", "Q8_0", "F16", "BF16"
_NOT_A_MODEL = re.compile(r"(^|/)(mtp-|imatrix)|mmproj|imatrix\.gguf$", re.I)
_FIRST_RANGE = 1 << 20  # bytes; a large vocabulary takes ten times as many
_TIMEOUT = 10  # seconds, as the hub's own client waits


class Header(NamedTuple):
    metadata: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]


class _File(NamedTuple):
    repository: str
    revision: str | None
    name: str


def is_remote(name: object) -> bool:
    """`owner/repo` alone counts too, unless there is a folder called `owner`."""
    if not isinstance(name, str) or os.path.exists(name):
        return False
    bare = _BARE.fullmatch(name)
    return bool(_HOST.match(name) or (bare and not os.path.exists(bare[1])))


def local_path(
    name: str | os.PathLike[str], check: Callable[[Header], object] | None = None
) -> str | os.PathLike[str]:
    return download(str(name), check) if is_remote(name) else name


def download(address: str, check: Callable[[Header], object] | None = None) -> str:
    """The file's local path, with any other shards beside it. `check` may refuse it beforehand."""
    file = _find(address)
    if check and (header := _header(file)):
        check(header)
    paths = {}
    for name in dict.fromkeys([file.name, *shard_names(file.name)]):
        with _hub(file._replace(name=name)) as hub:
            paths[name] = str(hub.hf_hub_download(file.repository, name, revision=file.revision))
    return paths[file.name]


def remote_header(name: str) -> Header | None:
    """Of a model that is not here yet, if the hub serves ranges."""
    return _header(_find(name)) if is_remote(name) else None


def _find(address: str) -> _File:
    host = _HOST.match(address)
    rest, _, query = address[host.end() if host else 0 :].partition("#")[0].partition("?")
    parts = _ADDRESS.fullmatch(rest)
    path = parse_qs(query).get("show_file_info", [unquote((parts and parts["path"]) or "")])[0]
    if not parts or (path and {"", ".", ".."} & set(re.split(r"[/\\]", path))):
        raise ArgumentError(
            "A model on Hugging Face is named as hf:owner/repo, hf:owner/repo:Q4_K_M, "
            f"hf:owner/repo/file.gguf or by its page's address, and this is {address!r}."
        )
    file = _File(parts["repository"], parts["revision"] and unquote(parts["revision"]), path)
    if path.lower().endswith(".gguf"):
        return file
    names = [it for it in _listing(file) if not path or it.startswith(f"{path}/")]
    return file._replace(name=_choose(f"{file.repository}/{path}".rstrip("/"), names, parts["tag"]))


def _listing(folder: _File) -> list[str]:
    repository, revision = folder.repository, folder.revision
    try:
        with _hub(folder._replace(name="the list of files")) as hub:
            return list(hub.HfApi().list_repo_files(repository, revision=revision))
    except DownloadError:
        # With no connection, what has been downloaded still serves.
        with suppress(OSError):
            offline = {"local_files_only": True, "allow_patterns": ()}
            cached = Path(hub.snapshot_download(repository, revision=revision, **offline))
            return [it.relative_to(cached).as_posix() for it in cached.rglob("*")]
        raise


def _choose(place: str, names: list[str], tag: str | None) -> str:
    models = sorted(
        it
        for it in names
        if it.lower().endswith(".gguf")
        and not _NOT_A_MODEL.search(it)
        and it in shard_names(it)[:1]
    )
    if not models:
        raise MissingFileError(
            f"{place} has no GGUF model. Look for a conversion, whose name often ends in -GGUF."
        )
    tag = None if tag == "latest" else tag
    if not tag and len(models) == 1:
        return models[0]
    found: list[str] = []
    for wanted in [tag] if tag else _USUAL_TAGS:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])", re.I)
        found = found or [it for it in models if word.search(it)]
    found = [it for it in found if "-UD-" not in it] or found  # a variant that shares the tag
    if len(found) != 1:
        raise MissingFileError(
            f"{place} has {len(found) or 'no'} models for {tag or 'the usual quantisations'}. Add "
            f"a tag such as :Q8_0, or one of these names: {', '.join(found or models):.1000}."
        )
    return found[0]


def _header(file: _File) -> Header | None:
    with _hub(file) as hub:
        cached = hub.try_to_load_from_cache(file.repository, file.name, revision=file.revision)
    if isinstance(cached, str) or hub.constants.HF_HUB_OFFLINE:
        return None
    shards = []
    for name in shard_names(file.name):
        url, data = hub.hf_hub_url(file.repository, name, revision=file.revision), b""
        while True:
            more = _range(url, hub.utils.build_hf_headers(), len(data), len(data) + _FIRST_RANGE)
            if not more or not (data := data + more).startswith(b"GGUF"):
                return None
            with suppress(TruncatedError):
                shards.append(read_header(Cursor(data, Path(name), Counter())))
                break
    tensors = {name: it.info for _, entries in shards for name, it in entries.items()}
    return Header(shards[0][0], tensors) if shards else None


def _range(url: str, headers: Mapping[str, str], start: int, size: int) -> bytes:
    """Empty if the range is not served. The download then says what is wrong, if anything."""
    from http.client import HTTPException  # these two are slow to import for every command
    from urllib.request import Request, urlopen

    request = Request(url, headers={"Range": f"bytes={start}-{start + size - 1}"})
    for name, value in headers.items():
        request.add_unredirected_header(name, value)  # the token is for the hub alone
    with suppress(OSError, HTTPException), urlopen(request, timeout=_TIMEOUT) as response:
        return bytes(response.read(size)) if response.status == 206 else b""
    return b""


@contextmanager
def _hub(file: _File) -> Iterator[Any]:
    """The client, with its errors put in our words."""
    repository, revision, name = file
    hub = require("huggingface_hub", "Downloading a model")
    errors = require("huggingface_hub.errors", "Downloading a model")
    try:
        yield hub
    except errors.HFValidationError as error:
        raise ArgumentError(f"{repository!r} is not a repository's name: {error}") from error
    except errors.GatedRepoError as error:
        raise DownloadError(
            f"{repository} is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise MissingFileError(
            f"Hugging Face has no repository {repository}. Check the name; if it is private, set "
            "HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise MissingFileError(f"{repository} has no branch {revision}. Check the name.") from error
    except errors.LocalEntryNotFoundError as error:
        raise DownloadError(
            f"{name} is not in the cache, and Hugging Face did not supply it "
            f"({_reason(error.__cause__ or error)}). Check the connection, HF_TOKEN and "
            "HF_HUB_OFFLINE, or give the path of a local file."
        ) from error
    except errors.EntryNotFoundError as error:
        raise MissingFileError(
            f"{repository} has no file {name}. Its Hugging Face page lists the names, in which "
            "case matters."
        ) from error
    except Exception as error:  # its HTTP library, and so these types, differ between versions
        raise DownloadError(
            f"Downloading {name} from {repository} failed ({_reason(error)}). "
            "Check the connection and the free disk space, and try again."
        ) from error


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
