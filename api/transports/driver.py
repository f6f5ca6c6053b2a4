"""The link of a process that runs on one of the cluster's nodes, and so can join it as a Ray driver."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from foredraft.deployments.connecting import CannotJoinError, join_cluster
from foredraft.deployments.messages import Call, Head
from foredraft.deployments.ray_internals import find_cluster_address
from foredraft.errors import TimedOutError, UnavailableError
from foredraft.threads import run_in_thread
from foredraft.transports.endpoint import Endpoint
from foredraft.transports.handles import GatewayHandles

# Ray ends a driver's process once the cluster's head has been out of reach for this many seconds.
_PATIENCE_VARIABLE = "RAY_gcs_rpc_server_reconnect_timeout_s"
_YEAR_SECONDS = 365 * 24 * 3600
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")  # `ray.init` takes each to mean this node's own address
_EXIT_SECONDS = 5  # that an exit may take before the head is probed, and that the head then has to answer

_JOINING = threading.Lock()


@dataclass(frozen=True, slots=True)
class _Membership:
    """What tells one `ray.init` of this process from another."""

    node_id: str
    job_id: str

    @classmethod
    def current(cls) -> "_Membership | None":
        if not ray.is_initialized():
            return None
        context = ray.get_runtime_context()
        return cls(context.get_node_id(), context.get_job_id())


class DriverLink:
    """Serve's handles in this process. Closing it leaves the process joined, as others may rely on that."""

    def __init__(self, address: str, app: str | None) -> None:
        """Join the cluster, unless this process already has. It blocks on the cluster."""
        _join(address)
        self._membership = _Membership.current()
        self.endpoint = _own_node()
        self._handles = GatewayHandles(app)
        self.app = self._handles.app

    @property
    def is_lost(self) -> bool:
        # After `ray.shutdown`, a call on an old handle would start a new cluster.
        return _Membership.current() != self._membership

    def relay(self, call: Call) -> AsyncGenerator[Head | bytes]:
        return self._handles.relay(call)

    async def status(self) -> dict[str, Any]:
        return await self._handles.status()

    async def close(self) -> None:
        pass


def find_head(address: str) -> Endpoint:
    """Return the head of the cluster that a `DriverLink` would use."""
    if ray.is_initialized():
        head = _joined_head()
        if head.is_closed():
            raise UnavailableError(
                f"this process is a driver of the Ray cluster at {head}, which has gone; to reach another, "
                "start a new process or pass a URL or a ray:// address",
                503,
            )
        return head
    found: str | None = address
    if address == "auto":
        try:
            found = find_cluster_address(address)
        except ConnectionError:
            found = None
    if found is None or found == "local":  # Ray would start a new cluster, which has no application
        raise UnavailableError(f"no Ray cluster at {address!r}; start one with `serve run`")
    if found.startswith(("http://", "https://")):
        raise UnavailableError(
            f"RAY_ADDRESS is the URL {found}; pass the address of Ray's head, or the application's URL"
        )
    head = Endpoint.parse(found)
    if head.host in _LOOPBACK_NAMES:
        return Endpoint(ray.util.get_node_ip_address(), head.port)
    return head


def _join(address: str) -> None:
    """Join a cluster, unless the process is in one. A connection that the program made is left alone."""
    with _JOINING:
        if ray.is_initialized():
            return
        try:
            with _outliving_the_cluster():
                join_cluster(address)
        except CannotJoinError as error:
            raise UnavailableError(str(error)) from error
        # It runs before Ray's own exit handler, which was registered earlier.
        atexit.register(run_in_thread, partial(_exit_if_frozen, _joined_head()))


def _exit_if_frozen(head: Endpoint) -> None:
    """End a process that is exiting, if Ray is holding it up to take leave of a head that does not answer.

    Skipping Ray's exit handler would crash the process, and Python does not tell its exit status.
    """
    while True:
        time.sleep(_EXIT_SECONDS)
        try:
            head.require_answer(_EXIT_SECONDS)
        except TimedOutError:
            with contextlib.suppress(OSError, ValueError):
                print(
                    f"Ray's head at {head} does not answer, so this process exits without it.",
                    file=sys.stderr,
                )
                sys.stdout.flush()
            os._exit(1)


def _joined_head() -> Endpoint:
    return Endpoint.parse(ray.get_runtime_context().gcs_address)


def _own_node() -> Endpoint:
    """Return where this process's node listens. A driver can outlive the head's restart, but not its node."""
    node_id = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == node_id)
    return Endpoint(node["NodeManagerAddress"], node["NodeManagerPort"])


@contextlib.contextmanager
def _outliving_the_cluster() -> Iterator[None]:
    """Keep Ray from ending this process when the cluster dies. Ray reads the variable while it joins."""
    if _PATIENCE_VARIABLE in os.environ:
        yield
        return
    os.environ[_PATIENCE_VARIABLE] = str(_YEAR_SECONDS)
    try:
        yield
    finally:
        del os.environ[_PATIENCE_VARIABLE]
