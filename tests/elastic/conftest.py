"""One application under `serve run`, with one or two targets and one or two drafters.

The tests share it, and leave its pools at any size. A test that needs a size asks for a fixture below.
"""

import pytest

from tests.elastic.app import ARGS, ENV, Elastic, has_pairs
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
    """The test starts with one target on one drafter."""
    elastic.shrink_to_one_pair()


@pytest.fixture
def two_pairs(elastic):
    """The test starts with two targets, each on a drafter of its own, and with no replica due to stop."""

    def has_grown():
        wants_both = elastic.wanted("Target") == 2 and elastic.wanted("Drafter") == 2
        return wants_both and has_pairs(elastic.status(), targets=2, drafters=2)

    elastic.grow_until(has_grown)
