import logging
import os

import pytest

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every Ray process on loopback
    "RAY_ADDRESS": "local",  # never join a cluster that the tests did not start
    "TRITON_INTERPRET": "0" if os.environ.get("FOREDRAFT_TEST_GPU") else "1",
}
os.environ.pop("FOREDRAFT_API_KEY", None)
os.environ.pop("VLLM_API_KEY", None)


@pytest.fixture(autouse=True)
def no_check_crashes(caplog, request):
    """A check that crashes only warns, so that it stops no deployment. Here it fails the test."""
    from foredraft.drafters.checkpoints.review import CRASH_NOTICE

    caplog.set_level(logging.WARNING)  # importing vLLM's HTTP app raises the root logger's level to errors
    yield
    crashes = [
        record.getMessage() for record in caplog.get_records("call") if CRASH_NOTICE in record.getMessage()
    ]
    assert not crashes or request.node.get_closest_marker("crashes_a_check"), crashes


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.models import make_tiny_pair

    return make_tiny_pair(tmp_path_factory.mktemp("models"))
