"""Bind the socket, load the model, and run the application in uvicorn."""

import errno
import logging
import os
import socket
import warnings
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from jbc.errors import InputError
from jbc.runtime.progress import console
from jbc.serve.access import read_token, resolve_bind_address
from jbc.serve.app import create_app
from jbc.serve.audit_log import open_audit_log
from jbc.serve.scorer import Scorer

_SHUTDOWN_TIMEOUT_SECONDS = 5


def run_server(
    run: str | Path,
    *,
    host: str,
    port: int,
    token_file: Path | None,
    log_path: Path | None,
    on_ready: Callable[[str], None],
    prevalence: float | None = None,
    mpp: float | None = None,
) -> None:
    """Serve the model of `run` on `host` and `port`, until the process receives a signal.

    `on_ready` is called with the server's URL once the model is compiled. The audit log is appended
    to `log_path`, or written to standard error if `log_path` is None.
    """
    token = read_token(token_file)
    with _create_listener(resolve_bind_address(host, token), port) as listener:
        scorer = Scorer.from_run(run, prevalence, mpp)
        with open_audit_log(log_path) as audit_log:
            _disable_library_output()
            scorer.warm_up()
            Server(create_app(scorer, audit_log, token), on_ready).run([listener])


class Server(uvicorn.Server):
    """A uvicorn server that calls `on_ready` with the listening URL after startup."""

    def __init__(self, app: ASGIApp, on_ready: Callable[[str], None]) -> None:
        self._on_ready = on_ready
        config = uvicorn.Config(
            app,
            # uvicorn's access log includes each URL, which may contain a file name.
            access_log=False,
            log_level="error",
            # The audit log must record the peer's address, which a header could spoof.
            proxy_headers=False,
            server_header=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start to accept connections on `sockets`, and pass each socket's URL to `on_ready`."""
        await super().startup(sockets)
        for listener in sockets or []:
            host, port = listener.getsockname()[:2]
            self._on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")


def _create_listener(address: IPv4Address | IPv6Address, port: int) -> socket.socket:
    """Return a TCP socket that listens on `port` of `address`, or raise `InputError`."""
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(address), port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(
                f"Port {port} is already in use on {address}. "
                "Choose another --port, or pass 0 to select a free port.",
                code="port_in_use",
            ) from None
        reason = os.strerror(error.errno or 0)
        raise InputError(
            f"Cannot listen on port {port} of {address}: {reason}.", code="bind_failed"
        ) from None
    # Accepted connections inherit TCP_NODELAY. Nagle's algorithm would delay short responses by 40
    # ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _disable_library_output() -> None:
    """Silence the console and the parser warnings, reserving standard error for the audit log.

    Parser warnings may quote an upload's content.
    """
    console.quiet = True
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
