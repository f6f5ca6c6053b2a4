"""A stand-in for the Hugging Face hub on loopback, which serves one folder and can be made to fail."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

NAME = "stand-in/model"
COMMIT = "c" * 40


class StandInHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        self.status = None  # with which it answers every request, if set
        self.breaks_downloads = False  # by closing the connection before a whole file of weights
        self.is_mirror = False  # whose 404 does not say what is missing
        self.requests = []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append((self.command, path))
        if hub.status:
            self.reply(hub.status, headers={"Retry-After": "0"})
        elif NAME not in path:
            self.send_not_found("RepoNotFound")
        elif "/resolve/" in path:
            self.send_file(path.split("/", 5)[5])
        elif "/tree/" in path:
            self.send_tree(is_root=path.rstrip("/").endswith(("/main", COMMIT)))
        else:
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def send_not_found(self, code):
        self.reply(404, headers={} if self.server.is_mirror else {"X-Error-Code": code})

    def send_tree(self, is_root):
        if not is_root:
            self.send_not_found("EntryNotFound")
            return
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in self.server.files.items()
        ]
        self.reply(200, json.dumps(entries).encode())

    def send_file(self, name):
        data = self.server.files.get(name)
        if data is None:
            self.send_not_found("EntryNotFound")
            return
        headers = {"ETag": hashlib.sha1(data).hexdigest()}
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        body = data[int(first or 0) : int(last or len(data)) + 1]
        is_broken = self.server.breaks_downloads and name.endswith(".safetensors") and not last
        self.reply(206 if first else 200, body, headers, is_broken)

    def reply(self, status, body=b"", headers=None, is_broken=False):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET" and not is_broken:
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def stand_in_hub(folder, home):
    """Yield the hub, to which this process and those that it starts then go. `home` holds their cache."""
    from huggingface_hub import constants

    with StandInHub(folder) as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HUB_CACHE", str(home))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(home))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        try:
            yield hub
        finally:
            hub.shutdown()
