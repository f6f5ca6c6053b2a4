"""Run `serve run` as an operator would, and read what it leaves behind."""

import contextlib
import gzip
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import yaml

from foredraft.drafters.checkpoints.review import CRASH_NOTICE
from tests.support.processes import is_alive

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=30, what="the condition", pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def write_config(folder, port, apps):
    applications = [
        {"name": name, "route_prefix": f"/{name}", "import_path": "foredraft:build", "args": args}
        for name, args in apps.items()
    ]
    path = folder / "config.yaml"
    path.write_text(
        yaml.safe_dump({"http_options": {"host": "127.0.0.1", "port": port}, "applications": applications})
    )
    return path


class ServeRun:
    def __init__(self, folder, arguments, port=8000, env=None):
        self.folder, self.url = folder, f"http://127.0.0.1:{port}"
        self._log = folder / "serve.log"
        env = os.environ | {"RAY_DEDUP_LOGS": "0"} | (env or {})
        del env["TRITON_INTERPRET"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [BIN / "serve", "run", *map(str, arguments)],
                cwd=folder,
                env=env,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            )

    def __enter__(self):
        return self

    def __exit__(self, *details):
        for process in self.interrupt():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def ray_address(self):
        (raylet,) = (
            child for child in psutil.Process(self.process.pid).children() if child.name() == "raylet"
        )
        return next(word.split("=")[1] for word in raylet.cmdline() if word.startswith("--gcs-address="))

    def wait_until_ready(self, *prefixes, seconds=600):
        def ready():
            assert self.process.poll() is None, self.log
            assert not any(mark in self.log for mark in ("DeployError", "failed with", CRASH_NOTICE)), (
                self.log
            )
            with contextlib.suppress(httpx.TransportError):
                return all(httpx.get(f"{self.url}{prefix}/health").is_success for prefix in prefixes or [""])
            return False

        wait_for(ready, seconds, f"the application; see {self._log}", pause=1)

    def interrupt(self):
        """Press Ctrl-C, and return the processes that outlive it."""
        if self.process.poll() is not None:
            return []
        family = [parent := psutil.Process(self.process.pid), *parent.children(recursive=True)]
        os.killpg(self.process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(90)
        _, alive = psutil.wait_procs(family, timeout=15)
        return list(filter(is_alive, alive))


@dataclass
class StoredSpan:
    name: str
    id: str
    parent: str | None
    start: int
    end: int
    attributes: dict
    state: str
    is_error: bool


def _value(value):
    ((kind, content),) = value.items()
    if kind == "arrayValue":
        return [_value(item) for item in content.get("values", ())]
    return int(content) if kind == "intValue" else content


def _role(resource):
    attributes = {item["key"]: _value(item["value"]) for item in resource["resource"]["attributes"]}
    return attributes.get("foredraft.role")


def _lines(directory):
    for path in Path(directory).glob("*.jsonl"):
        yield from path.read_text().split("\n")[:-1]
    for path in Path(directory).glob("*.jsonl.gz"):
        yield from gzip.decompress(path.read_bytes()).decode().split("\n")[:-1]


def stored_spans(directory, trace_id, of_gateways=False):
    """A trace's spans from targets and drafters, or else those from gateways."""
    return [
        StoredSpan(
            span["name"].removeprefix("foredraft."),
            span["spanId"],
            span.get("parentSpanId"),
            int(span["startTimeUnixNano"]),
            int(span["endTimeUnixNano"]),
            {item["key"].removeprefix("foredraft."): _value(item["value"]) for item in span["attributes"]},
            span.get("traceState", ""),
            "status" in span,
        )
        for line in _lines(directory)
        if trace_id in line
        for resource in json.loads(line)["resourceSpans"]
        if (_role(resource) == "gateway") == of_gateways
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
        if span["traceId"] == trace_id
    ]


def read_trace(directory, trace_id):
    """A finished request's spans."""
    wait_for(
        lambda: any(span.name == "request" for span in stored_spans(directory, trace_id)), what="the trace"
    )
    return stored_spans(directory, trace_id)


def read_gateway_spans(directory, trace_id):
    return wait_for(lambda: stored_spans(directory, trace_id, of_gateways=True), what="the gateway's spans")


def total(spans, attribute):
    return sum(span.attributes.get(attribute, 0) for span in spans)


def read_events(data):
    """A whole stream's events. It must end with its one `[DONE]`."""
    *events, done, rest = (event.removeprefix(b"data: ") for event in data.split(b"\n\n"))
    assert (done, rest) == (b"[DONE]", b"")
    return [json.loads(event) for event in events]


def read_named_events(data):
    """The events of a stream of the Responses API or of Anthropic's, each of which is named for its type."""
    *texts, rest = data.decode().split("\n\n")
    assert rest == ""
    events = []
    for text in texts:
        name, content = text.split("\n")
        event = json.loads(content.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        events.append(event)
    return events


def streamed_text(events):
    choices = [choice for event in events for choice in event.get("choices", ())]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)
