"""The self-contained HTML pages: an upload form, and the API reference."""

import secrets
from typing import Any

import jinja2
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse

from jbc.serve.access import has_token
from jbc.serve.schema import Description

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def add_pages(app: FastAPI, description: Description, token: str | None) -> None:
    """Add the routes `/`, `/docs` and `/openapi.json` to `app`.

    If `token` is set, `/` includes the training record and covariates of `description` only for
    requests that authenticate with `token`.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jbc.serve"), autoescape=True, trim_blocks=True
    )

    def render_page(template_name: str, **variables: Any) -> HTMLResponse:
        nonce = secrets.token_urlsafe()
        template = environment.get_template(template_name)
        return HTMLResponse(
            template.render(needs_token=token is not None, nonce=nonce, **variables),
            headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY.format(nonce=nonce)},
        )

    @app.get("/", include_in_schema=False)
    async def get_upload_page(request: Request) -> HTMLResponse:
        is_authorised = token is None or has_token(request, token)
        return render_page("page.html", model=description, is_authorised=is_authorised)

    @app.get("/docs", include_in_schema=False)
    async def get_docs_page() -> HTMLResponse:
        return render_page("docs.html", spec=app.openapi())

    @app.get("/openapi.json", include_in_schema=False)
    async def get_openapi_schema() -> JSONResponse:
        return JSONResponse(app.openapi())
