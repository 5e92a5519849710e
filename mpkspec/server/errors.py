"""OpenAI's error object, and the status that goes with each of our errors."""

import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse

from mpkspec.api.prompts import ContextFullError
from mpkspec.errors import FieldError, InputError, MpkspecError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MOST_CHARACTERS = 2_000  # of a message, which may quote the request

log = logging.getLogger("mpkspec")


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:_MOST_CHARACTERS])
        self.param, self.status, self.code = param and param[:_MOST_CHARACTERS], status, code

    @staticmethod
    def of(error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError):
            return ApiError(str(error))
        if isinstance(error, MpkspecError):
            log.error("a request failed: %s", error)
            return ApiError(str(error), status=500)
        log.error("a request failed:\n%s", "".join(traceback.format_exception(error)))
        return ApiError("the server failed on this request; its log says why", status=500)

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


@contextmanager
def blaming(param: str, **renamed: str) -> Iterator[None]:
    """Names the field that an InputError comes from: its own, or else `param`.

    `renamed` gives the route's names for those of the Python API.
    """
    try:
        yield
    except FieldError as error:
        field = renamed.get(re.split(r"[.\[]", error.field)[0], error.field)
        raise ApiError(f"`{field}` {error.problem}", field, code="invalid_value") from None
    except InputError as error:
        code = "context_length_exceeded" if isinstance(error, ContextFullError) else None
        raise ApiError(str(error), param, code=code) from None
