"""Installing, starting, failing to start, and stopping."""

import contextlib
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from tests.support.collector import collector
from tests.support.serving import BIN, ServeRun, stored_spans, total, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone]

ROOT = Path(__file__).parents[2]
SMALL_CACHE = "target.engine_args.kv_cache_memory_bytes=8M"


@pytest.fixture
def wheel_install(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "traces", "*.egg-info"))
    subprocess.run([BIN / "uv", "build", "--quiet", "--wheel", "-p", sys.executable, source], check=True)
    (wheel,) = (source / "dist").glob("*.whl")
    subprocess.run(
        [BIN / "uv", "pip", "install", "-q", "--no-deps", "-p", sys.executable, "--target", site, wheel],
        check=True,
    )
    return site


def test_a_wheel_serves_guards_its_routes_and_stops_cleanly(tmp_path, tiny, wheel_install):
    installed = {path.name for path in wheel_install.iterdir() if path.suffix != ".dist-info"}
    assert installed - {"bin", ".lock"} == {"foredraft"}

    env = {"PYTHONPATH": str(wheel_install), "FOREDRAFT_API_KEY": "open-sesame"}
    with collector() as (endpoint, received):
        arguments = [
            "foredraft:build",
            f"model={tiny.target}",
            SMALL_CACHE,
            f"tracing.otlp_endpoint={endpoint}",
        ]
        with ServeRun(tmp_path, arguments, env=env) as run:
            keyed = httpx.Client(
                base_url=run.url, headers={"authorization": "Bearer open-sesame"}, timeout=60
            )

            def models():
                with contextlib.suppress(httpx.TransportError):
                    return keyed.get("/v1/models").status_code

            wait_for(lambda: models() == 503, 120, "the gateway, before its target", pause=1)
            run.wait_until_ready()
            assert models() == 200
            assert list((wheel_install / "foredraft/kernels").rglob("*.nbi")), (
                "the wheel's kernels did not run"
            )
            family = psutil.Process(run.process.pid).children(recursive=True)
            listeners = [
                c.laddr for process in family for c in process.net_connections() if c.status == "LISTEN"
            ]
            assert [address.ip for address in listeners if f":{address.port}" in run.url] == ["127.0.0.1"]
            for method, path in [
                ("GET", "/v1/models"),
                ("GET", "/foredraft/status"),
                ("POST", "/v1/completions"),
            ]:
                for headers in ({}, {"authorization": "Bearer wrong"}):
                    assert httpx.request(method, run.url + path, headers=headers).status_code == 401

            trace_id = keyed.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 9}).headers[
                "x-trace-id"
            ]
            assert run.interrupt() == []
    spans = stored_spans(tmp_path / "traces", trace_id)
    assert total(spans, "committed") == 9
    assert {span.span_id.hex() for span in received} == {span.id for span in spans}
    assert "open-sesame" not in run.log


def refusal(tmp_path, *arguments):
    with ServeRun(tmp_path, ["foredraft:build", *arguments], env={"HF_HUB_OFFLINE": "1"}) as run:
        assert run.process.wait(60) == 1
    _, message = run.log.splitlines()  # after Serve's own first line, and with no traceback
    return message


def test_a_wrong_model_name_ends_in_one_line(tmp_path):
    assert refusal(tmp_path, "model=nobody/no-such-model").startswith(
        "Error: model: 'nobody/no-such-model' is not a folder"
    )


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
    (app,) = ServeDeploySchema.model_validate(
        yaml.safe_load((tmp_path / "built.yaml").read_text())
    ).applications
    assert {deployment.name for deployment in app.deployments} == {"Gateway", *pools}
