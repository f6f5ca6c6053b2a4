"""An HTTP server on loopback that answers as each test tells it to, and notes what its clients do."""

import contextlib
import json
import select
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TRACE_ID = "a" * 32
USAGE = {"prompt_tokens": 2, "completion_tokens": 1}
PATIENCE_SECONDS = 20


def whole(**choice):
    return {"choices": [{"finish_reason": "stop", **choice}], "usage": USAGE}


def event(**choice):
    return {"choices": [choice]}


class Exchange(BaseHTTPRequestHandler):
    """One request, with the ways to answer it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.fields = json.loads(body or "{}")
        self.server.requests.append((self.path, self.headers, self.fields))
        self.server.answer(self)

    do_GET = do_POST

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *details):
        pass

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self._send_head(status, {"content-length": len(body), **(headers or {})})
        self.wfile.write(body)

    def echo(self):
        self.reply(whole(text=str(self.fields.get("prompt") or self.fields["messages"])))

    def refuse(self, status, headers=None):
        self.reply({"error": {"message": f"refused with {status}", "code": status}}, status, headers)

    def begin_stream(self):
        self._send_head(200, {"content-type": "text/event-stream", "connection": "close"})

    def send_events(self, *events):
        for each in events:
            self.wfile.write(f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n".encode())

    def stream(self, *events):
        self.begin_stream()
        self.send_events(*events, {"choices": [], "usage": USAGE}, "[DONE]")

    def hang(self):
        """Send nothing more, and note it if the client hangs up."""
        self.close_connection = True
        poll = select.poll()  # `select` fails once the process has had many engines, and so many descriptors
        poll.register(self.connection, select.POLLIN)
        has_left = poll.poll(1000 * PATIENCE_SECONDS)
        if has_left:
            self.server.hang_ups.release()

    def _send_head(self, status, headers):
        self.send_response(status)
        for name, value in {"x-trace-id": TRACE_ID, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = Exchange.echo
        self.requests = []
        self.hang_ups = threading.Semaphore(0)

    def sees_hang_ups(self, count=1):
        return all(self.hang_ups.acquire(timeout=PATIENCE_SECONDS) for _ in range(count))
