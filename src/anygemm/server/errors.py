"""Errors as OpenAI's clients expect them."""

import logging
from typing import Any

from anygemm.core.errors import ArgumentError, DeviceError, Error, IndexingError, SizeError

log = logging.getLogger("anygemm.server")


class HttpError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server" if status >= 500 else "rate_limit" if status == 429 else "invalid_request"
        error = {"message": message, "type": f"{kind}_error", "param": param, "code": code}
        self.body: dict[str, Any] = {"error": error}
        self.headers = {"Retry-After": "1"} if status in (429, 503) else {}


def bad(param: str, message: str) -> HttpError:
    return HttpError(400, message, param=param)


def http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, SizeError):
        return HttpError(400, str(error), "context_length_exceeded")
    if isinstance(error, ArgumentError | IndexingError):
        return HttpError(400, str(error))
    if isinstance(error, RecursionError):
        return HttpError(400, "The request is nested too deeply. Flatten it.")
    if isinstance(error, DeviceError):
        return HttpError(503, f"The device failed, and the model is loading again. {error}")
    if isinstance(error, Error):
        return HttpError(503 if isinstance(error, MemoryError) else 500, str(error))
    log.error("A request failed.", exc_info=error)
    return HttpError(500, "The server failed. Its log has the cause.")
