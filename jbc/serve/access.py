"""Access control: require the configured bearer token, or else accept only loopback clients."""

import hmac
import os
import re
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from starlette.requests import Request
from starlette.responses import JSONResponse

from jbc.errors import InputError

_TOKEN_VARIABLE = "JBC_TOKEN"
_TOKEN_PATTERN = re.compile(r"[!-~]{16,}")
_TOKEN_HINT = 'Generate one with: python -c "import secrets; print(secrets.token_urlsafe())"'
_PAGE_PATHS = ("/", "/docs")
# These paths require no token, because browser navigation and most health probes cannot send one.
_PUBLIC_PATHS = (*_PAGE_PATHS, "/health", "/openapi.json")
# The Host headers that are accepted without a token. This prevents DNS rebinding, because a site
# whose name resolves to 127.0.0.1 still sends that name as Host.
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


def read_token(token_file: Path | None) -> str | None:
    """Return the token in `token_file`, or else in `JBC_TOKEN`, or None if neither is set."""
    if token_file is not None:
        token = token_file.read_text(encoding="utf-8-sig", errors="replace").strip()
    else:
        token = os.environ.get(_TOKEN_VARIABLE, "").strip()
        if not token:
            return None
    if not _TOKEN_PATTERN.fullmatch(token):
        raise InputError(
            f"The token in {token_file or _TOKEN_VARIABLE} must be at least 16 ASCII characters "
            f"with no spaces, and a token file must be encoded as UTF-8. {_TOKEN_HINT}",
            code="invalid_token",
        )
    return token


def resolve_bind_address(host: str, token: str | None) -> IPv4Address | IPv6Address:
    """Parse `host` as the address to listen on. A non-loopback address requires a `token`."""
    try:
        address = ip_address("127.0.0.1" if host.lower() == "localhost" else host.strip("[]"))
    except ValueError:
        raise InputError(
            f"--host must be an IP address or localhost, not '{host}'.", code="invalid_host"
        ) from None
    if token is None and not address.is_loopback:
        raise InputError(
            f"--host {host} is reachable from other machines, so a token is required in "
            f"{_TOKEN_VARIABLE} or --token-file. {_TOKEN_HINT}",
            code="token_required",
        )
    return address


def has_token(request: Request, token: str) -> bool:
    """Return whether `request` has `token` as its bearer token, comparing in constant time."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    matches = hmac.compare_digest(credentials.strip().encode(), token.encode())
    return matches and scheme.lower() == "bearer"


def check_access(request: Request, token: str | None) -> JSONResponse | None:
    """Return the 401 or 403 response that rejects `request`, or None if access is allowed."""
    headers, path = request.headers, request.scope["path"]
    if token is not None:
        if path in _PUBLIC_PATHS or has_token(request, token):
            return None
        detail = "The token is missing or invalid. Send the header 'Authorization: Bearer TOKEN'."
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
    host = headers.get("host", "")
    if not _LOOPBACK_HOST.fullmatch(host):
        detail = "Without a token, the Host header must be localhost, 127.0.0.1 or [::1]."
        return JSONResponse({"detail": detail}, 403)
    is_cross_origin = headers.get("origin") not in (None, f"http://{host}")
    # Browsers fetch images and scripts without an Origin header. Links to a page are allowed.
    is_from_other_site = headers.get("sec-fetch-site") in ("same-site", "cross-site")
    if is_cross_origin or (is_from_other_site and path not in _PAGE_PATHS):
        detail = "Without a token, this server rejects cross-origin requests."
        return JSONResponse({"detail": detail}, 403)
    return None
