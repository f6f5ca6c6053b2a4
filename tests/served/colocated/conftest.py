"""One cluster, started by `serve run config.yaml`, with an application for each colocated method."""

import openai
import pytest
import ray

import foredraft
from tests.support.models import SMALL_DRAFTER, SMALL_TARGET
from tests.support.serving import ServeRun, free_port, write_config
from tests.support.trace_store import TOKEN, trace_store

ENGINE = {
    "kv_cache_memory_bytes": "256M",
    "max_model_len": 1024,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 8,
}


def application(speculation, **engine_args):
    return {
        "model": SMALL_TARGET,
        "speculation": speculation,
        "target": {"engine_args": ENGINE | engine_args},
    }


APPS = {
    "none": application({"method": "none"}),
    "ngram": application({"method": "ngram", "num_speculative_tokens": 5}, async_scheduling=True),
    "suffix": application({"num_speculative_tokens": 5}),
    # A lookup learns as it serves, so with one the same request would not always have the same counts.
    "draft_model": application(
        {"method": "draft_model", "model": SMALL_DRAFTER, "num_speculative_tokens": 3, "lookup": False}
    ),
}


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    with trace_store(tmp_path_factory.mktemp("store")) as store:
        yield store


def exporting_to(store):
    """The applications and the variables. These send to the store over gRPC, but `suffix` names HTTP."""
    if store is None:
        return APPS, {}
    over_http = {"otlp_endpoint": f"http://127.0.0.1:{store.http_port}", "otlp_protocol": "http/protobuf"}
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{store.grpc_port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer%20{TOKEN}",
    }
    return APPS | {"suffix": APPS["suffix"] | {"tracing": over_http}}, variables


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("served")
    port = free_port()
    apps, variables = exporting_to(store)
    config = write_config(folder, port, apps)
    with ServeRun(folder, [config], port, variables) as run:
        run.wait_until_ready(*(f"/{name}" for name in APPS))
        yield run
        ray.shutdown()


@pytest.fixture
def our_client(cluster):
    """Makes Foredraft's client of an application, which reaches it over Ray."""
    return lambda app: foredraft.Client(cluster.ray_address, app)


@pytest.fixture
def openai_client(cluster):
    """Makes OpenAI's client of an application, which reaches it over HTTP."""
    return lambda app: openai.OpenAI(base_url=f"{cluster.url}/{app}/v1", api_key="unused", max_retries=0)
