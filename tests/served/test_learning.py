"""The whole loop of learning under `serve run`, in both placements. The tests follow on from each other.

`fresh` is colocated, and starts from nothing. `tuned` is disaggregated, starts from a drafter that has never
seen its traffic's topic, and trains on two workers of Ray Train.
"""

import itertools
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import ray
from ray import serve

from foredraft.cluster.status import Status
from tests.support import language
from tests.support.changing import apply
from tests.support.learning import add_noise, changed_copy, prompts
from tests.support.models import TRAINED
from tests.support.serving import BIN, ServeRun, free_port, read_trace, wait_for, write_config

pytestmark = [pytest.mark.engine, pytest.mark.alone]

EAGLE3 = TRAINED["eagle3"]
TOKENS = 40
DRAFTING = {"method": "eagle3", "num_speculative_tokens": 3, "lookup": False}
ENGINE = {"engine_args": {"kv_cache_memory_bytes": "16M", "max_model_len": 256, "max_num_seqs": 16}}
LEARNING = {"interval_s": 3, "tokens_per_second": 1e6, "epochs": 30, "keep": 3}
APPS = {
    "fresh": {
        "model": EAGLE3.target,
        "speculation": DRAFTING,
        "target": ENGINE,
        "learning": LEARNING | {"directory": "fresh", "draft_vocab_size": 32},
    },
    "tuned": {
        "model": EAGLE3.target,
        "placement": "disaggregated",
        "speculation": DRAFTING | {"model": EAGLE3.drafter},
        "target": ENGINE,
        "drafter": {"deadline_ms": 20_000, "engine_args": {"kv_cache_memory_bytes": "16M"}},
        "learning": LEARNING | {"directory": "tuned", "trainer": {"workers": 2}},
    },
}
UNSEEN = prompts("D", 8, seed="unseen")
OPTING_OUT = {"x-foredraft-learn": "false"}
_seeds = itertools.count()


class App:
    """One of the two applications, as its users and its operator see it."""

    def __init__(self, run, name):
        self.run = run
        self.name = name
        self.directory = run.folder / name
        self.http = httpx.Client(base_url=f"{run.url}/{name}", timeout=120)

    def status(self):
        return Status.model_validate(self.http.get("/foredraft/status").json())

    def learning(self):
        return wait_for(lambda: self.status().learning, what="the registry", pause=0.5)

    def ask(self, texts, headers=None):
        """The replies, each of which must be what the language's rules say."""

        def complete(text):
            request = {"prompt": text, "max_tokens": TOKENS, "temperature": 0}
            response = self.http.post("/v1/completions", json=request, headers=headers)
            assert text + response.json()["choices"][0]["text"] == language.continued(text, TOKENS)
            return response

        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(complete, texts))

    def send_traffic(self, count=16):
        self.ask(prompts("D", count, seed=next(_seeds)))

    def accepted_length(self):
        """Of requests that it has never learnt from."""
        counts = [reply.json()["metrics"]["speculative_decoding"] for reply in self.ask(UNSEEN, OPTING_OUT)]
        return sum(count["mean_acceptance_length"] for count in counts) / len(counts)

    def versions_of_replicas(self):
        status = self.status()
        targets = [getattr(target, "learning", None) for target in status.targets]
        drafters = [getattr(drafter, "version", None) for drafter in status.drafters]
        return {*(target and target.version for target in targets), *drafters}

    def wait_until_all_have(self, version):
        wait_for(lambda: self.versions_of_replicas() == {version}, 180, f"version {version}", pause=0.3)

    def command(self, *words):
        options = ["--address", self.run.ray_address, "--app", self.name]
        command = [BIN / "foredraft", "versions", *options, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    def order(self, *words):
        result = self.command(*words)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def pid_of(self, deployment):
        details = serve.context._get_global_client().get_serve_details()
        replicas = details["applications"][self.name]["deployments"][deployment]["replicas"]
        return next((replica["pid"] for replica in replicas if replica["state"] == "RUNNING"), None)

    def apply(self, **learning):
        """Run `foredraft apply` with these keys of its `learning` changed."""
        folder = self.run.folder / "changed"
        folder.mkdir(exist_ok=True)
        args = APPS[self.name] | {"learning": APPS[self.name]["learning"] | learning}
        port = httpx.URL(self.run.url).port
        return apply(write_config(folder, port, {self.name: args}), self.run.ray_address)

    def stop_training(self):
        """Have no more sampled or trained, so that only a test changes the version."""
        applied = self.apply(tokens_per_second=0, epochs=1e-9, interval_s=1e9)
        assert applied.returncode == 0, applied.stdout + applied.stderr
        wait_for(lambda: self.learning().trainer.activity.startswith("waiting"), 60, "the trainer", pause=0.3)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learning")
    port = free_port()
    with ServeRun(folder, [write_config(folder, port, APPS)], port) as run:
        run.wait_until_ready(*(f"/{name}" for name in APPS))
        with ray.init(run.ray_address, log_to_driver=False):
            yield run
            serve.context._get_global_client().shutdown_cached_handles()
            serve.context._disconnect()


@pytest.fixture(scope="module", params=APPS)
def app(cluster, request):
    """An application that has learnt from its traffic, with what it was like before."""
    app = App(cluster, request.param)
    if app.name == "tuned":
        wait_for(lambda: getattr(app.status().targets[0], "drafter", None), 120, "the drafter", pause=0.5)
    app.length_before = app.accepted_length()
    app.status_before = app.status()

    def has_learnt():
        app.send_traffic()
        learning = app.learning()
        assert not learning.trainer or not learning.trainer.problem
        held_out = learning.versions[-1].held_out
        return held_out is not None and held_out.mean_accepted_length > 2.5

    wait_for(has_learnt, 400, f"{app.name} to learn; see {cluster.folder}", pause=0.5)
    app.stop_training()
    best = app.learning().in_use
    app.wait_until_all_have(best)
    app.good_copy = shutil.copytree(app.directory / f"v{best}", cluster.folder / f"best-of-{app.name}")
    return app


def test_it_learns_from_its_traffic_with_the_same_text_and_the_same_processes(app):
    assert app.length_before == 1 if app.name == "fresh" else 1 < app.length_before < 1.6
    assert app.accepted_length() > 2.2
    status = app.status()
    for replicas in ("targets", "drafters"):
        pids = [[replica.pid for replica in getattr(each, replicas)] for each in (app.status_before, status)]
        assert pids[0] == pids[1]
    assert status.alarms == []


def test_a_request_that_opts_out_is_not_sampled(app):
    assert app.status_before.targets[0].learning.sampled_requests == 0  # of the first `accepted_length`
    assert app.status().targets[0].learning.sampled_requests > 50


def test_the_directory_has_whole_checkpoints_up_to_the_limit(app):
    kept = [version.number for version in app.learning().versions if version.is_kept and version.number]
    assert 1 <= len(kept) <= LEARNING["keep"]
    files = {str(path.relative_to(app.directory)) for path in app.directory.rglob("*") if path.is_file()}
    checkpoints = {f"v{number}/{name}" for number in kept for name in ("config.json", "model.safetensors")}
    assert files == {".lock", "ledger.json", *checkpoints}


def test_apply_refuses_another_drafter_for_the_same_directory(cluster):
    refusal = App(cluster, "fresh").apply(draft_vocab_size=64)
    assert (refusal.returncode, "choose another directory" in refusal.stderr) == (1, True)


def test_the_status_the_metrics_the_trace_and_the_page_name_the_version(app, tmp_path):
    version = app.learning().in_use
    (reply,) = app.ask(UNSEEN[:1])
    spans = read_trace(app.run.folder / "traces", reply.headers["x-trace-id"])
    assert [span.attributes["drafter_version"] for span in spans if span.name == "request"] == [version]
    samples = [line.split() for line in app.http.get("/metrics").text.splitlines() if line[0] != "#"]
    values = {sample[0].partition("{")[0]: float(sample[-1]) for sample in samples}
    assert values["foredraft_drafter_version"] == values["foredraft_learning_version"] == version
    assert values["foredraft_learning_promotions_total"] == len(app.learning().versions) - 1
    assert json.loads(app.order("--json", "--html", tmp_path / "versions.html"))["in_use"] == version
    assert "in use" in (tmp_path / "versions.html").read_text()


def test_a_bad_candidate_is_refused_and_a_forced_one_is_rolled_back(app, tmp_path):
    good = app.learning().in_use
    bad = changed_copy(app.good_copy, tmp_path / "bad", add_noise)
    refusal = app.command("offer", bad)
    assert (refusal.returncode, app.learning().in_use) == (1, good)
    assert "was not promoted: a mean accepted length of 1." in refusal.stderr

    app.order("offer", bad, "--force")
    forced = app.learning().versions[-1].number
    app.wait_until_all_have(forced)
    wait_for(lambda: app.send_traffic() or app.learning().in_use == good, 60, "the rollback")
    assert app.learning().versions[-1].standing == "rolled back"
    app.wait_until_all_have(good)
    assert app.accepted_length() > 2.2


def test_an_operator_pins_a_version_and_unpins_it(app):
    best = app.learning().in_use
    app.order("pin", 0)
    app.wait_until_all_have(0)
    assert app.accepted_length() == pytest.approx(app.length_before, abs=0.05)
    assert f"Version {best} is in use" in app.order("unpin")
    app.wait_until_all_have(best)


def test_replicas_that_start_later_get_the_best_version_that_is_whole(app):
    """The best checkpoint is damaged. The trainer and the registry freeze, and die with a replica."""
    learning = app.learning()
    good = [version.number for version in learning.versions if version.standing == "good" and version.is_kept]
    (app.directory / f"v{learning.in_use}" / "model.safetensors").write_bytes(b"damaged")
    drafting = "Target" if app.name == "fresh" else "Drafter"
    killed = {deployment: app.pid_of(deployment) for deployment in ("Trainer", "Registry", drafting)}
    psutil.Process(killed["Trainer"]).suspend()
    psutil.Process(killed["Registry"]).suspend()
    assert app.accepted_length() > 2.2

    for pid in killed.values():
        psutil.Process(pid).kill()
    for deployment, pid in killed.items():
        wait_for(lambda: app.pid_of(deployment) not in (None, pid), 240, deployment, pause=1)  # noqa: B023
    app.wait_until_all_have(good[-2])
    assert any(f"version {learning.in_use} is damaged" in alarm for alarm in app.status().alarms)

    def has_a_trainer():
        trainer = app.learning().trainer
        return trainer and trainer.activity == "waiting for traffic"

    wait_for(has_a_trainer, 240, "the next trainer", pause=1)
    app.send_traffic()


def test_a_registry_that_finds_its_directory_empty_recovers_the_version_from_a_replica(app, tmp_path):
    if app.learning().in_use == 0:  # the damaged version was the only one
        app.order("offer", app.good_copy, "--force")
    version = app.learning().in_use
    app.wait_until_all_have(version)
    registry = psutil.Process(app.pid_of("Registry"))
    registry.suspend()
    app.directory.rename(tmp_path / "lost")
    registry.kill()
    wait_for(lambda: (app.directory / f"v{version}").exists(), 120, "the version to be recovered", pause=0.5)
    wait_for(lambda: app.learning().versions[-1].origin == "recovered", what="the status", pause=0.5)
    assert app.versions_of_replicas() == {version}
