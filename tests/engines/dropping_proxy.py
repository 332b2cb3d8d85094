"""A faulty proxy on loopback: it takes fields out of each request and says nothing."""

import contextlib
import json
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Proxy:
    url: str
    # The Authorization header of each request so far.
    authorizations: list[str | None]


@contextlib.contextmanager
def dropping(upstream: str, *fields: str) -> Iterator[Proxy]:
    authorizations: list[str | None] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.relay(None)

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.relay(json.dumps({key: value for key, value in body.items() if key not in fields}).encode())

        def relay(self, body: bytes | None) -> None:
            authorizations.append(self.headers["authorization"])
            request = urllib.request.Request(upstream + self.path, body, {"content-type": "application/json"})
            try:
                with urllib.request.urlopen(request, timeout=120) as reply:
                    status, content = reply.status, reply.read()
            except urllib.error.HTTPError as error:
                status, content = error.code, error.read()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield Proxy(f"http://127.0.0.1:{server.server_port}", authorizations)
        finally:
            server.shutdown()
