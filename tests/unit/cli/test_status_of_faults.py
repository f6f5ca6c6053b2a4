"""What `foredraft status` says of targets that have stalled or fallen silent, and of a stale view."""

import json

from foredraft.cli.status.text import print_status
from foredraft.cluster.status import ReplicaStatus, Status
from foredraft.deployments.gateway.status import describe_alarms
from tests.support.released import FIRST_RELEASE


def test_a_stalled_target_a_silent_one_and_a_stale_view_need_attention(capsys):
    status = Status.model_validate(json.loads((FIRST_RELEASE / "status.json").read_text()))
    stalled = status.targets[0].model_copy(update={"id": "one", "stalled": True})
    silent = ReplicaStatus.model_validate(stalled.model_dump() | {"id": "two"})
    targets = [stalled, silent]
    changes = {"ready": False, "targets": targets, "stale": ["The list is old"]}
    print_status(status.model_copy(update=changes | {"alarms": describe_alarms(targets, silent_ids=["two"])}))

    text = " ".join(capsys.readouterr().out.split())
    assert "not ready: no target replica can take a request" in text
    assert "ALARM on target one: its engine has stalled, so it gets no requests. Its requests go to" in text
    assert "ALARM on target two: it has stopped answering the gateway. Its process may be frozen" in text
    assert "STALE: The list is old." in text
    assert "one stalled" in text
