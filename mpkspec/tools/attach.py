"""Asks a running `mpkspec serve` for its load and its traces."""

import http.client
import json
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ValidationError

from mpkspec.errors import InputError, RunError
from mpkspec.trace import remote
from mpkspec.trace.file import load_trace
from mpkspec.trace.format import Trace

_LOAD_WAIT_S, _TRACE_WAIT_S = 10, 300
_MOST_JSON_BYTES, _MOST_TRACE_BYTES = 10_000, 1_000_000_000


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The key goes only to the address that the user gave."""

    def redirect_request(self, *arguments: object) -> None:
        return None


class Attachment:
    def __init__(self, url: str, key: str | None) -> None:
        """The URL may end in `/v1`, as the server prints it."""
        try:
            parts = urlsplit(url)
            is_plain = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
        except ValueError:
            is_plain = False
        if not is_plain or "@" in parts.netloc:
            raise InputError("a server's URL is like http://127.0.0.1:8000, with no user or query")
        if key and not all("!" <= character <= "~" for character in key):
            raise InputError("the API key must be ASCII without spaces")
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def _refusal(self, error: urllib.error.HTTPError) -> Exception:
        if error.code == 401:
            return InputError(f"{self.url} needs its API key, in `--api-key` or MPKSPEC_API_KEY")
        if error.code == 404:
            return InputError(f"{self.url} offers no traces; `mpkspec serve --allow-tracing` does")
        try:
            return RunError(str(json.loads(error.read(_MOST_JSON_BYTES))["error"]["message"]))
        except (ValueError, LookupError, TypeError, OSError, RecursionError):
            return RunError(f"{self.url} answered with status {error.code}")

    def _ask(self, method: str, path: str, wait_s: float, most_bytes: int) -> bytes:
        request = urllib.request.Request(self.url + path, headers=self._headers, method=method)
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=wait_s) as reply:
                return bytes(reply.read(most_bytes))
        except urllib.error.HTTPError as error:
            with error:
                raise self._refusal(error) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RunError(f"cannot reach {self.url}: {getattr(error, 'reason', error)}") from None

    def load(self) -> remote.Load:
        reply = self._ask("GET", remote.LOAD_PATH, _LOAD_WAIT_S, _MOST_JSON_BYTES)
        try:
            return remote.Load.model_validate_json(reply)
        except ValidationError:
            raise InputError(f"{self.url} does not answer as `mpkspec serve` does") from None

    def capture(self, seconds: float) -> Trace:
        """Of so many seconds from the server's next step."""
        route = f"{remote.TRACE_PATH}?seconds={seconds:g}"
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "capture.mpktrace")
            path.write_bytes(self._ask("POST", route, _TRACE_WAIT_S, _MOST_TRACE_BYTES))
            return load_trace(path)
