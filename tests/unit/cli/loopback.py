"""A stand-in for a server, on loopback, which gives canned answers and keeps what it was asked."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Received:
    path: str
    headers: dict
    body: dict | None


@dataclass
class StandInServer:
    """`answers` maps a path to a function from the request's JSON to a status code and a body."""

    url: str = ""
    answers: dict = field(default_factory=dict)
    received: list = field(default_factory=list)

    def answer_json(self, path, content, status=200):
        self.answers[path] = lambda body: (status, json.dumps(content).encode())


@contextlib.contextmanager
def stand_in_server():
    stand_in = StandInServer()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(body=None)

        def do_POST(self):
            length = int(self.headers["content-length"])
            self.answer(json.loads(self.rfile.read(length)))

        def answer(self, body):
            stand_in.received.append(Received(self.path, dict(self.headers), body))
            respond = stand_in.answers.get(self.path, lambda body: (404, b"no such route"))
            status, content = respond(body)
            self.send_response(status)
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        stand_in.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield stand_in
        finally:
            server.shutdown()
