"""Read a live status, in which a running replica may lack its own report.

That happens while it takes over two seconds to answer, and for a moment after it was killed or told to stop.
"""

from tests.support.serving import wait_for


def has_answered(replica):
    """Whether a status has a target's or a drafter's own report."""
    return "ongoing_requests" in replica or "requests" in replica


def answered_status(read_status):
    """The first status from `read_status` that has the report of every running replica."""

    def status_with_reports():
        status = read_status()
        replicas = status["targets"] + status.get("drafters", [])
        running = [replica for replica in replicas if replica["state"] == "RUNNING"]
        return status if all(map(has_answered, running)) else None

    return wait_for(status_with_reports, what="every running replica's report", pause=0.2)
