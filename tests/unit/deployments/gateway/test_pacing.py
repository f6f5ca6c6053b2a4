"""The pause between two messages of a stream."""

import contextlib

import pytest

from foredraft.deployments.gateway.pacing import FROM_HAPROXY, OVER_RAY, Pacer, entry_of

PROXY = "proxy 10.0.0.1"


def pause_with(streams, entry, pacer=None, on_cpu=False, messages_per_second=None):
    pacer = pacer or Pacer()
    with contextlib.ExitStack() as held:
        for _ in range(streams):
            held.enter_context(pacer.counting("llm", entry))
        return pacer.pause("llm", entry, on_cpu, messages_per_second)


@pytest.mark.parametrize("entry", [PROXY, OVER_RAY, FROM_HAPROXY])
def test_a_lone_stream_from_a_gpu_never_waits_and_none_waits_over_half_a_second(entry):
    assert pause_with(1, entry) == 0
    assert pause_with(5000, entry) == 0.5


def test_a_proxy_that_feeds_several_gateways_slows_the_streams_of_all():
    pacer = Pacer()
    pacer.note_elsewhere("llm", {PROXY: 30, "proxy 10.0.0.2": 500})
    pacer.note_elsewhere("other", {PROXY: 20})
    assert pause_with(10, PROXY, pacer) == pause_with(60, PROXY)
    pacer.note_elsewhere("llm", {})
    assert pause_with(10, PROXY, pacer) == pause_with(30, PROXY)


def test_a_doors_other_models_count_for_a_gpu_and_not_for_a_cpu():
    pacer = Pacer()
    with pacer.counting("other", PROXY):
        assert pause_with(2, PROXY, pacer) == pause_with(3, PROXY)
        assert pause_with(2, PROXY, pacer, on_cpu=True) == 2 / 8


def test_the_configs_rate_replaces_the_defaults():
    assert pause_with(11, FROM_HAPROXY, on_cpu=True, messages_per_second=100) == 0.1


def test_proxies_are_told_apart_unless_haproxy_takes_their_place(monkeypatch):
    monkeypatch.delenv("RAY_SERVE_ENABLE_HA_PROXY", raising=False)
    assert entry_of(("10.0.0.1", 8000)) != entry_of(("10.0.0.2", 8000))
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", "1")
    assert entry_of(("10.0.0.1", 30000)) == FROM_HAPROXY
