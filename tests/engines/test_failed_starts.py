"""An engine of several processes that cannot start: what the replica is told, and whether that may pass."""

import pytest

from foredraft import DeployError
from foredraft.engine.causes import Outlook
from foredraft.engine.failures import diagnose

pytestmark = pytest.mark.engine

RAISING = "tests.engines.failing.RaisingWorker"
KILLED = "tests.engines.failing.KilledWorker"
ITS_OWN_ERROR = "ValueError: this rank's weights have the wrong shape"


@pytest.mark.parametrize(
    ("options", "cause", "outlook"),
    [
        ({"data_parallel_size": 2, "worker_cls": RAISING}, ITS_OWN_ERROR, Outlook.LASTING),
        ({"pipeline_parallel_size": 2, "worker_cls": RAISING}, ITS_OWN_ERROR, Outlook.LASTING),
        ({"ranks": 2, "worker_cls": KILLED}, "one of its ranks .* was killed", Outlook.PASSING),
    ],
    ids=["a data-parallel rank raises", "a pipeline's rank raises", "a tensor-parallel rank is killed"],
)
def test_the_replica_learns_the_first_cause(lab, options, cause, outlook):
    with pytest.raises(DeployError, match=f"vLLM could not start: .*{cause}") as raised:
        lab.engine("plain", **options).__enter__()
    assert diagnose(raised.value.__context__).outlook is outlook


def test_data_parallel_engines_share_one_numa_node(lab):
    with lab.engine("plain", data_parallel_size=2) as engine:
        replies = engine.generate(lab.prompts, max_tokens=40, temperature=0)
    assert [reply.token_ids for reply in replies] == lab.expected
