"""The command `jbc serve`: its startup, its audit log file and its shutdown."""

import json
import signal
import socket
import subprocess
import sys

import httpx2

from jbc.serve.audit_log import AuditEntry, open_audit_log
from tests.assertions import assert_cli_error


def test_serve_prints_url_logs_requests_and_exits_on_sigint(saved_run, scorer, image_bytes, token):
    expected = scorer.model.predict(image_bytes)["log_odds"][0]
    command = [sys.executable, "-m", "jbc", "serve", saved_run, "--port", "0"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*command, "--token-file", "/dev/stdin"], text=True, **pipes) as server:
        try:
            with server.stdin:
                server.stdin.write(token)
            url = server.stdout.readline().removeprefix("Serving on ").strip()
            assert url.startswith("http://127.0.0.1:"), server.stderr.read()
            with httpx2.Client(base_url=url, trust_env=False, timeout=300) as client:
                client.post("/predict", content=image_bytes)
                client.headers["Authorization"] = f"Bearer {token}"
                client.post("/predict", content=image_bytes)
                form_headers = {"Content-Type": "multipart/form-data; boundary=b"}
                client.post("/predict", content=b"Jane Roe", headers=form_headers)
                server.send_signal(signal.SIGINT)
                assert server.wait(300) == -signal.SIGINT
            entries = [json.loads(line) for line in server.stderr]
        finally:
            server.kill()
    assert [line["status"] for line in entries] == [401, 200, 400]
    assert abs(entries[1]["results"][0]["log_odds"] - expected) < 1e-5


def test_serve_rejects_port_in_use(cli, saved_run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = cli("serve", saved_run, "--port", port)
    assert_cli_error(result, "port_in_use", port, "--port")


def test_serve_reports_missing_extra(cli, saved_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert_cli_error(cli("serve", saved_run), "missing_extra", "uvicorn", 'pip install ".[serve]"')


def test_open_audit_log_appends_to_owner_only_file(tmp_path):
    path = tmp_path / "audit.jsonl"
    for status in (200, 422):
        with open_audit_log(path) as log:
            AuditEntry(None, None, "hash").write(log, status)
    assert [json.loads(line)["status"] for line in path.read_text().splitlines()] == [200, 422]
    assert path.stat().st_mode & 0o077 == 0
