"""A real Prometheus scrapes the live cluster, and finds what the dashboard and the alerts name."""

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
from tests.support.source import ROOT

pytestmark = [
    pytest.mark.engine,
    pytest.mark.alone,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="it needs Prometheus"),
]

STACK = ROOT / "infra/observability"


def ray_folder(run):
    """Where this cluster keeps its files, among them the list of what to scrape."""
    children = psutil.Process(run.process.pid).children()
    raylet = next(child for child in children if child.name() == "raylet")
    option = next(word for word in raylet.cmdline() if word.startswith("--temp_dir="))
    return option.removeprefix("--temp_dir=")


def prometheus_config(run):
    """The shipped configuration, pointed at this cluster and scraping every second."""
    config = yaml.safe_load((STACK / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s"}
    config["rule_files"] = [str(STACK / "alerts.yaml")]
    job = config["scrape_configs"][0]
    (discovery,) = job["file_sd_configs"]
    discovery["files"][0] = discovery["files"][0].replace("/tmp/ray", ray_folder(run))
    job["authorization"]["credentials_file"] = str(Path.home() / ".ray/auth_token")
    return config


@pytest.fixture
def query(elastic, tmp_path):
    """A function from a PromQL expression to its values. It finds none until Prometheus has started."""
    port = free_port()
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(prometheus_config(elastic.run)))

    def values_of(expression):
        try:
            answer = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": expression}).json()
        except (httpx.TransportError, json.JSONDecodeError):
            return []
        assert answer["status"] == "success", answer
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    command = [
        "prometheus",
        "--config.file=prometheus.yaml",
        f"--web.listen-address=127.0.0.1:{port}",
        "--storage.tsdb.path=data",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        yield values_of
        server.kill()


def plotted_expressions():
    """The dashboard's queries, with Grafana's variables filled in."""
    expressions = []
    for panel in json.loads((STACK / "grafana/dashboard.json").read_text())["panels"]:
        for series in panel["targets"]:
            expressions.append(
                series["expr"].replace("$application", "llm").replace("$__rate_interval", "1m")
            )
    return expressions


def alert_expressions():
    (group,) = yaml.safe_load((STACK / "alerts.yaml").read_text())["groups"]
    return {rule["alert"]: rule["expr"] for rule in group["rules"]}


@pytest.mark.usefixtures("one_pair")
def test_every_query_finds_its_metrics_and_they_count_every_round(elastic, query):
    def target():
        (only,) = elastic.reports("targets")
        return only

    def wait_for_total(metric, field):
        """The status is read anew each time, since a reply's last round may be counted after its end."""
        wait_for(lambda: query(metric) == [target()[field]], 60, metric, pause=0.5)

    def wait_for_any_value(expression):
        wait_for(lambda: query(expression), 10, expression, pause=0.5)

    wait_for(lambda: elastic.complete("C") and target()["speedup"], 60, "plain steps to be timed")
    labels = f'{{replica="{target()["id"]}"}}'
    wait_for_total(f"ray_foredraft_committed_tokens_total{labels}", "committed")
    wait_for_total(f"ray_foredraft_rounds_total{labels}", "rounds")
    wait_for_total(f"ray_foredraft_accepted_tokens_total{labels}", "accepted")
    wait_for_total(f"sum(ray_foredraft_position_accepted_total{labels})", "accepted")

    wait_for_any_value("ray_foredraft_speedup > 0")
    plotted = plotted_expressions()
    alerts = alert_expressions()
    for metric in set(re.findall(r"ray_\w+", " ".join([*plotted, *alerts.values()]))):
        assert query(metric), metric
    for expression in plotted:
        wait_for_any_value(expression)
    assert query(alerts["ForedraftDrafterDown"]) == []
