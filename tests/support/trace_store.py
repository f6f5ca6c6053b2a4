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

_LIST_FOOTER = "Search traces"
_TREE_FOOTER = "Toggle folding"
_RECENT_TRACES = 12  # those of earlier requests may arrive later, since each process has its own batches


class TraceStore:
    def __init__(self, socket):
        self._tmux = ["tmux", "-S", str(socket)]
        self.grpc_port = free_port()
        self.http_port = free_port()

    def tmux(self, *words):
        return subprocess.run([*self._tmux, *words], check=True, capture_output=True, text=True).stdout

    def screen(self):
        return self.tmux("capture-pane", "-p")

    def span_names(self, trace_id):
        """The names of the spans that a recent trace has so far, top down. It has none until it arrives."""
        for age in range(_RECENT_TRACES):
            tree = self._tree(age)
            if trace_id in tree:
                return re.findall(r"^││[ └▼]*foredraft\.(\w+)", tree, re.MULTILINE)
        return []

    def _tree(self, age):
        """The page of the trace that is `age` rows above the newest."""
        wait_for(lambda: "foredraft." in self.screen(), what="a first trace")
        self.tmux("send-keys", "End", *["Up"] * age, "Enter")
        tree = self.drawn_page(_TREE_FOOTER)
        self.tmux("send-keys", "Escape")
        self.drawn_page(_LIST_FOOTER)
        return tree

    def drawn_page(self, footer):
        """Wait for a page. It is drawn from the top down, so it is whole once it has its footer."""

        def whole_page():
            screen = self.screen()
            return screen if footer in screen.splitlines()[-1] else None

        return wait_for(whole_page, what=f"the page that ends in {footer!r}")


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
        store.drawn_page(_LIST_FOOTER)
        yield store
    finally:
        store.tmux("kill-server")
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()  # a Collector takes the hang-up as an order to reload
