"""Call a gateway through Serve's handles, from a process that is part of the cluster."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Iterator, Mapping
from functools import partial
from typing import Any, cast

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentResponse, DeploymentResponseGenerator

from foredraft.deployments.finding import NoApplicationError, find_application
from foredraft.deployments.messages import Call, Head
from foredraft.deployments.ray_internals import has_ended, plain_handle, serve_controller
from foredraft.errors import UnavailableError
from foredraft.threads import run_in_thread

_OPENING = threading.Lock()  # Serve gives the clients of one process the same handle


class GatewayHandles:
    """The handles of one application's gateway. They are made again if Serve is started anew."""

    def __init__(self, app: str | None) -> None:
        """Find the application, which need not be named if there is only one. It blocks on the cluster."""
        self._renewing = asyncio.Lock()
        self._open(app)

    async def relay(self, call: Call) -> AsyncGenerator[Head | bytes]:
        """Yield the parts of the reply. Leaving early cancels the request."""
        await self._follow_serve()
        with _translating_errors():
            parts = cast("DeploymentResponseGenerator[Head | bytes]", self._relay.remote(call))
            try:
                async for part in parts:
                    yield part
            except BaseException:
                _cancel(parts)
                raise

    async def status(self) -> dict[str, Any]:
        await self._follow_serve()
        with _translating_errors():
            answer = cast("DeploymentResponse[Mapping[str, object]]", self._status.remote())
            return dict(await answer)

    async def _follow_serve(self) -> None:
        """A handle learns of replicas only from the controller that it was made under."""
        async with self._renewing:
            if has_ended(self._controller):
                await asyncio.wrap_future(run_in_thread(partial(self._open, self.app)))

    def _open(self, app: str | None) -> None:
        with _translating_errors():
            try:
                self.app = find_application(app)
            except NoApplicationError as error:
                raise UnavailableError(str(error)) from None
            controller = serve_controller()
            shared = serve.get_app_handle(self.app)
            with _OPENING:
                gateway = plain_handle(shared)
            self._relay = gateway.options(stream=True, method_name="relay")
            self._status = gateway.options(method_name="status")
            self._controller = controller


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
