"""A config from the first release's `serve build`, which names our router and our policy, still serves."""

import httpx
import pytest
import yaml

from tests.support.released import FIRST_RELEASE
from tests.support.serving import ServeRun, free_port, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long]


def test_a_built_config_serves_drafts_and_scales(tmp_path, tiny):
    """Only its address and its models are changed, to loopback and to tiny ones."""
    program = (FIRST_RELEASE / "mine.py").read_text()
    program = program.replace("HuggingFaceTB/SmolLM2-360M-Instruct", tiny.target)
    program = program.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny.drafter)
    (tmp_path / "mine.py").write_text(program)
    port = free_port()
    config = yaml.safe_load((FIRST_RELEASE / "built-scaling.yaml").read_bytes())
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    (tmp_path / "built.yaml").write_text(yaml.safe_dump(config))

    with ServeRun(tmp_path, ["built.yaml"], port) as run:
        run.wait_until_ready()

        def status():
            return httpx.get(f"{run.url}/foredraft/status", timeout=15).json()

        wait_for(lambda: status()["targets"][0].get("drafter"), what="the target to find its drafter")
        request = {"prompt": "Once", "max_tokens": 24, "temperature": 0}
        reply = httpx.post(f"{run.url}/v1/completions", json=request, timeout=60).json()
        assert reply["usage"]["completion_tokens"] == 24
        assert reply["metrics"]["speculative_decoding"]["num_draft_tokens"] > 0
        decisions = wait_for(lambda: status()["scaling"], what="the scaling policy's first decision")
        assert "failed" not in decisions["Target"]["reason"]
