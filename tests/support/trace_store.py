"""A real Collector with a real trace store: otel-tui, which is the OpenTelemetry Collector built with one.

It shows its store only on a terminal, so it runs in tmux, and a test reads the screen.
"""

import contextlib
import re
import shutil
import subprocess

import psutil

from tests.support.serving import free_port, wait_for

TOKEN = "the-collectors-token"


class TraceStore:
    def __init__(self, socket):
        self._tmux = ["tmux", "-S", str(socket)]
        self.grpc_port = free_port()
        self.http_port = free_port()

    def tmux(self, *words):
        return subprocess.run([*self._tmux, *words], check=True, capture_output=True, text=True).stdout

    def screen(self):
        return self.tmux("capture-pane", "-p")

    def clear(self):
        self.tmux("send-keys", "C-x")

    def span_names(self, trace_id):
        """The names of the spans that a trace has so far, from the store's tree, top down."""

        def is_selected():
            self.tmux("send-keys", "Down")
            return trace_id in self.screen()

        wait_for(is_selected, what="the trace in the store", pause=0.2)
        self.tmux("send-keys", "Enter")
        wait_for(lambda: "Trace Timeline" in self.screen(), what="the trace's tree", pause=0.2)
        names = re.findall(r"^││[ └▼]*foredraft\.(\w+)", self.screen(), re.MULTILINE)
        self.tmux("send-keys", "Escape")
        wait_for(lambda: "Trace Timeline" not in self.screen(), what="the list of traces", pause=0.2)
        return names


@contextlib.contextmanager
def trace_store(folder):
    """Yields the store, which wants `TOKEN` as a bearer token, or None if its programs are not installed."""
    program = shutil.which("otel-tui")
    if not program or not shutil.which("tmux"):
        yield None
        return
    store = TraceStore(folder / "tmux")
    ports = ["--grpc", str(store.grpc_port), "--http", str(store.http_port)]
    command = [
        "env",
        f"AUTH_TOKEN={TOKEN}",
        program,
        "--host",
        "127.0.0.1",
        "--disable-internal-metrics",
        *ports,
    ]
    store.tmux("-u", "new-session", "-d", "-x", "240", "-y", "120", *command)
    process = psutil.Process(int(store.tmux("display-message", "-p", "#{pane_pid}")))
    try:
        wait_for(lambda: "Service Name" in store.screen(), what="the store")
        yield store
    finally:
        store.tmux("kill-server")
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()  # a Collector takes the hang-up as an order to reload
