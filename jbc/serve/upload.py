"""Read uploads into memory, never onto disk, with limits on size, duration and concurrency."""

import asyncio
import io
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from starlette.formparsers import MultiPartException, MultiPartParser

MAX_BYTES = 128 * 2**20
MAX_SLIDE_BYTES = 2**30
_MAX_SMALL_UPLOAD_BYTES = 4 * 2**20
_MAX_CONCURRENT_SMALL_UPLOADS = 32
_MAX_CONCURRENT_LARGE_UPLOADS = 2
_IDLE_TIMEOUT_SECONDS = 30
# An upload's total timeout is the idle timeout plus its transfer time at this rate.
_MIN_BYTES_PER_SECOND = 2**19
_UPLOAD_HINT = "Post one file, as with curl --data-binary @FILE or curl -F file=@FILE."


class Upload(NamedTuple):
    """The file that a request contains."""

    content: bytes
    form_fields: list[tuple[str, str]]
    """The name and value of each text field, if the file was sent in a multipart form."""


class UploadReceiver:
    """Receives uploads, and limits the number of uploads in memory at once.

    The body of a queued request is not read until a slot is free. Small and large uploads have
    separate queues, so a slow transfer does not delay small files.
    """

    def __init__(self, accepts_slides: bool = False) -> None:
        self.max_bytes = MAX_SLIDE_BYTES if accepts_slides else MAX_BYTES
        self._small_upload_slots = asyncio.Semaphore(_MAX_CONCURRENT_SMALL_UPLOADS)
        self._large_upload_slots = asyncio.Semaphore(_MAX_CONCURRENT_LARGE_UPLOADS)

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[Upload]:
        """Wait for a slot, and yield the file in `request`. The slot is released on exit."""
        is_chunked = "transfer-encoding" in request.headers
        byte_count = self.max_bytes if is_chunked else int(request.headers.get("content-length", 0))
        _check_size(byte_count, self.max_bytes)
        content_type = request.headers.get("content-type", "").lower()
        is_form = content_type.startswith("multipart/form-data") and "boundary=" in content_type
        read_upload = _read_form if is_form else _read_body
        is_small = byte_count <= _MAX_SMALL_UPLOAD_BYTES
        async with self._small_upload_slots if is_small else self._large_upload_slots:
            upload = await read_upload(request, self.max_bytes)
            if not upload.content:
                raise HTTPException(400, "The upload is empty (0 bytes).")
            yield upload


def _check_size(byte_count: int, max_bytes: int) -> None:
    """Raise `HTTPException` with status 413 if `byte_count` exceeds `max_bytes`."""
    if byte_count > max_bytes:
        raise HTTPException(
            413,
            f"The upload exceeds the limit of {max_bytes / 2**20:g} MiB ({max_bytes:,} bytes). "
            "Use jbc predict for larger files.",
        )


async def _read_chunks(request: Request, max_bytes: int) -> AsyncGenerator[bytes, None]:
    """Yield the body of `request` in chunks.

    Raise `HTTPException` with status 413 if the body exceeds `max_bytes`, or 408 on a timeout.
    """
    stream, received_bytes, start_time = request.stream(), 0, time.monotonic()
    while True:
        # Only received bytes extend the deadline, so a large Content-Length does not.
        lag_seconds = time.monotonic() - start_time - received_bytes / _MIN_BYTES_PER_SECOND
        timeout_seconds = _IDLE_TIMEOUT_SECONDS - max(lag_seconds, 0)
        try:
            async with asyncio.timeout(timeout_seconds):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise HTTPException(
                408,
                f"The upload timed out after {received_bytes:,} bytes: the transfer stalled for "
                f"{_IDLE_TIMEOUT_SECONDS} seconds, or averaged less than "
                f"{_MIN_BYTES_PER_SECOND // 2**10} KiB/s. Send the file again.",
            ) from None
        if chunk is None:
            return
        received_bytes += len(chunk)
        _check_size(received_bytes, max_bytes)
        yield chunk


async def _read_body(request: Request, max_bytes: int) -> Upload:
    """Return an `Upload` whose content is the whole body of `request`, at most `max_bytes`."""
    with io.BytesIO() as body:
        async for chunk in _read_chunks(request, max_bytes):
            body.write(chunk)
        return Upload(body.getvalue(), [])


class _InMemoryFormParser(MultiPartParser):
    """A multipart parser that keeps files in memory, and detects a truncated form."""

    # Starlette would move a file over 1 MiB to a temporary file on disk.
    spool_max_size = MAX_SLIDE_BYTES
    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


async def _read_form(request: Request, max_bytes: int) -> Upload:
    """Parse `request`, of at most `max_bytes`, as a multipart form with exactly one file."""
    parser = _InMemoryFormParser(
        request.headers, _read_chunks(request, max_bytes), max_files=1, max_fields=256
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, f"Cannot parse the form: {error.message} {_UPLOAD_HINT}") from None
    # Older releases of Starlette do not convert this exception.
    except FormParserError:
        raise HTTPException(400, f"Cannot parse the form. {_UPLOAD_HINT}") from None
    try:
        if not parser.is_complete:
            raise HTTPException(
                400,
                "The form is truncated: the closing multipart boundary is missing. "
                "Send the request again.",
            )
        items = form.multi_items()
        files = [value for _, value in items if not isinstance(value, str)]
        if not files:
            raise HTTPException(
                400, f"The form contains no file, only {len(items)} text field(s). {_UPLOAD_HINT}"
            )
        fields = [(name, value) for name, value in items if isinstance(value, str)]
        return Upload(await files[0].read(), fields)
    finally:
        await form.close()
