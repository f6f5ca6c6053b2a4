"""A real Prometheus scrapes the live cluster, and finds what the dashboard and the alerts name."""

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.support.serving import free_port, wait_for

pytestmark = [
    pytest.mark.engine,
    pytest.mark.alone,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="it needs Prometheus"),
]

STACK = Path(__file__).parents[2] / "infra/observability"


@pytest.fixture
def query(elastic, tmp_path):
    config, port = yaml.safe_load((STACK / "prometheus.yaml").read_text()), free_port()
    config |= {"global": {"scrape_interval": "1s"}, "rule_files": [str(STACK / "alerts.yaml")]}
    (raylet,) = (
        each for each in psutil.Process(elastic.run.process.pid).children() if each.name() == "raylet"
    )
    folder = next(word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--temp_dir="))
    (files,) = (each["files"] for each in config["scrape_configs"][0]["file_sd_configs"])
    files[0] = files[0].replace("/tmp/ray", folder)
    config["scrape_configs"][0]["authorization"]["credentials_file"] = str(Path.home() / ".ray/auth_token")
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))

    def ask(expression):
        with contextlib.suppress(httpx.TransportError, json.JSONDecodeError):
            answer = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": expression}).json()
            assert answer["status"] == "success", answer
            return [float(series["value"][1]) for series in answer["data"]["result"]]
        return []

    command = ["prometheus", "--config.file=prometheus.yaml", f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(
        [*command, "--storage.tsdb.path=data"], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as server:
        yield ask
        server.kill()


def test_every_query_finds_its_metrics_and_they_count_every_round(elastic, query):
    elastic.complete("C")
    panels = json.loads((STACK / "grafana/dashboard.json").read_text())["panels"]
    plotted = [
        t["expr"].replace("$application", "llm").replace("$__rate_interval", "1m")
        for p in panels
        for t in p["targets"]
    ]
    alerts = [
        rule["expr"] for rule in yaml.safe_load((STACK / "alerts.yaml").read_text())["groups"][0]["rules"]
    ]
    (target,) = elastic.status()["targets"]
    own = f'{{replica="{target["id"]}"}}'
    for name, key in (
        ("committed_tokens", "committed"),
        ("rounds", "rounds"),
        ("accepted_tokens", "accepted"),
    ):
        wait_for(
            lambda n=name, k=key: query(f"ray_foredraft_{n}_total{own}") == [target[k]], 60, name, pause=0.5
        )
    assert query(f"sum(ray_foredraft_position_accepted_total{own})") == [target["accepted"]]
    for name in set(re.findall(r"ray_\w+", " ".join(plotted + alerts))):
        assert query(name), name
    for expression in plotted:
        wait_for(lambda expression=expression: query(expression), 10, expression, pause=0.5)
    assert [query(expression) for expression in alerts[2:]] == [[]]
