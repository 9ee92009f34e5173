"""Downloads by the real Hugging Face client, from a mock hub on localhost."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import jax
import pytest
from huggingface_hub import close_session, constants

from jbc.nn.trunks import open_trunk
from tests.assertions import raises_input_error

KEY = jax.random.key(0)
COMMIT, NAME = "1" * 40, "hf:lab/tissue"


class MockHubHandler(BaseHTTPRequestHandler):
    """A handler that serves the repository lab/tissue from `server.state.directory`."""

    def build_response(self):
        state = self.server.state
        state.requested_paths.append(self.path)
        repository, _, file_path = self.path.partition("/resolve/")
        revision, _, name = file_path.partition("/")
        if state.rate_limit_count:
            state.rate_limit_count -= 1
            return 429, {"Retry-After": "0"}, b""
        if repository != "/lab/tissue":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if state.gated and self.headers["Authorization"] != "Bearer fake-token":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if revision not in ("main", "v1", COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        file = state.directory / name
        if not file.is_file():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        body = file.read_bytes()
        return 200, {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}, body

    def do_GET(self):
        status, headers, body = self.build_response()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(save_vit, tmp_path, monkeypatch):
    """The state of a mock hub, to which the client's endpoint and caches are redirected."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.state = SimpleNamespace(
            directory=save_vit("phikon"), gated=False, rate_limit_count=0, requested_paths=[]
        )
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        close_session()  # The client reads the proxy settings when it creates a session.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.state
        server.shutdown()


@pytest.mark.parametrize("name", [NAME, f"{NAME}@v1"])
def test_open_trunk_pins_commit_and_reloads_without_requests(hub, name):
    first = open_trunk(name, "imagenet", KEY)
    assert (first.source, first.is_stored_by_reference) == (f"{NAME}@{COMMIT}", False)
    assert all(COMMIT in path for path in hub.requested_paths if path.endswith("config.json"))
    hub.requested_paths.clear()
    for weights in ("imagenet", first.source):
        reloaded = open_trunk(name, weights, KEY)
        assert (reloaded.trunk, reloaded.hash, reloaded.gated) == (first.trunk, first.hash, False)
    assert not hub.requested_paths


def test_gated_repository_requires_token_and_is_stored_by_reference(hub, monkeypatch):
    hub.gated = True
    with raises_input_error("hub_repository_gated", "huggingface.co/lab/tissue", "hf auth login"):
        open_trunk(NAME, "imagenet", KEY)
    monkeypatch.setenv("HF_TOKEN", "fake-token")
    assert open_trunk(NAME, "imagenet", KEY).is_stored_by_reference
    monkeypatch.delenv("HF_TOKEN")
    assert open_trunk(NAME, "imagenet", KEY).is_stored_by_reference


def test_weights_with_unknown_access_are_treated_as_gated(hub, tmp_path, monkeypatch):
    open_trunk(NAME, "imagenet", KEY)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "another"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_trunk(NAME, "imagenet", KEY).gated


def test_download_retries_after_rate_limit(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.rate_limit_count = 4
    assert open_trunk(NAME, "imagenet", KEY).source.endswith(COMMIT)


@pytest.mark.parametrize(
    ("name", "code", "expected_value"),
    [
        ("hf:lab/absent", "hub_repository_not_found", "lab/absent"),
        (f"{NAME}@v2", "hub_revision_not_found", "'v2'"),
    ],
)
def test_open_trunk_reports_missing_repository_or_revision(hub, name, code, expected_value):
    with raises_input_error(code, expected_value):
        open_trunk(name, "imagenet", KEY)


def test_pickle_only_repository_is_rejected_without_download(hub):
    (hub.directory / "model.safetensors").rename(hub.directory / "pytorch_model.bin")
    with raises_input_error("hub_safetensors_not_found", "hf download lab/tissue", "save_file"):
        open_trunk(NAME, "imagenet", KEY)
    assert not any(path.endswith(".bin") for path in hub.requested_paths)


def test_registered_trunk_with_random_weights_makes_no_request(hub):
    leaves = jax.tree.leaves(open_trunk("dinov2-small", "random", KEY).variables)
    # transformers counts 22,056,576, with a mask token that only pretraining uses.
    assert sum(leaf.size for leaf in leaves) == 22_056_576 - 384
    assert not hub.requested_paths
