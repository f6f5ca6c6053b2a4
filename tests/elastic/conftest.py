"""One application under `serve run`, with one or two targets and one or two drafters.

The tests share it, and leave its pools at any size. A test that needs a size asks for a fixture below.
"""

import pytest

from tests.elastic.app import ARGS, ENV, NO_GROWTH, NO_SHRINKING, Elastic
from tests.support.serving import ServeRun, free_port, write_config


@pytest.fixture(scope="package")
def elastic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elastic")
    port = free_port()
    config = write_config(folder, port, {"llm": ARGS})
    with ServeRun(folder, [config], port, ENV) as run:
        run.wait_until_ready("/llm")
        app = Elastic(run)
        app.wait_for_pairs(targets=1, drafters=1)
        yield app


@pytest.fixture
def one_pair(elastic):
    """There is one target on one drafter, until the test calls `let_scale`."""
    elastic.configure(NO_GROWTH)
    elastic.shrink_to_one_pair()


@pytest.fixture
def two_pairs(elastic):
    """There are two targets, each on a drafter of its own, until the test calls `let_scale`."""
    elastic.configure(NO_SHRINKING)
    elastic.grow_to_two_pairs()
