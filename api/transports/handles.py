"""Call a gateway through Serve's handles, from a process that is part of the cluster."""

import contextlib
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any, cast

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentResponse, DeploymentResponseGenerator

from foredraft.deployments.finding import NoApplicationError, find_application
from foredraft.deployments.messages import Call, Head
from foredraft.errors import UnavailableError


class GatewayHandles:
    """The handles of one application's gateway."""

    def __init__(self, app: str | None) -> None:
        """Find the application, which need not be named if there is only one. It blocks on the cluster."""
        with _translating_errors():
            try:
                self.app = find_application(app)
            except NoApplicationError as error:
                raise UnavailableError(str(error)) from None
            gateway = serve.get_app_handle(self.app)
            self._relay = gateway.options(stream=True, method_name="relay")
            self._status = gateway.options(method_name="status")

    async def relay(self, call: Call) -> AsyncGenerator[Head | bytes]:
        """Yield the parts of the reply. Leaving early cancels the request."""
        with _translating_errors():
            parts = cast("DeploymentResponseGenerator[Head | bytes]", self._relay.remote(call))
            try:
                async for part in parts:
                    yield part
            except BaseException:
                _cancel(parts)
                raise

    async def status(self) -> dict[str, Any]:
        with _translating_errors():
            answer = cast("DeploymentResponse[Mapping[str, object]]", self._status.remote())
            return dict(await answer)


def _cancel(parts: DeploymentResponseGenerator[Head | bytes]) -> None:
    # Serve raises the request's own error again if it never reached a replica.
    with contextlib.suppress(RayError, RayServeException):
        parts.cancel()


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    """Raise Ray's and Serve's errors as `UnavailableError`."""
    try:
        yield
    except (RayError, RayServeException) as error:
        raise UnavailableError(f"the gateway did not answer: {error}", 503) from error
