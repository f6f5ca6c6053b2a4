"""A replica's log file, set up by Serve's own code, through what vLLM and others do to `logging`."""

import asyncio
import logging
import logging.config
from types import SimpleNamespace

import pytest

from foredraft.deployments.log_file import keep_log_file

LIKE_VLLM = {"version": 1, "disable_existing_loggers": False, "loggers": {"a_library": {"level": "WARNING"}}}
LIKE_AN_OPERATORS_FILE = {"version": 1, "loggers": {"a_library": {"level": "INFO"}}}  # disables the others


@pytest.fixture
def log_file(tmp_path, monkeypatch):
    """The file of a logger that Serve has configured, apart from the loggers and handlers of the test run."""
    import ray
    from ray.serve._private.logging_utils import configure_component_logger
    from ray.serve.schema import LoggingConfig

    root = logging.RootLogger(logging.WARNING)
    root.manager = logging.Manager(root)
    monkeypatch.setattr(logging, "root", root)
    monkeypatch.setattr(logging.Logger, "manager", root.manager)
    monkeypatch.setattr(logging, "_handlerList", [])
    stand_in_node = SimpleNamespace(get_logs_dir_path=lambda: str(tmp_path), max_bytes=0, backup_count=0)
    monkeypatch.setattr(ray._private.worker, "_global_node", stand_in_node)
    config = LoggingConfig(logs_dir=str(tmp_path))
    configure_component_logger(component_name="Target", component_id="a", logging_config=config)
    (path,) = tmp_path.iterdir()
    yield path
    for handler in logging.getLogger("ray.serve").handlers:
        getattr(handler, "target", handler).close()


@pytest.mark.parametrize("config", [LIKE_VLLM, LIKE_AN_OPERATORS_FILE])
def test_the_log_goes_on_and_a_new_controller_can_learn_its_path(log_file, config):
    from ray.serve._private.logging_utils import get_component_logger_file_path

    async def replica():
        keep_log_file()
        ours = logging.getLogger("foredraft.deployments.replica")
        for turn in range(3):
            ours.info("ours %d", turn)
            logging.getLogger("ray.serve").info("Serve's %d", turn)
            logging.config.dictConfig(config)
            assert get_component_logger_file_path() == f"/{log_file.name}"
            await asyncio.sleep(0)

    asyncio.run(replica())
    messages = [line.split(" -- ")[-1] for line in log_file.read_text().splitlines()]
    assert messages == ["ours 0", "Serve's 0", "ours 1", "Serve's 1", "ours 2", "Serve's 2"]
