"""Joining several replicas' metrics, read back with Prometheus's own parser."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.parser import text_string_to_metric_families

from foredraft.deployments.exposition import expose, join

AWKWARD = 'a "model"\n# HELP forged 1\\'


def replica(name, tokens):
    registry = CollectorRegistry()
    Counter("vllm:tokens", f"Of {name}.", ["model_name"], registry=registry).labels(AWKWARD).inc(tokens)
    Histogram("vllm:wait", "", buckets=[1], registry=registry).observe(0.5)
    Gauge("never_set", "", ["label"], registry=registry)
    return expose(name, registry.collect(), {"replica": name})


def test_each_family_comes_once_with_every_replicas_samples_and_their_text_intact():
    tokens, wait, never_set = text_string_to_metric_families(join([replica("a", 3), replica("b", 4)]))
    assert [(sample.name, sample.labels, sample.value) for sample in tokens.samples] == [
        ("vllm:tokens_total", {"model_name": AWKWARD, "replica": "a"}, 3),
        ("vllm:tokens_total", {"model_name": AWKWARD, "replica": "b"}, 4),
    ]
    assert (wait.type, len(wait.samples)) == ("histogram", 2 * 4)
    assert never_set.samples == []
