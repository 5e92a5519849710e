"""Runs the server in this process, until a signal ends it."""

import asyncio
import gc
import ipaddress
import logging
import resource
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from mpkspec.errors import InputError
from mpkspec.server.app import build_app
from mpkspec.server.errors import ApiError
from mpkspec.server.service import Service

_KEEP_ALIVE_S = 120  # longer than clients and load balancers keep theirs, so that they close first
_LAST_WORDS_S = 2  # for clients to read that their request was cut short
_SWITCH_S = 200e-6

log = logging.getLogger("mpkspec")


def bind(host: str, port: int) -> socket.socket:
    """Binds before the model loads, to fail early. Nothing is accepted until the server starts."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    return bound


def favour_the_engine() -> None:
    """The engine's thread gives up the GIL as it polls, and by default waits 5 ms to get it back.

    A full collection that walked the lowered model would stall it for longer still.
    """
    sys.setswitchinterval(_SWITCH_S)
    gc.collect()
    gc.freeze()


class _Server(uvicorn.Server):
    def __init__(self, service: Service, drain_s: int) -> None:
        config = uvicorn.Config(
            build_app(service),
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        super().__init__(config)
        self._service, self._drain_s = service, drain_s

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        (host, port, *_), settings = sockets[0].getsockname(), self._service.settings
        if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
            log.warning("there is no `--api-key`, so whoever reaches this machine may use it")
        host = f"[{host}]" if ":" in host else host
        log.info("serving %s at http://%s:%d/v1", settings.name, host, port)
        log.setLevel(logging.WARNING)  # or each sampled request would report its seed

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        cut = ApiError("the server is shutting down", status=503)
        loop = asyncio.get_running_loop()
        loop.call_later(self._drain_s, self._service.calls.abort, cut)
        loop.call_later(self._drain_s + _LAST_WORDS_S, self._hang_up)
        await super().shutdown(sockets)
        if tasks := self.server_state.tasks:  # after a second Ctrl-C
            self._hang_up()
            await asyncio.wait(tasks, timeout=_LAST_WORDS_S)

    def _hang_up(self) -> None:
        """Uvicorn's own timeout would cancel the requests' tasks, and print each one's stack."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def run(service: Service, bound: socket.socket, drain_s: int) -> None:
    """After SIGTERM or Ctrl-C it accepts no more, and gives those in flight `drain_s` to end."""
    server = _Server(service, drain_s)
    # Uvicorn raises the signal again once it has drained, which would kill the process.
    signal.signal(signal.SIGTERM, server.handle_exit)
    # It also hears Ctrl-C where a shell has had that ignored, so the exit status must agree.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # the usual 1,024 sockets are fewer than a full queue has
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    favour_the_engine()
    server.run([bound])
