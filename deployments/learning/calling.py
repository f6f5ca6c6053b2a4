"""Call the Registry or the Trainer, neither of which any caller may wait for without end."""

import asyncio
from typing import cast

from ray import ObjectRef
from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle, DeploymentResponse

from foredraft.drafters.learning.learner import CheckpointFiles
from foredraft.drafters.learning.messages import Candidate, CheckIn, Ruling, VersionError, VersionName

_CHECK_IN_SECONDS = 5
TRANSFER_SECONDS = 300  # for a drafter's weights


async def call(handle: DeploymentHandle[object], method: str, *arguments: object, seconds: float) -> object:
    """Return the answer of a deployment's one replica. Raises `TimeoutError`, or what that has raised."""
    # Serve's other transport, gRPC, would limit the size of a message.
    by_reference = handle.options(method_name=method, _by_reference=True)
    response = cast(DeploymentResponse[object], by_reference.remote(*arguments))
    try:
        async with asyncio.timeout(seconds):
            return await response
    except RayTaskError as error:
        raise error.cause from None
    except TimeoutError:
        response.cancel()
        raise


class RegistryLink:
    """A replica's way to the Registry."""

    def __init__(self, registry: DeploymentHandle[object]) -> None:
        # `options` connects a handle, which it could not do later while Serve's controller is away.
        self._registry = registry.options()

    async def check_in(self, news: CheckIn) -> Ruling | None:
        return cast(Ruling | None, await call(self._registry, "check_in", news, seconds=_CHECK_IN_SECONDS))

    async def recover(self, name: VersionName, files: CheckpointFiles) -> None:
        await call(self._registry, "recover", name, files, seconds=TRANSFER_SECONDS)

    async def checkpoint(self, name: VersionName) -> CheckpointFiles:
        """Return a version, which Ray brings to each node once. Raises `VersionError`."""
        try:
            answer = await call(self._registry, "checkpoint", name, seconds=TRANSFER_SECONDS)
            (reference,) = cast("list[ObjectRef[CheckpointFiles]]", answer)
            async with asyncio.timeout(TRANSFER_SECONDS):
                files: CheckpointFiles = await reference
        except Exception as error:
            raise _as_version_error(error) from None
        return files

    async def promote(self, candidate: Candidate) -> VersionName:
        """Raises `VersionError`."""
        try:
            return cast(
                VersionName, await call(self._registry, "promote", candidate, seconds=TRANSFER_SECONDS)
            )
        except Exception as error:
            raise _as_version_error(error) from None


def _as_version_error(error: Exception) -> VersionError:
    if isinstance(error, VersionError):
        return error
    return VersionError(f"the registry failed with {type(error).__name__}")
