"""A faulty proxy on loopback: it drops or changes fields of each request and says nothing."""

import contextlib
import json
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Body = dict[str, Any]


@dataclass(frozen=True)
class Proxy:
    url: str
    # The Authorization header of each request so far.
    authorizations: list[str | None]


def dropping(upstream: str, *fields: str) -> contextlib.AbstractContextManager[Proxy]:
    return rewriting(upstream, lambda body: {key: value for key, value in body.items() if key not in fields})


def multiplying(upstream: str, field: str, factor: float) -> contextlib.AbstractContextManager[Proxy]:
    return rewriting(upstream, lambda body: body | {field: body[field] * factor} if field in body else body)


@contextlib.contextmanager
def rewriting(upstream: str, rewrite: Callable[[Body], Body]) -> Iterator[Proxy]:
    authorizations: list[str | None] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.relay(None)

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.relay(json.dumps(rewrite(body)).encode())

        def relay(self, body: bytes | None) -> None:
            authorizations.append(self.headers["authorization"])
            request = urllib.request.Request(upstream + self.path, body, {"content-type": "application/json"})
            try:
                with urllib.request.urlopen(request, timeout=600) as reply:
                    status, content = reply.status, reply.read()
            except urllib.error.HTTPError as error:
                status, content = error.code, error.read()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(content)))
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        # Closing then waits for open requests, so that none reaches into the next test.
        server.daemon_threads = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield Proxy(f"http://127.0.0.1:{server.server_port}", authorizations)
        finally:
            server.shutdown()
