"""A live pool of tiny targets follows the replica counts that the simulator gives for the same requests.

Each step of a target also sleeps, so that three of them are three times as fast as one on a small machine.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import numpy as np
import pytest

from foredraft.cli.inputs.status import parse_status
from foredraft.cli.size.sources import from_status
from foredraft.cluster.config import parse_config
from foredraft.cluster.simulation.fleet import TICK_SECONDS, Scenario, simulate_fleet
from foredraft.cluster.simulation.traffic import Arrivals, as_requests
from tests.elastic.app import EASY_TOPIC, ENV, TOKENS, Elastic
from tests.support.models import TRAINED
from tests.support.serving import ServeRun, free_port, wait_for, write_config
from tests.support.source import ROOT
from tests.support.statuses import answered_status

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long]

MAX_BATCH = 4
ARGS = {
    "model": TRAINED["dflash"].target,
    "speculation": {"model": TRAINED["dflash"].drafter, "num_speculative_tokens": 4, "lookup": False},
    "target": {
        "max_replicas": 4,
        "upscale_delay_s": 4,
        "downscale_delay_s": 20,
        "max_hold_s": 60,
        "engine_args": {
            "kv_cache_memory_bytes": "8M",
            "max_num_seqs": MAX_BATCH,
            "worker_cls": "tests.engines.slow.SleepyWorker",
        },
    },
    "slo": {"ttft_ms": 10_000, "tpot_ms": 200},
    "tracing": {"directory": None},
}
# The demand, in replicas, at these seconds and in a straight line between them.
SECONDS = (0, 90, 270, 390, 480, 690)
DEMAND = (0.4, 0.4, 2.1, 2.1, 0.3, 0.3)


def arrival_times(capacity):
    seconds = np.arange(SECONDS[-1])
    requests_so_far = np.cumsum(capacity * np.interp(seconds, SECONDS, DEMAND))
    return np.interp(np.arange(1, requests_so_far[-1]), requests_so_far, seconds)


def watch(app, times):
    """Send a request at each time. Returns the replicas at each tick, and the seconds that starts took."""
    counts = []
    seen_at = {}
    startups = {}
    with ThreadPoolExecutor(256) as pool:
        began = time.monotonic()

        def send_all():
            sent = []
            for due in times:
                time.sleep(max(began + due - time.monotonic(), 0))
                sent.append(pool.submit(app.complete, EASY_TOPIC))
            return [request.result() for request in sent]

        sending = pool.submit(send_all)
        for now in range(TICK_SECONDS, SECONDS[-1], TICK_SECONDS):
            time.sleep(max(began + now - time.monotonic(), 0))
            targets = app.status()["targets"]
            counts.append(len(targets))
            for target in targets:
                if target["state"] == "STARTING":
                    startups[target["id"]] = now + TICK_SECONDS - seen_at.setdefault(target["id"], now)
        sending.result()
    return counts, list(startups.values())


def simulate(status, times, startup_seconds):
    config = parse_config(ARGS)
    _, drafting = from_status(parse_status(status), config, "the status")
    costs, acceptance = drafting.workloads[0].costs(MAX_BATCH)
    scenario = Scenario(
        costs=costs,
        workloads=(acceptance, acceptance),
        slo=config.slo,
        first_replicas=1,
        max_replicas=config.target.max_replicas,
        gpus=1,
        startup_seconds=startup_seconds,
        upscale_delay=config.target.upscale_delay_s,
        downscale_delay=config.target.downscale_delay_s,
        noise=0.05,
        seed=0,
        max_hold=config.target.max_hold_s,
    )
    arrivals = Arrivals(times, np.full(len(times), 6.0), np.full(len(times), float(TOKENS)))
    requests = as_requests(arrivals, scenario.workloads, 0, np.random.default_rng(0))
    return [sample.replicas for sample in simulate_fleet(scenario, requests).timeline]


def test_a_live_pool_follows_the_simulated_replica_counts(tmp_path):
    port = free_port()
    config = write_config(tmp_path, port, {"llm": ARGS})
    with ServeRun(tmp_path, [config], port, ENV | {"PYTHONPATH": str(ROOT)}) as run:
        run.wait_until_ready("/llm")
        app = Elastic(run)
        for clients in (1, 2, 3):  # which is too little for a second replica
            with ThreadPoolExecutor(clients) as pool:
                list(pool.map(app.complete, [EASY_TOPIC] * clients))
            time.sleep(5)
        wait_for(lambda: len(app.ids("targets")) == 1 and app.wanted("Target") == 1, 300, pause=1)
        calibrated = answered_status(app.status)
        times = arrival_times(calibrated["targets"][0]["capacity"]["tokens_per_second"] / TOKENS)
        live, startups = watch(app, times)
        measured = answered_status(app.status)

    simulated = simulate(measured, times, fmean(startups))
    pairs = list(zip(live, simulated, strict=False))
    difference = fmean(abs(one - other) for one, other in pairs)
    same = fmean(one == other for one, other in pairs)
    print(f"\n{len(times)} requests; starts took {startups} s")
    print("live     ", "".join(map(str, live[::5])))
    print("simulated", "".join(map(str, simulated[::5])))
    print(f"equal for {same:.0%} of the time; means {fmean(live):.2f} and {fmean(simulated):.2f}")
    assert max(live) >= 3
    assert live[-1] == simulated[-1] == 1
    assert difference <= 0.4
    assert fmean(live) == pytest.approx(fmean(simulated), rel=0.15)
