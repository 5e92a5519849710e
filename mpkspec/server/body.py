"""Reads a request's JSON within the limits, and checks it against the route's fields."""

import asyncio
from typing import Any, ClassVar, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails, from_json
from starlette.requests import ClientDisconnect

from mpkspec.json_files import is_nested_beyond
from mpkspec.server import limits
from mpkspec.server.errors import ApiError


class Part(BaseModel):
    """An object inside a request. Clients send back what they were given, so more keys may come."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())

    harmless: ClassVar[frozenset[str]] = frozenset()  # keys that cannot change the result
    # Keys that are not supported, each with the values at which it does nothing.
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        """A null stands for a key that is absent."""
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if not (value is None or key in cls.harmless or value in cls.idle.get(key, ()))
        }


class Fields(Part):
    """An object whose unknown keys are refused, since they might be meant to change the result."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _has_few_keys(cls, given: Any) -> Any:
        """Each unknown key would cost an error of its own."""
        if isinstance(given, dict) and len(given) > limits.KEYS:
            raise ValueError(f"there are {len(given):,} keys; the most is {limits.KEYS}")
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _whole_if_it_is(cls, given: Any) -> Any:
        """JSON has one kind of number, and some clients write 16 as 16.0."""
        return int(given) if isinstance(given, float) and given.is_integer() else given


F = TypeVar("F", bound=Fields)


async def read_body(request: Request) -> bytes:
    too_large = ApiError(f"the body is beyond the limit of {limits.BODY_BYTES:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {limits.BODY_S} s", status=408) from None
    except ClientDisconnect:
        raise ApiError("the connection closed before the body's end") from None
    return bytes(body)


def _path(given: Any, error: ErrorDetails) -> str:
    """As `messages[0].content`. Pydantic's own also names the members of unions that it tried."""
    path = ""
    for step in error["loc"]:
        if isinstance(given, list) and isinstance(step, int):
            path, given = f"{path}[{step}]", given[step]
        elif isinstance(given, dict) and step in given:
            path, given = f"{path}.{step}", given[step]
    if error["type"] == "missing" and not path.endswith(last := f".{error['loc'][-1]}"):
        path += last
    return path.removeprefix(".")


def _refusal(given: Any, errors: list[ErrorDetails]) -> ApiError:
    """For the first field that is wrong. Of a union, the member that got furthest is meant."""
    own = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
    error = max(own, key=lambda e: (len(_path(given, e)), not e["type"].endswith("_type")))
    path = _path(given, error)
    if error["type"] == "extra_forbidden":
        return ApiError(f"`{path}` is not supported", path, code="unsupported_parameter")
    if error["type"] == "missing":
        return ApiError(f"`{path}` is required", path, code="missing_required_parameter")
    reason = error["msg"].removeprefix("Value error, ")
    reason = reason[0].lower() + reason[1:]
    return ApiError(f"`{path}`: {reason}" if path else reason, path or None, code="invalid_value")


def parse(fields: type[F], body: bytes) -> F:
    try:
        given = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError("the body must be a JSON object")
    if body.count(b"[") + body.count(b"{") > limits.NESTING:
        for key, value in given.items():
            if is_nested_beyond(value, limits.NESTING - 1):
                raise ApiError(f"the body is nested more than {limits.NESTING} deep", key)
    try:
        return fields.model_validate(given)
    except ValidationError as error:
        raise _refusal(given, error.errors(include_url=False, include_input=False)) from None
