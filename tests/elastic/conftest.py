"""One application under `serve run`, with one or two targets and one or two drafters."""

import pytest

from tests.elastic.app import ENV, Elastic
from tests.support.serving import ServeRun, free_port, write_config


@pytest.fixture(scope="package")
def elastic(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("elastic"), free_port()
    with ServeRun(folder, [write_config(folder, port, {"llm": Elastic.ARGS})], port, ENV) as run:
        run.wait_until_ready("/llm")
        app = Elastic(run)
        app.wait_for_pairs(1, 1)
        yield app
