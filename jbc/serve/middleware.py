"""ASGI middleware that applies access control to every request, and writes the audit log."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jbc.serve.access import check_access
from jbc.serve.audit_log import AuditEntry

_SECURITY_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_DRAIN_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class AccessAndAuditMiddleware:
    """ASGI middleware that checks access and writes an audit log entry for each request.

    The middleware wraps the whole application, so the framework's error responses are also logged.
    """

    app: ASGIApp
    routes: Collection[str]
    """The paths that may be written to the audit log."""
    model_hash: str
    token: str | None
    log: BinaryIO

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Forward an authorised request to `app`, reject any other, and log the response."""
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Request(scope)
        route = scope["path"] if scope["path"] in self.routes else None
        client = request.client.host if request.client else None
        entry = AuditEntry(client, route, self.model_hash)
        request.state.audit_entry = entry
        exchange = _AuditedExchange(scope, receive, send, entry, self.log)
        handler = check_access(request, self.token) or self.app
        try:
            await handler(scope, exchange.receive, exchange.send)
        except asyncio.CancelledError:
            # Requests are cancelled only at shutdown, where uvicorn would print a traceback.
            if not exchange.has_started_response:
                exchange.has_unread_body = False
                response = JSONResponse({"detail": "The server is shutting down."}, 503)
                await response(scope, exchange.receive, exchange.send)


@dataclass
class _AuditedExchange:
    """The ASGI callables of one request, wrapped to log the response and drain the body."""

    scope: Scope
    receive_from_client: Receive
    send_to_client: Send
    entry: AuditEntry
    log: BinaryIO
    has_unread_body: bool = True
    has_started_response: bool = False
    has_log_failed: bool = False

    async def receive(self) -> Message:
        """Return the client's next message, and record whether more of the body follows."""
        message = await self.receive_from_client()
        self.has_unread_body = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        """Forward `message` to the client, ending the response only after draining the request."""
        if message["type"] == "http.response.start":
            await self._start_response(message)
        elif self.has_log_failed:
            return
        elif self.has_unread_body and not message.get("more_body"):
            await self.send_to_client({**message, "more_body": True})
            await self._discard_request_body()
            await self.send_to_client({"type": "http.response.body"})
        else:
            await self.send_to_client(message)

    async def _start_response(self, message: Message) -> None:
        """Log the response before sending `message`. If the write fails, send a 503 instead."""
        self.has_started_response = True
        try:
            self.entry.write(self.log, message["status"])
        except OSError as error:
            self.has_log_failed = True
            detail = f"The server cannot write its audit log: {error.strerror}."
            response = JSONResponse({"detail": detail}, 503)
            await response(self.scope, self.receive, self.send_to_client)
        else:
            headers = [*message["headers"], *_SECURITY_HEADERS]
            await self.send_to_client({**message, "headers": headers})

    async def _discard_request_body(self) -> None:
        """Discard the unread request body, so that the client's upload causes no broken pipe."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                while self.has_unread_body:
                    await self.receive()
