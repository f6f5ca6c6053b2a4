"""The scaling policy that Serve's controller calls, given a stand-in for Serve's context."""

import logging
import math
import threading
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from ray import cloudpickle
from ray.serve.config import AutoscalingPolicy

from foredraft.cluster.config import TargetPool
from foredraft.cluster.policies.capacity import Load
from foredraft.cluster.status import ScalingStatus
from foredraft.deployments import background_store
from foredraft.deployments.autoscaling import ScalingPolicy, pool_report
from foredraft.deployments.background_store import BackgroundWriter
from foredraft.deployments.scaling_memory import KeptMemory, memory_key
from tests.support.serving import wait_for

NOW = 100.0
WANTED = 3


class StandInStore:
    """Takes the place of Ray's key-value store. It answers only while `is_up` is set."""

    def __init__(self):
        self.values = {}
        self.errors = []
        self.is_up = threading.Event()
        self.is_up.set()

    def put(self, key, value):
        assert self.is_up.wait(20)
        if self.errors:
            raise self.errors.pop()
        self.values[key] = value

    def get(self, key):
        assert self.is_up.wait(20)
        return self.values.get(key)

    def decisions(self):
        records = [value for key, value in list(self.values.items()) if key.startswith("foredraft/scaling/")]
        return [ScalingStatus.model_validate_json(record) for record in records]

    def decided_replicas(self):
        return [decision.replicas for decision in self.decisions()]


@pytest.fixture(autouse=True)
def store(monkeypatch):
    store = StandInStore()
    monkeypatch.setattr(background_store, "_writer", BackgroundWriter(store.put, retry_seconds=0.01))
    monkeypatch.setattr(background_store, "store_get", store.get)
    yield store
    store.is_up.set()
    wait_for_the_store()


@pytest.fixture
def log(caplog):
    """What reaches Serve's logger, which passes nothing on to the root."""
    logger = logging.getLogger("ray.serve")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


def store_threads():
    return [thread for thread in threading.enumerate() if thread.name == "foredraft-store"]


def wait_for_the_store():
    background_store.get_soon("the last of the reads").result()
    wait_for(lambda: not store_threads(), pause=0.001)


def stand_in_context(metrics, now=NOW):
    return SimpleNamespace(
        app_name="app",
        deployment_name="Target",
        raw_metrics=metrics,
        current_time=now,
        current_num_replicas=1,
        target_num_replicas=WANTED,
        capacity_adjusted_min_replicas=1,
        capacity_adjusted_max_replicas=9,
    )


def report(age=1, **load):
    """One replica's load, as Serve's time series by metric and by replica."""
    return {
        name: {"replica": [SimpleNamespace(timestamp=NOW - age, value=value)]}
        for name, value in asdict(Load(**load)).items()
    }


def test_a_fresh_report_decides_the_count():
    policy = ScalingPolicy(attainment=0.95)
    assert policy(stand_in_context(report(offered=4))) == (5, {})


def test_a_decision_stands_for_a_second():
    policy = ScalingPolicy(attainment=0.95)
    policy(stand_in_context(report(offered=4)))
    assert policy(stand_in_context(report(offered=20), NOW + 0.5)) == (5, {})
    assert policy(stand_in_context(report(offered=20), NOW + 1)) == (9, {})


@pytest.mark.parametrize(
    "metrics",
    [
        None,
        {},
        7,
        report(age=99, offered=4),
        report(offered=math.nan),
        report(served="x"),
        {"offered": {"replica": []}},
    ],
    ids=["none", "empty", "no mapping", "stale", "nan", "no number", "empty series"],
)
def test_it_holds_on_stale_or_broken_statistics_and_never_raises(metrics):
    policy = ScalingPolicy(attainment=0.95)
    assert policy(stand_in_context(metrics)) == (WANTED, {})


def series(**values):
    """One metric's time series, given each replica's value and its age."""
    return {
        replica: [SimpleNamespace(timestamp=NOW - age, value=value)]
        for replica, (value, age) in values.items()
    }


def test_a_store_that_does_not_answer_holds_up_no_policy_and_one_thread_and_then_gets_the_latest(store):
    pickled = AutoscalingPolicy(policy_function=ScalingPolicy).get_serialized_policy_def()
    store.is_up.clear()
    for offered in range(3, 8):
        policy = cloudpickle.loads(pickled)()  # as Serve's controller makes one at each change of a config
        policy(stand_in_context(report(offered=offered)))
    assert len(store_threads()) == 1
    assert store.values == {}

    store.is_up.set()
    wait_for(lambda: not store_threads())
    assert store.decided_replicas() == [9]


def test_a_write_that_fails_is_logged_and_tried_again(store, log):
    store.errors.append(ConnectionError("the store is away"))
    ScalingPolicy()(stand_in_context(report(offered=4)))
    wait_for(lambda: store.decided_replicas() == [5])
    assert "the store is away" in log.text


def test_a_policy_that_fails_says_so_in_the_log(log):
    ScalingPolicy()(stand_in_context(7))
    assert "The scaling policy failed" in log.text
    assert "AttributeError" in log.text


@pytest.mark.parametrize(("stalled", "replicas"), [((1, 1), WANTED), ((0, 1), 5), ((1, 99), 5)])
def test_a_stalled_replicas_load_is_left_out(stalled, replicas):
    metrics = report(offered=4) | {"stalled": series(replica=stalled)}
    assert ScalingPolicy()(stand_in_context(metrics)) == (replicas, {})


@pytest.mark.parametrize(
    ("argument", "reported", "is_strict"),
    [
        (None, {}, True),  # the default is 0.95
        (None, {"old": (0.99, 5), "new": (0.5, 1)}, False),
        (None, {"old": (0.5, 5), "new": (0.99, 1)}, True),
        (None, {"old": (0.5, 5), "new": (math.nan, 1)}, False),
        (0.99, {"new": (0.5, 1)}, True),
    ],
)
def test_the_attainment_is_the_argument_or_else_the_latest_report(store, argument, reported, is_strict):
    metrics = report(offered=1, finished=10, too_long=2) | {"attainment": series(**reported)}
    ScalingPolicy(argument)(stand_in_context(metrics))
    (decision,) = wait_for(store.decisions)
    assert decision.shortfall == ("prompts" if is_strict else None)


def test_a_replica_of_an_earlier_release_is_heard_without_the_newer_fields():
    metrics = report(offered=4)
    for name in ("too_long", "too_slow", "reach"):
        del metrics[name]
    assert ScalingPolicy()(stand_in_context(metrics)) == (5, {})


@pytest.mark.parametrize(("max_hold_s", "replicas"), [(None, WANTED), (0, 1)])
def test_the_pools_hold_reaches_the_policy_in_the_reports(max_hold_s, replicas):
    settings = pool_report(TargetPool(max_hold_s=max_hold_s), capacity_basis=1)
    metrics = report(offered=0.1, startup_seconds=60)
    metrics |= {name: series(replica=(value, 1)) for name, value in settings.items()}
    assert ScalingPolicy()(stand_in_context(metrics)) == (replicas, {})


def test_the_extra_replica_for_a_stalled_one_is_not_asked_for_once_that_has_gone():
    policy = ScalingPolicy()
    context = stand_in_context({"stalled": series(replica=(1, 1))})
    context.target_num_replicas = 1
    assert policy(context) == (2, {})
    context.current_num_replicas = 0
    context.raw_metrics = {}
    assert policy(context) == (1, {})


MEMORY_KEY = memory_key("app", "Target")
BURSTS_END = 900  # a minute into a lull
BURST_REPLICAS = 8


def context_at(now, offered, basis=1):
    """One replica's report at that time."""
    values = asdict(Load(offered=offered, startup_seconds=120)) | pool_report(TargetPool(), basis)
    metrics = {name: series(replica=(value, NOW - now + 1)) for name, value in values.items()}
    return stand_in_context(metrics, now)


@pytest.fixture
def learnt_bursts(store):
    """A policy has seen a burst of a minute in every three, and has been replaced in a lull."""
    policy = ScalingPolicy()
    for now in range(0, BURSTS_END, 10):
        replicas, _ = policy(context_at(now, offered=BURST_REPLICAS if 60 <= now % 180 < 120 else 0.5))
        wait_for_the_store()
    assert replicas >= BURST_REPLICAS


def replicas_of_the_next_policy(now=BURSTS_END, offered=0.5, basis=1):
    policy = ScalingPolicy()
    policy(context_at(now, offered, basis))
    wait_for_the_store()
    replicas, _ = policy(context_at(now + 1, offered, basis))
    return replicas


@pytest.mark.usefixtures("learnt_bursts")
def test_the_next_policy_still_sizes_for_the_bursts_that_the_last_one_saw():
    assert replicas_of_the_next_policy() >= BURST_REPLICAS


def test_the_next_policy_does_not_wake_an_idle_pool_for_past_bursts():
    policy = ScalingPolicy()
    for now in range(0, 1680, 10):
        is_in_burst = now < 960 and now % 480 >= 360
        replicas, _ = policy(context_at(now, offered=BURST_REPLICAS if is_in_burst else 0))
        wait_for_the_store()
    assert replicas == 1
    assert replicas_of_the_next_policy(now + 10, offered=0) == 1


@pytest.mark.usefixtures("learnt_bursts")
@pytest.mark.parametrize("successor", [{"basis": 2}, {"now": BURSTS_END + 700}], ids=["capacity", "stale"])
def test_the_next_policy_starts_afresh_if_the_history_no_longer_holds(successor):
    assert replicas_of_the_next_policy(**successor) == WANTED


@pytest.mark.usefixtures("learnt_bursts")
def test_a_history_that_is_slow_to_be_read_is_not_overwritten_and_loses_no_later_sample(store):
    earlier = KeptMemory.model_validate_json(store.values[MEMORY_KEY]).samples
    store.is_up.clear()
    policy = ScalingPolicy()
    for now in range(BURSTS_END, BURSTS_END + 30, 10):
        assert policy(context_at(now, offered=0.25)) == (WANTED, {})
    store.is_up.set()
    wait_for_the_store()
    policy(context_at(now + 1, offered=0.25))
    wait_for_the_store()
    samples = KeptMemory.model_validate_json(store.values[MEMORY_KEY]).samples
    assert samples[:-3] == earlier
    assert [sample.demand for sample in samples[-3:]] == [0.25] * 3


def test_a_history_that_cannot_be_read_is_logged_and_replaced(store, log):
    store.values[MEMORY_KEY] = b'{"samples": "of another format"}'
    assert replicas_of_the_next_policy() == WANTED
    assert "starts without its earlier history" in log.text
    wait_for_the_store()
    assert len(KeptMemory.model_validate_json(store.values[MEMORY_KEY]).samples) == 1


def test_a_rolling_change_forgets_the_history_once(store):
    policy = ScalingPolicy()
    for step, bases in enumerate([{1}, {1}, {1}, {1, 2}, {1, 2}, {2}, set(), {2}]):
        context = context_at(10 * step, offered=1)
        context.raw_metrics["capacity_basis"] = series(**{f"on {basis}": (basis, 1) for basis in bases})
        policy(context)
        wait_for_the_store()
    kept = KeptMemory.model_validate_json(store.values[MEMORY_KEY])
    assert (len(kept.samples), kept.bases) == (4, {2})  # from the fourth step, until the last but one
