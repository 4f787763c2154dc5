"""Who may call the server."""

import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers

from anygemm.server.errors import HttpError

_LOCAL = r"(?:localhost|127(?:\.\d{1,3}){3}|\[::1\])(?::\d+)?"
LOCAL_ORIGIN = rf"https?://{_LOCAL}"


@dataclass(frozen=True)
class Guard:
    is_loopback: bool
    api_key: str | None

    def check(self, path: str, headers: Headers) -> None:
        """Any web page can reach loopback: directly, or by pointing its own name there."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if self.is_loopback and not re.fullmatch(_LOCAL, host.lower()):
            raise HttpError(403, f"The Host {host!r:.80} is foreign. Use localhost or 127.0.0.1.")
        if origin is not None and not re.fullmatch(LOCAL_ORIGIN, origin):
            raise HttpError(403, f"Only pages on localhost may call, and this is {origin!r:.80}.")
        if self.api_key is None or path == "/health":
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.encode("latin-1"), self.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`."
            raise HttpError(401, message, "invalid_api_key")
