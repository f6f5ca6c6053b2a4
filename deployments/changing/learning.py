"""The changes to `learning` that would show their harm only once the targets had restarted."""

from collections.abc import Sequence

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import REGISTRY, TRAINER
from foredraft.cluster.placement.seating import place
from foredraft.deployments.changing.building import Build
from foredraft.deployments.changing.running import RunningApplication, config_of
from foredraft.drafters.learning.messages import basis_of


def require_safe_learning(running: RunningApplication, built: Build, nodes: Sequence[Node]) -> None:
    """Raise `DeployError` if the trainer would take a serving replica's GPU, or the directory be refused."""
    learning = built.config.learning
    if learning is None:
        return
    gpus_before = sum(spec.gpus for spec in running.specs if spec.name == TRAINER)
    gpus_after = sum(spec.gpus for spec in built.specs if spec.name == TRAINER)
    serving = [spec for spec in built.specs if not spec.is_for_learning]
    problems = [problem for problem in place(built.specs, nodes).problems if not problem.startswith(TRAINER)]
    if gpus_after > gpus_before and problems and not place(serving, nodes).problems:
        raise DeployError(f"learning: the trainer would take a GPU that serving needs. {problems[0]}")

    if REGISTRY not in running.deployments:
        return
    before = config_of(running.deployments[REGISTRY])
    assert before.learning is not None
    if before.learning.directory == learning.directory and basis_of(before) != basis_of(built.config):
        raise DeployError(
            f"learning.directory: the versions in {learning.directory} are for {basis_of(before)}, and this "
            f"config is for {basis_of(built.config)}; choose another directory"
        )
