"""An operator's orders to an application that learns, from outside its replicas."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.pools import REGISTRY, TRAINER
from foredraft.deployments import ray_internals
from foredraft.deployments.changing.running import read_instance
from foredraft.deployments.connecting import join_cluster
from foredraft.deployments.gateway.serve_details import ApplicationDetails
from foredraft.deployments.learning.calling import TRANSFER_SECONDS, call
from foredraft.drafters.learning.coach import Judgement
from foredraft.drafters.learning.learner import CheckpointFiles
from foredraft.drafters.learning.messages import VersionError

_ORDER_SECONDS = 60
_JUDGING_SECONDS = 600


def order_registry(address: str, app: str | None, method: str, *arguments: object) -> int:
    """Have the registry pin or roll back, and return the version then in use. Raises `DeployError`."""
    with _joined(address):
        return cast(int, _call(_choose(app), REGISTRY, method, arguments, _ORDER_SECONDS))


def offer_checkpoint(address: str, app: str | None, files: CheckpointFiles, is_forced: bool) -> Judgement:
    """Have the trainer judge a checkpoint. Raises `DeployError`."""
    with _joined(address):
        seconds = TRANSFER_SECONDS + _JUDGING_SECONDS
        return cast(Judgement, _call(_choose(app), TRAINER, "offer", (files, is_forced), seconds))


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        connection = join_cluster(address)
    except ConnectionError:
        raise DeployError(f"no Ray cluster at {address!r}") from None
    with connection:
        yield


def _choose(app: str | None) -> str:
    """Return the name of the application that is meant, which must be one that learns."""
    running = read_instance().applications if ray_internals.is_serve_running() else {}
    details = {name: ApplicationDetails.model_validate(given) for name, given in running.items()}
    learning = [name for name in details if REGISTRY in details[name].deployments]
    if not learning:
        raise DeployError("no running application learns; add `learning` to its config")
    if app in learning or (app is None and len(learning) == 1):
        return app or learning[0]
    raise DeployError(f"choose an application that learns with --app, one of {', '.join(learning)}")


def _call(app: str, deployment: str, method: str, arguments: tuple[object, ...], seconds: float) -> object:
    if (
        not ApplicationDetails.model_validate(read_instance().applications[app])
        .deployment(deployment)
        .running
    ):
        raise DeployError(f"the {deployment} of {app} is not running; `foredraft status` says why")
    try:
        handle = serve.get_deployment_handle(deployment, app)
        return asyncio.run(call(handle, method, *arguments, seconds=seconds))
    except VersionError as error:
        raise DeployError(str(error)) from None
    except (TimeoutError, RayError, RayServeException) as error:
        cause = type(error).__name__
        raise DeployError(
            f"the {deployment} of {app} did not answer ({cause}); see `foredraft versions`"
        ) from None
