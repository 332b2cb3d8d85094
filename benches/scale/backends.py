"""A process with several ports that answer as vLLM does, from replies that are made once.

`backends.py PORTS MODELS` prints its ports on one line. A line `down` on stdin closes them and their
connections, and `up` opens the same ports again. It ends when stdin does.
"""

import gc
import json
import re
import selectors
import socket
import sys
from collections.abc import Callable
from functools import partial

# Backends have a loopback address to themselves, so nothing else takes the port of one that is down.
HOST = "127.0.0.2"
CHAT = "/v1/chat/completions"
CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")

METRICS = """\
# TYPE vllm:prefix_cache_queries_total counter
vllm:prefix_cache_queries_total{engine="0",model_name="m"} 0.0
# TYPE vllm:prefix_cache_hits_total counter
vllm:prefix_cache_hits_total{engine="0",model_name="m"} 0.0
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="m"} 0.0
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="m"} 0.0
# TYPE vllm:cache_config_info gauge
vllm:cache_config_info{block_size="16",enable_prefix_caching="True",engine="0",num_gpu_blocks="30000"} 1.0
"""
COMPLETION = {
    "id": "c",
    "object": "chat.completion",
    "model": "m",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 0}},
}


def model_name(number: int) -> str:
    return f"org/model-{number:04}"


def http_reply(body: str, status: str = "200 OK") -> bytes:
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def message_length(received: bytes) -> int | None:
    """Returns the length of the HTTP message that `received` begins with, once all of it is there."""
    head, separator, rest = received.partition(b"\r\n\r\n")
    declared = CONTENT_LENGTH.search(head)
    body = int(declared[1]) if declared else 0
    return len(head) + len(separator) + body if separator and len(rest) >= body else None


class Backends:
    def __init__(self, count: int, models: int) -> None:
        cards = [
            {"id": name, "object": "model", "owned_by": "vllm", "root": name, "max_model_len": 32768}
            for name in map(model_name, range(models))
        ]
        self.replies = {
            b"/health": http_reply(""),
            b"/version": http_reply('{"version":"0.35.0"}'),
            b"/v1/models": http_reply(json.dumps({"object": "list", "data": cards})),
            b"/metrics": http_reply(METRICS),
            CHAT.encode(): http_reply(json.dumps(COMPLETION)),
        }
        self.not_found = http_reply("{}", "404 Not Found")
        self.selector = selectors.DefaultSelector()
        self.selector.register(sys.stdin, selectors.EVENT_READ)
        # What has arrived of each connection's next request. Listeners are in it too, and stay empty.
        self.sockets: dict[socket.socket, bytes] = {}
        self.ports = [self.listen(0) for _ in range(count)]

    def serve(self) -> None:
        """Answers until stdin ends."""
        while True:
            ready = [key for key, _ in self.selector.select()]
            for key in ready:
                if key.fileobj is not sys.stdin:
                    key.data()
            if any(key.fileobj is sys.stdin for key in ready):
                command = sys.stdin.readline().strip()
                if not command:
                    return
                self.obey(command)

    def obey(self, command: str) -> None:
        for open_socket in list(self.sockets):
            self.close(open_socket)
        if command == "up":
            for port in self.ports:
                self.listen(port)

    def listen(self, port: int) -> int:
        listener = socket.create_server((HOST, port))
        self.watch(listener, self.accept)
        return listener.getsockname()[1]

    def accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.watch(connection, self.read)

    def read(self, connection: socket.socket) -> None:
        try:
            more = connection.recv(1 << 16)
            if not more:
                raise ConnectionResetError
            received = self.sockets[connection] + more
            if length := message_length(received):
                path = received.split(b" ", 2)[1]
                connection.sendall(self.replies.get(path, self.not_found))
                received = received[length:]
            self.sockets[connection] = received
        except ConnectionError:
            self.close(connection)

    def watch(self, watched: socket.socket, on_readable: Callable[[socket.socket], None]) -> None:
        self.sockets[watched] = b""
        self.selector.register(watched, selectors.EVENT_READ, partial(on_readable, watched))

    def close(self, watched: socket.socket) -> None:
        self.selector.unregister(watched)
        del self.sockets[watched]
        watched.close()


if __name__ == "__main__":
    # A collection would be a pause, and nothing here makes cycles.
    gc.disable()
    backends = Backends(int(sys.argv[1]), int(sys.argv[2]))
    print(*backends.ports, flush=True)
    backends.serve()
