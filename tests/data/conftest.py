import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from archlab.data import named


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Give each test an empty cache, and point downloads to a nonexistent path."""
    monkeypatch.setenv("ARCHLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(named, "HOST", (tmp_path / "nowhere").as_uri())
    return tmp_path / "cache"


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def public():
    """Return a function that finds a named dataset's directory, or skips the test."""

    def public(name):
        directory = Path(os.environ.get("ARCHLAB_DATA", "")) / name
        if "ARCHLAB_DATA" not in os.environ or not directory.exists():
            pytest.skip(f"needs {name} under ARCHLAB_DATA")
        return directory

    return public


@pytest.fixture
def server():
    """Run a loopback server. `answer(path)` returns a body, (body, headers), or None for 404."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            response = self.server.answer(self.path)
            body, headers = response if isinstance(response, tuple) else (response, {})
            self.send_response(404 if body is None else 200)
            for name, value in ({"Content-Length": len(body or b"")} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body or b"")

        do_HEAD = do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()
