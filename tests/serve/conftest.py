"""Fixtures that serve a small saved run, either in process or on a loopback socket."""

import io
import json
import queue
import socket
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

from jbc.serve.app import create_app
from jbc.serve.scorer import Scorer
from jbc.serve.server import Server

SAVED_RUNS_DIRECTORY = Path(__file__).parent.parent / "runs/saved/format-1"


class InMemoryLog(io.BytesIO):
    def read_entries(self):
        return [json.loads(line) for line in self.getvalue().splitlines()]


@pytest.fixture(scope="session")
def saved_run():
    return SAVED_RUNS_DIRECTORY / "psownn"


@pytest.fixture(scope="session")
def scorer(saved_run):
    return Scorer.from_run(saved_run)


@pytest.fixture(scope="session")
def make_scorer(scorer):
    """Return a function that copies `scorer` with other config values or model fields."""

    def make_scorer(config_values=(), **model_fields):
        config = scorer.model.config.with_values(dict(config_values))
        return replace(scorer, model=replace(scorer.model, config=config, **model_fields))

    return make_scorer


@pytest.fixture
def stub_heatmap(monkeypatch):
    """Stub the attribution as positive on the left, because the saved run has no trunk.

    tools/benchmarks/serve.py compares real heatmaps with those of `jbc predict`.
    """
    monkeypatch.setattr("jbc.serve.scorer.supports_heatmaps", lambda model: True)
    monkeypatch.setattr("jbc.report.heatmaps.compute_heatmap", lambda *_: np.array([[1.0, -1.0]]))


@pytest.fixture(scope="session")
def image_bytes():
    return (SAVED_RUNS_DIRECTORY / "probe.png").read_bytes()


@pytest.fixture
def token():
    return "a-token-for-these-tests"


@pytest.fixture
def log():
    return InMemoryLog()


@pytest.fixture
def make_client(scorer, log):
    """Return a function that creates a client, which calls the application in this process."""

    def make_client(scorer=scorer, token=None, log=log):
        return TestClient(create_app(scorer, log, token), base_url="http://127.0.0.1:8000")

    return make_client


@pytest.fixture
def client(make_client):
    return make_client()


@pytest.fixture
def start_server(scorer, log):
    """Return a function that starts a loopback server in a thread, and returns its URL."""
    with ExitStack() as stack:

        def start_server(scorer=scorer, token=None):
            urls = queue.Queue()
            server = Server(create_app(scorer, log, token), urls.put)
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return urls.get(timeout=300)

        yield start_server
