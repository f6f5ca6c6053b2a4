"""An application that `serve run` started is changed while clients stream from its two targets.

The tests share the application and its traffic, and run in this order. Every reply must be whole and right.
"""

import random
import shutil
import time

import psutil
import pytest
import ray

from tests.elastic.app import Elastic
from tests.support.changing import applied, apply, drain, kill_controller
from tests.support.models import TRAINED
from tests.support.raycluster import ray_cluster
from tests.support.serving import (
    ServeRun,
    free_port,
    read_gateway_spans,
    read_trace,
    stored_spans,
    wait_for,
    write_config,
)

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long]

TARGET = TRAINED["eagle3"].target
MI300X = {"labels": {"foredraft/hardware": "mi300x"}}
SMALL = {"kv_cache_memory_bytes": "8M"}


class Service:
    """The application, its config file, and the streams that are sent to it."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.folder = folder
        self.port = free_port()
        self.args = {
            "model": TARGET,
            "hardware": "mi300x",
            "rehearsal": True,
            "placement": "disaggregated",
            "speculation": {"method": "draft_model", "model": TARGET, "num_speculative_tokens": 3},
            "target": {"min_replicas": 2, "engine_args": dict(SMALL)},
            "drafter": {"gpus": 0.5, "deadline_ms": 20_000, "engine_args": SMALL},
            "slo": {"ttft_ms": 600_000, "tpot_ms": 5000},
            "tracing": {"directory": str(folder / "first")},
        }
        self.app = None
        self.streams = []

    def write(self, **changes):
        return write_config(self.folder, self.port, {"llm": self.args | changes})

    def apply(self, *options):
        return applied(self.write(), self.cluster.address, *options)

    def stream(self):
        self.app.stream(random.choice("ABCD"), tokens=60)
        time.sleep(0.3)  # which leaves the replicas that are loading some of the machine

    def engines(self):
        """The processes of each target's engine, by the target's id."""
        targets = self.app.status()["targets"]
        return {
            target["id"]: {process.pid for process in psutil.Process(target["pid"]).children(recursive=True)}
            for target in targets
        }

    def settle(self):
        """Wait until both targets draft with the one drafter. Fails if any stream so far has."""
        self.app.wait_for_pairs(targets=2, drafters=1)
        passes = self.drafter_passes()
        sent = len(self.streams)
        wait_for(lambda: len(self.streams) > sent + 3 or self.raise_any_failure(), 120, "more streams")
        self.raise_any_failure()
        assert self.drafter_passes() > passes

    def drafter_passes(self):
        """The gateway may still list the drafter as recovering, just after a new controller has found it."""
        (drafter,) = wait_for(lambda: self.app.reports("drafters"), what="a running drafter", pause=0.2)
        return drafter["passes"]

    def raise_any_failure(self):
        for stream in list(self.streams):
            if stream.done():
                stream.result()

    def traced_request(self):
        body = {"prompt": "Aab", "max_tokens": 9, "temperature": 0}
        return self.app.http.post("/v1/completions", json=body).raise_for_status().headers["x-trace-id"]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with ray_cluster([{"num_gpus": 3, **MI300X}]) as cluster:
        ray.init(cluster.address, log_to_driver=False)
        service = Service(cluster, tmp_path_factory.mktemp("changes"))
        arguments = [service.write(), "--address", cluster.address]
        with ServeRun(service.folder, arguments, service.port) as run:
            run.wait_until_ready("/llm")
            service.app = Elastic(run)
            service.app.wait_for_pairs(targets=2, drafters=1)
            service.later_node = cluster.add_node(
                num_cpus=2, num_gpus=2, object_store_memory=100 << 20, **MI300X
            )
            with service.app.traffic(service.stream, clients=2) as service.streams:
                yield service
            print(f"{len(service.streams)} streams")


def test_bounds_limits_and_tracing_change_in_place_after_a_node_has_joined(service):
    before = service.engines()
    drafters = service.app.ids("drafters")
    service.args["target"] |= {"max_replicas": 3, "upscale_delay_s": 3600}
    service.args["limits"] = {"max_sequences": 7}
    service.args["tracing"] = {"directory": str(service.folder / "second"), "capture_text": True}
    printed = service.apply()

    assert "in place: target.max_replicas: 2 -> 3" in printed
    assert "restarts" not in printed
    refusal = service.app.http.post("/v1/completions", json={"prompt": "Aab", "n": 8})
    assert "the limit is 7" in refusal.text
    trace_id = service.traced_request()
    spans = read_trace(service.folder / "second", trace_id)
    assert any("outputs" in span.attributes for span in spans)
    assert not stored_spans(service.folder / "first", trace_id)
    assert read_gateway_spans(service.folder / "second", trace_id)

    def policy_hears_the_targets():  # which started in a pool of a fixed size
        reason = service.app.status()["scaling"].get("Target", {}).get("reason", "")
        return reason.startswith("demand is")

    wait_for(policy_hears_the_targets, 60, "the targets' reports", pause=1)
    service.settle()
    assert service.engines() == before
    assert service.app.ids("drafters") == drafters


def test_a_bad_config_stops_nothing(service):
    before = service.engines()
    misspelt = service.args["target"] | {"engine_args": {"max_modl_len": 512}}
    refused = apply(service.write(target=misspelt), service.cluster.address)
    assert refused.returncode == 1
    assert "did you mean 'max_model_len'?" in refused.stderr
    assert service.engines() == before
    assert not service.app.status()["failures"]


def test_a_draft_model_is_replaced_under_the_same_targets(service):
    before = service.engines()
    drafters = service.app.ids("drafters")
    replacement = str(shutil.copytree(TARGET, service.folder / "another-drafter"))
    service.args["speculation"]["model"] = replacement
    printed = service.apply()

    assert "Drafter restarts, a new replica first" in printed
    assert "Target keeps running" in printed
    service.settle()
    assert service.app.ids("drafters").isdisjoint(drafters)
    assert service.app.status()["drafter_model"] == replacement
    assert service.engines() == before


def test_a_change_of_engine_args_rolls_with_a_new_target_first(service):
    before = service.engines()
    drafters = service.app.ids("drafters")
    service.args["target"]["engine_args"]["max_num_seqs"] = 16
    printed = service.apply()

    assert "target.engine_args.max_num_seqs: unset -> 16" in printed
    assert "Target: 0 of 2 up to date, 2 outdated, 1 loading" in printed
    assert "Target: 1 of 2 up to date, 1 outdated, 1 loading" in printed
    service.settle()
    assert service.engines().keys().isdisjoint(before)
    assert service.app.ids("drafters") == drafters


def test_a_draining_node_serves_until_its_targets_have_moved(service):
    def targets_there():
        return [target for target in service.app.status()["targets"] if target["node"] == node]

    node = service.later_node.node_id
    assert targets_there()
    elsewhere = service.engines().keys() - {target["id"] for target in targets_there()}
    drain(node, service.cluster.address)

    def migrating():
        return [target for target in targets_there() if target["state"] == "PENDING_MIGRATION"]

    (first, *_) = wait_for(migrating, 60, "Serve to learn of the drain", pause=0.5)
    assert "rounds" in first  # so it is still asked for its report
    wait_for(lambda: not targets_there(), 400, "the node to empty", pause=1)
    service.settle()
    assert elsewhere <= service.engines().keys()


def test_the_controllers_death_restarts_nothing_and_undoes_nothing(service):
    before = service.engines()
    drafters = service.app.ids("drafters")
    kill_controller()
    service.settle()

    assert service.apply("--dry-run") == "llm: nothing changes.\n"
    assert service.engines() == before
    assert service.app.ids("drafters") == drafters
    assert not service.app.status()["failures"]
