"""What the status of an application that learns says of that."""

from foredraft.cluster.status import DrafterStatus, LearningStatus, Status, TargetStatus


def describe_learning(status: Status) -> list[str]:
    """Return a few sentences, or none if it does not learn. Its problems are among the alarms."""
    learning = status.learning
    if learning is None:
        return []
    headline = f"The drafter is at version {learning.in_use}"
    if learning.pinned is not None:
        headline += ", which is pinned"
    elif learning.in_use == 0 and status.drafter_model is None:
        headline += ", and proposes nothing until it has learnt enough"
    lines = [f"{headline}."]

    by_replica = {
        target.id: target.learning.version
        for target in status.targets
        if isinstance(target, TargetStatus) and target.learning is not None
    }
    by_replica |= {
        drafter.id: drafter.version
        for drafter in status.drafters
        if isinstance(drafter, DrafterStatus) and drafter.version is not None
    }
    lines += [f"{id} still has version {has}." for id, has in by_replica.items() if has != learning.in_use]
    return lines + describe_trainer(learning)


def describe_trainer(learning: LearningStatus) -> list[str]:
    trainer = learning.trainer
    if trainer is None:
        return []
    lines = [
        f"The trainer is {trainer.activity}. It has taken {trainer.steps:,} steps, and holds "
        f"{trainer.buffered_requests:,} requests to train on and {trainer.held_out_requests:,} held out."
    ]
    if trainer.last_verdict:
        lines.append(f"Its last candidate was {trainer.last_verdict}.")
    return lines
