"""Authentication by token, and the restrictions of a server that has none."""

import pytest

from jbc.serve.access import read_token, resolve_bind_address
from tests.assertions import raises_input_error


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "site.test:8000", "Origin": "http://site.test:8000"}, 403),
        ({"Host": "localhost.site.test"}, 403),
        ({"Host": "127.0.0.1.site.test"}, 403),
        ({"Origin": "http://site.test"}, 403),
        ({"Origin": "http://127.0.0.1:9000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_server_without_token_rejects_foreign_hosts_and_origins(
    client, image_bytes, headers, status
):
    assert client.post("/predict", content=image_bytes, headers=headers).status_code == status


def test_page_allows_cross_site_link_and_forbids_framing(client):
    response = client.get("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert response.status_code == 200
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


def test_server_with_token_requires_exact_bearer_token(make_client, token):
    client = make_client(token=token)

    def get_status(authorization):
        headers = {"Authorization": authorization.encode(), "Host": "proxy.test"}
        return client.get("/model", headers=headers).status_code

    assert get_status(f"Bearer {token}") == get_status(f"bearer {token}") == 200
    invalid_values = [
        "",
        token,
        f"Basic {token}",
        f"Bearer {token[:-1]}",
        f"Bearer {token}x",
        "Bearer é",
    ]
    assert {get_status(authorization) for authorization in invalid_values} == {401}
    assert token not in client.get("/").text


def test_resolve_bind_address_requires_token_unless_loopback(token):
    assert all(
        resolve_bind_address(host, None).is_loopback for host in ("localhost", "::1", "[::1]")
    )
    for host in ("0.0.0.0", "::", "192.0.2.1"):
        assert str(resolve_bind_address(host, token)) == host
        with raises_input_error("token_required", host, "--token-file"):
            resolve_bind_address(host, None)
    with raises_input_error("invalid_host", "--host"):
        resolve_bind_address("", None)


def test_read_token_accepts_bom_and_newline_and_rejects_invalid_tokens(
    token, monkeypatch, tmp_path
):
    monkeypatch.setenv("JBC_TOKEN", "")
    assert read_token(None) is None
    monkeypatch.setenv("JBC_TOKEN", f"other-{token}")
    assert read_token(None) == f"other-{token}"
    token_path = tmp_path / "token"
    token_path.write_bytes(f"{token}\r\n".encode("utf-8-sig"))
    assert read_token(token_path) == token
    for content in (b"", b"short", token.encode("utf-16")):
        token_path.write_bytes(content)
        with raises_input_error("invalid_token", token_path, 16):
            read_token(token_path)
