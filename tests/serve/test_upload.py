"""The parsing of uploads, and the limits on their size, duration and concurrency."""

import asyncio
import socket
import tempfile
import urllib.error
import urllib.request

import httpx2
import pytest

from jbc.serve import upload
from jbc.serve.app import create_app

FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
FILE_PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


@pytest.fixture
def post_concurrently(scorer, log):
    """Return a function that posts async generators, so tests can observe how they are read."""

    async def post_all(bodies, headers):
        transport = httpx2.ASGITransport(create_app(scorer, log))
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
            posts = (client.post("/predict", content=body, headers=headers) for body in bodies)
            return await asyncio.gather(*posts)

    return lambda *bodies, headers=None: asyncio.run(post_all(bodies, headers))


@pytest.mark.parametrize(
    ("request_arguments", "message"),
    [
        ({}, "is empty"),
        ({"files": {"file": b""}}, "is empty"),
        ({"files": {"file": (None, b"scan.png")}}, "contains no file"),
        ({"files": {"one": b"1", "two": b"2"}}, "Post one file"),
        ({"content": b"junk", "headers": FORM_HEADERS}, "Cannot parse the form"),
        ({"content": FILE_PART_HEADER + b"half a file", "headers": FORM_HEADERS}, "truncated"),
    ],
)
def test_predict_returns_400_without_exactly_one_complete_file(client, request_arguments, message):
    response = client.post("/predict", **request_arguments)
    assert response.status_code == 400
    assert message in response.json()["detail"]


def test_large_form_is_not_spooled_to_disk(client, image_bytes, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda *_, **__: pytest.fail("Spooled to disk."))
    assert client.post("/predict", files={"file": image_bytes + bytes(2**21)}).status_code == 200


@pytest.mark.parametrize("headers", [{}, FORM_HEADERS])
def test_chunked_upload_is_rejected_once_it_exceeds_limit(
    post_concurrently, headers, log, monkeypatch
):
    monkeypatch.setattr(upload, "MAX_BYTES", 10_000)
    was_pending = []

    async def generate_body():
        yield FILE_PART_HEADER
        for _ in range(50):
            was_pending.append(not log.read_entries())
            yield bytes(1000)

    assert post_concurrently(generate_body(), headers=headers)[0].status_code == 413
    assert sum(was_pending) == 10


def test_oversized_content_length_is_rejected_before_body(start_server):
    with socket.create_connection(
        ("127.0.0.1", httpx2.URL(start_server()).port), 300
    ) as connection:
        length = upload.MAX_BYTES + 1
        connection.sendall(
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_rejected_upload_is_drained_so_client_receives_response(start_server, token):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401") as exception_info:
        opener.open(f"{start_server(token=token)}/predict", bytes(2**24))
    exception_info.value.close()


def test_concurrent_large_uploads_are_limited(post_concurrently, image_bytes, log):
    in_flight_counts = []

    async def generate_body():
        in_flight_counts.append(1 + len(in_flight_counts) - len(log.read_entries()))
        yield image_bytes

    responses = post_concurrently(*(generate_body() for _ in range(16)))
    assert {(response.status_code, response.text) for response in responses} == {
        (200, responses[0].text)
    }
    assert max(in_flight_counts) <= 3


def test_stalled_upload_times_out_and_releases_its_slot(
    post_concurrently, image_bytes, monkeypatch
):
    monkeypatch.setattr(upload, "_IDLE_TIMEOUT_SECONDS", 0.01)

    async def generate_body(should_stall):
        yield image_bytes
        if should_stall:
            await asyncio.Event().wait()

    responses = post_concurrently(generate_body(True), generate_body(True), generate_body(False))
    assert [response.status_code for response in responses] == [408, 408, 200]


def test_trickling_uploads_time_out_and_release_their_slots(
    post_concurrently, image_bytes, monkeypatch
):
    monkeypatch.setattr(upload, "_IDLE_TIMEOUT_SECONDS", 0.5)

    async def generate_body(trickle_byte_count):
        yield image_bytes
        for _ in range(trickle_byte_count):
            await asyncio.sleep(0.01)
            yield b"\0"

    responses = post_concurrently(generate_body(1000), generate_body(1000), generate_body(0))
    assert [response.status_code for response in responses] == [408, 408, 200]


def test_steady_upload_may_outlast_idle_timeout(post_concurrently, image_bytes, monkeypatch):
    monkeypatch.setattr(upload, "_IDLE_TIMEOUT_SECONDS", 0.5)

    async def generate_body():
        yield image_bytes
        for _ in range(7):
            await asyncio.sleep(0.1)
            yield bytes(2**19)

    assert post_concurrently(generate_body())[0].status_code == 200
