"""Installing, starting, failing to start, and stopping."""

import contextlib
import shutil
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from tests.support.collector import collector
from tests.support.serving import BIN, ServeRun, stored_spans, total, wait_for
from tests.support.source import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.alone]

SMALL_CACHE = "target.engine_args.kv_cache_memory_bytes=8M"


@pytest.fixture
def wheel_install(tmp_path):
    """The folder into which a wheel of this tree has been installed."""
    source = tmp_path / "source"
    site = tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "traces", "*.egg-info"))
    subprocess.run([BIN / "uv", "build", "--quiet", "--wheel", "-p", sys.executable, source], check=True)
    (wheel,) = (source / "dist").glob("*.whl")
    subprocess.run(
        [BIN / "uv", "pip", "install", "-q", "--no-deps", "-p", sys.executable, "--target", site, wheel],
        check=True,
    )
    return site


def models_status(http):
    """The HTTP status of the list of models, or None while nothing listens."""
    with contextlib.suppress(httpx.TransportError):
        return http.get("/v1/models").status_code
    return None


def addresses_serving_http(run):
    port = httpx.URL(run.url).port
    addresses = []
    for process in psutil.Process(run.process.pid).children(recursive=True):
        for connection in process.net_connections():
            if connection.status == "LISTEN" and connection.laddr.port == port:
                addresses.append(connection.laddr.ip)
    return addresses


def assert_routes_need_the_key(url):
    for method, path in [("GET", "/v1/models"), ("GET", "/foredraft/status"), ("POST", "/v1/completions")]:
        for headers in ({}, {"authorization": "Bearer wrong"}):
            assert httpx.request(method, url + path, headers=headers).status_code == 401


def test_a_wheel_serves_guards_its_routes_and_stops_cleanly(tmp_path, tiny, wheel_install):
    installed = {path.name for path in wheel_install.iterdir() if path.suffix != ".dist-info"}
    assert installed - {"bin", ".lock"} == {"foredraft"}

    key = "open-sesame"
    env = {"PYTHONPATH": str(wheel_install), "FOREDRAFT_API_KEY": key}
    arguments = ["foredraft:build", f"model={tiny.target}", SMALL_CACHE]
    with (
        collector() as (endpoint, received),
        ServeRun(tmp_path, [*arguments, f"tracing.otlp_endpoint={endpoint}"], env=env) as run,
    ):
        http = httpx.Client(base_url=run.url, headers={"authorization": f"Bearer {key}"}, timeout=60)
        wait_for(lambda: models_status(http) == 503, 120, "the gateway, before its target", pause=1)
        run.wait_until_ready()
        assert models_status(http) == 200
        compiled_kernels = list((wheel_install / "foredraft/kernels").rglob("*.nbi"))
        assert compiled_kernels, "the wheel's kernels did not run"
        assert addresses_serving_http(run) == ["127.0.0.1"]
        assert_routes_need_the_key(run.url)

        response = http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 9})
        survivors = run.interrupt()
        assert survivors == []

    spans = stored_spans(tmp_path / "traces", response.headers["x-trace-id"])
    assert total(spans, "committed") == 9
    of_the_gateway = stored_spans(tmp_path / "traces", response.headers["x-trace-id"], of_gateways=True)
    assert len(of_the_gateway) == 3
    assert {span.span_id.hex() for span in received} == {span.id for span in spans + of_the_gateway}
    assert key not in run.log


def refusal(tmp_path, *arguments):
    """The one line with which `serve run` refuses these arguments."""
    with ServeRun(tmp_path, ["foredraft:build", *arguments], env={"HF_HUB_OFFLINE": "1"}) as run:
        assert run.process.wait(60) == 1
    _, message = run.log.splitlines()  # after Serve's own first line, and with no traceback
    return message


def test_a_wrong_model_name_ends_in_one_line(tmp_path):
    message = refusal(tmp_path, "model=nobody/no-such-model")
    assert message.startswith("Error: model: 'nobody/no-such-model' is not a folder")


def test_an_unknown_key_ends_in_one_line(tmp_path):
    assert "did you mean 'speculation'" in refusal(tmp_path, "speculaton=ngram")


def test_a_busy_port_ends_in_one_line(tmp_path, tiny):
    with socket.create_server(("127.0.0.1", 8000)):
        assert "127.0.0.1:8000: Address already in use" in refusal(tmp_path, f"model={tiny.target}")


def test_too_little_memory_ends_in_one_line(tmp_path, tiny):
    message = refusal(tmp_path, f"model={tiny.target}", "target.engine_args.kv_cache_memory_bytes=90000g")
    assert "not enough memory: 90002.1 GB is needed" in message


@pytest.mark.parametrize(
    ("path", "pools"), [("foredraft:app", {"Target"}), ("mine:app", {"Target", "Drafter"})]
)
def test_serve_build_writes_a_valid_config(tmp_path, path, pools):
    (tmp_path / "mine.py").write_text(
        "import foredraft\napp = foredraft.build({'placement': 'disaggregated'})\n"
    )
    subprocess.run([BIN / "serve", "build", path, "-o", "built.yaml"], cwd=tmp_path, check=True)
    built = yaml.safe_load((tmp_path / "built.yaml").read_text())
    (app,) = ServeDeploySchema.model_validate(built).applications
    assert {deployment.name for deployment in app.deployments} == {"Gateway", *pools}
