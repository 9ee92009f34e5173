"""The ASGI application: routes, error responses and the OpenAPI schema."""

import asyncio
import hashlib
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, BinaryIO

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jbc.errors import InputError
from jbc.serve.middleware import AccessAndAuditMiddleware
from jbc.serve.pages import add_pages
from jbc.serve.request_options import RequestOptions, get_covariate_option
from jbc.serve.schema import ClinicalColumn, Description, Health, Prediction, Problem
from jbc.serve.scorer import MAX_FRAMES, Scorer
from jbc.serve.upload import UploadReceiver
from jbc.serve.worker import ScoringWorker

_ROUTES = frozenset({"/", "/docs", "/health", "/model", "/openapi.json", "/predict"})
_IMAGE_FIELDS = {"heat_map", "heat_colours", "top_tiles_picture"}
"""The fields of `Result` that are omitted from the audit log."""
_ERROR_DESCRIPTIONS = {
    400: "The request has no file, several files or a malformed form",
    401: "The token is missing or invalid",
    403: "The server has no token, and the request is cross-origin or has a non-loopback Host",
    408: "The upload timed out",
    413: "The upload exceeds the size limit",
    422: "The file is unreadable or has too many frames, or an option is invalid",
    503: "The audit log cannot be written, or the server is shutting down",
}


def create_app(scorer: Scorer, log: BinaryIO, token: str | None = None) -> AccessAndAuditMiddleware:
    """Return the application that serves `scorer`, and writes the audit log to `log`.

    Clients must authenticate with `token`. If `token` is None, clients must connect through
    loopback.
    """
    app = FastAPI(
        title="jbc",
        version=version("jbc"),
        summary="Scores breast images with one trained model. For research, not diagnosis.",
        # Disables FastAPI's documentation pages, which load scripts from other origins.
        # `add_pages` serves /docs and /openapi.json instead.
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={
            InputError: _handle_input_error,
            ClientDisconnect: _handle_disconnect,
            404: _handle_unknown_route,
            405: _handle_unknown_route,
        },
    )
    receiver = UploadReceiver(accepts_slides=scorer.model.config.tiles.kind == "tissue")
    description = _describe_model(scorer, receiver.max_bytes)
    # This dependency only declares the token in OpenAPI. The middleware verifies it.
    security = [Depends(HTTPBearer(auto_error=False))] if token else []
    _add_predict_route(app, scorer, receiver, description.columns, security)

    @app.get("/model", name="model", dependencies=security)
    async def get_model_description() -> Description:
        """Return the model's classes, threshold, validation results, inputs and limits."""
        return description

    @app.head("/health", include_in_schema=False)
    @app.get("/health", name="health")
    async def get_health() -> Health:
        """Report that the model is loaded. This route responds while other requests are scored."""
        return Health(status="ok", model_hash=scorer.model_hash)

    add_pages(app, description, token)
    return AccessAndAuditMiddleware(app, _ROUTES, scorer.model_hash, token, log)


def _add_predict_route(
    app: FastAPI,
    scorer: Scorer,
    receiver: UploadReceiver,
    covariates: Sequence[ClinicalColumn],
    dependencies: Sequence[Any],
) -> None:
    """Add `POST /predict` to `app`. The route reads uploads with `receiver` for `scorer`."""
    worker = ScoringWorker(scorer)

    @app.post(
        "/predict",
        dependencies=dependencies,
        response_model_exclude_none=True,
        responses={
            status: {"model": Problem, "description": description}
            for status, description in _ERROR_DESCRIPTIONS.items()
        },
        openapi_extra=_describe_predict_request(covariates),
    )
    async def predict(request: Request) -> Prediction:
        """Score an image or DICOM file, sent as the request body or in a multipart form."""
        entry = request.state.audit_entry
        async with receiver.receive(request) as (content, form_fields):
            entry.content_hash = (await asyncio.to_thread(hashlib.sha256, content)).hexdigest()
            parameters = [*request.query_params.multi_items(), *form_fields]
            options = RequestOptions.parse(parameters, scorer.model.clinical_names)
            results = await worker.score_file(request, content, options)
        entry.results = [
            result.model_dump(exclude=_IMAGE_FIELDS, exclude_none=True) for result in results
        ]
        return Prediction(
            model_hash=scorer.model_hash,
            content_hash=entry.content_hash,
            positive_class=scorer.model.classes[-1],
            results=results,
        )


def _describe_model(scorer: Scorer, max_bytes: int) -> Description:
    """Build the response of `GET /model`, for uploads of at most `max_bytes`."""
    rule = scorer.model.rule()
    return Description(
        model_hash=scorer.model_hash,
        classes=scorer.model.classes,
        rule=rule["text"],
        threshold=rule["threshold"],
        record=scorer.record,
        columns=[
            ClinicalColumn(option=get_covariate_option(column.name), **column._asdict())
            for column in scorer.model.clinical
        ],
        heat_maps=scorer.has_heatmaps,
        needs_lesion=scorer.needs_lesion,
        origin=scorer.origin,
        max_bytes=max_bytes,
        max_frames=MAX_FRAMES,
    )


def _describe_predict_request(covariates: Sequence[ClinicalColumn]) -> dict[str, Any]:
    """Return the OpenAPI parameters and request body of `/predict`, including `covariates`.

    The schema is built manually because the route declares no form parameters: FastAPI would spool
    a declared form to disk.
    """
    file_schema = {"type": "string", "format": "binary"}
    form_schema = {"type": "object", "properties": {"file": file_schema}, "required": ["file"]}
    option_schemas = RequestOptions.model_json_schema()["properties"]
    for covariate in covariates:
        expected = " or ".join(covariate.categories) or f"a number {covariate.unit}".strip()
        option_schemas[covariate.option] = {
            "type": "string",
            "description": f"A required covariate: {expected}, or NA for an unknown value.",
        }
    return {
        "parameters": [
            {"name": name, "in": "query", "description": schema["description"], "schema": schema}
            for name, schema in option_schemas.items()
        ],
        "requestBody": {
            "required": True,
            "content": {
                "application/octet-stream": {"schema": file_schema},
                "multipart/form-data": {"schema": form_schema},
            },
        },
    }


async def _handle_input_error(_: Request, error: InputError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422)


async def _handle_disconnect(_: Request, __: ClientDisconnect) -> JSONResponse:
    """Return status 499 (nginx's "client closed request"), which only the audit log records."""
    return JSONResponse({"detail": "The client closed the connection."}, 499)


async def _handle_unknown_route(_: Request, error: HTTPException) -> JSONResponse:
    """Return the response for the 404 or 405 `error`, with usage instructions appended."""
    detail = f"{error.detail}. POST a file to /predict, or see /docs for all routes."
    return JSONResponse({"detail": detail}, error.status_code, error.headers)
