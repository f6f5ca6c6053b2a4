"""Learning is added to a running application, on nodes that declare GPUs and compute on the CPU."""

import contextlib
import subprocess

import httpx
import pytest
import ray

from foredraft.cluster.placement.hardware import ACCELERATOR_LABEL
from foredraft.cluster.status import Status
from tests.support import language
from tests.support.changing import applied
from tests.support.learning import prompts
from tests.support.models import TRAINED
from tests.support.raycluster import ray_cluster
from tests.support.serving import BIN, free_port, wait_for, write_config

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long]

EAGLE3 = TRAINED["eagle3"]
NODE = {"num_gpus": 2, "labels": {ACCELERATOR_LABEL: "AMD-Instinct-MI300X-OAM"}}
SERVING = {
    "model": EAGLE3.target,
    "hardware": "mi300x",
    "rehearsal": True,
    "speculation": {"method": "eagle3", "model": EAGLE3.drafter},
    "target": {"min_replicas": 1, "engine_args": {"kv_cache_memory_bytes": "16M", "max_model_len": 256}},
    "tracing": {"directory": None},
}


def test_the_trainers_workers_get_gpus_and_a_target_that_joins_later_gets_the_version(tmp_path):
    port = free_port()
    learning = {
        "directory": str(tmp_path / "drafters"),
        "interval_s": 3,
        "epochs": 30,
        "trainer": {"workers": 2},
    }
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}/llm", timeout=120)

    def status():
        return Status.model_validate(http.get("/foredraft/status").json())

    def has_learnt():
        texts = prompts("D", 32, seed=len(sent))
        sent.extend(texts)
        reply = http.post(
            "/v1/completions", json={"prompt": texts, "max_tokens": 30, "temperature": 0}
        ).json()
        for text, choice in zip(texts, reply["choices"], strict=True):
            assert text + choice["text"] == language.continued(text, 30)
        return getattr(status().learning, "in_use", 0)

    sent = []
    with contextlib.closing(http), ray_cluster([NODE, NODE], num_cpus=0) as cluster:
        ray.init(cluster.address, log_to_driver=False)

        def deploy(**sections):
            return applied(write_config(tmp_path, port, {"llm": SERVING | sections}), cluster.address)

        def order(*words):
            subprocess.run([BIN / "foredraft", "versions", *words, "--address", cluster.address], check=True)

        deploy()
        assert "learning: unset -> on" in deploy(learning=learning)
        version = wait_for(has_learnt, 300, "a first version", pause=1)
        order("pin", str(version))
        assert ray.available_resources()["GPU"] == 1  # of four, with one target and two workers

        deploy(learning=learning, target=SERVING["target"] | {"min_replicas": 2})

        def versions():
            return [getattr(getattr(each, "learning", None), "version", None) for each in status().targets]

        wait_for(lambda: versions() == [version, version], 120, "both targets to have the version", pause=1)
        assert status().alarms == []

        deploy()
        assert status().learning is None
        wait_for(lambda: ray.available_resources().get("GPU") == 3, 60, "the workers' GPUs to be freed")
