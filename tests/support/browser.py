"""Open a page in headless Chromium."""

import json
import os
import re
import shutil
import subprocess

import pytest

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-sync --disable-component-update --enable-logging=stderr --virtual-time-budget=5000 --dump-dom"""


def rendered(page):
    """Its body after its scripts have run. Fails on any console message, and on any request that it makes."""
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    log = page.with_suffix(".netlog")
    options = [f"--user-data-dir={page.with_suffix('.profile')}", f"--log-net-log={log}"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    result = subprocess.run(
        [browser, *FLAGS.split(), *options, page.as_uri()], capture_output=True, text=True, timeout=120
    )
    assert [line for line in result.stderr.splitlines() if "CONSOLE" in line] == []
    # The browser's own requests have no initiator, and a local page's is the opaque origin.
    events = (event.get("params", {}) for event in json.loads(log.read_text())["events"])
    assert [event["url"] for event in events if event.get("initiator") in ("null", "file://")] == []
    return re.sub(r"(?s)<script>.*?</script>", "", result.stdout.partition("</head>")[2])
