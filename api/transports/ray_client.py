"""A connection over `ray://` that is no business of the rest of the process.

`ray.init("ray://...")` redirects all of Ray's functions in the process, retries for minutes, and cannot be
used beside a driver's connection. So this module, alone, uses Ray Client's private classes. It relies on:

- `ray.util.client.ray` sending each thread's calls to the context that the thread has set, whether or not
  the process is in client mode.
- A context being connected once it holds a `Worker` whose `_server_init` has run.
- A `Worker` keeping its address in `_conn_str`.

`tests/served/colocated/test_client.py` fails if an upgrade of Ray changes any of these.
"""

import logging
from typing import Any

from ray.job_config import JobConfig
from ray.util.client import _ClientContext
from ray.util.client import ray as ray_client

from foredraft.errors import UnavailableError
from foredraft.threads import run_in_thread
from foredraft.transports.endpoint import Endpoint

_SERVER_OPTIONS = {"log_to_driver": False, "logging_level": logging.ERROR, "_skip_env_hook": True}

# Ray's server forks a process for each connection, while gRPC's threads run. As many as one in four of those
# processes die at once: https://github.com/ray-project/ray/issues/63202
_MOST_TRIES = 10


class RayClientConnection:
    """One connection to a Ray Client server. Its methods block, and each thread must `attach` first."""

    def __init__(self, context: _ClientContext, endpoint: Endpoint, is_borrowed: bool) -> None:
        self.endpoint = endpoint
        self._context = context
        self._is_borrowed = is_borrowed

    @classmethod
    def of_program(cls) -> "RayClientConnection | None":
        """Return the connection that the program has made with `ray.init`, if the calling thread has one."""
        context = ray_client.get_context()
        if context.client_worker is None:
            return None
        return cls(context, Endpoint.parse(context.client_worker._conn_str), is_borrowed=True)

    @classmethod
    def open(cls, endpoint: Endpoint) -> "RayClientConnection":
        """Make a new connection, and attach the calling thread to it."""
        for _ in range(_MOST_TRIES):
            try:
                return cls._try_to_open(endpoint)
            except ConnectionAbortedError as error:
                refusal = str(error)
        cause = refusal.strip().splitlines()[-1]  # of the server's traceback
        raise UnavailableError(
            f"the server at ray://{endpoint} could not start its process for this client "
            f"in {_MOST_TRIES} tries: {cause}"
        )

    @classmethod
    def _try_to_open(cls, endpoint: Endpoint) -> "RayClientConnection":
        from ray.util.client.worker import Worker  # importing it earlier would be circular within Ray

        context = _ClientContext()
        connection = cls(context, endpoint, is_borrowed=False)
        connection.attach()
        worker = Worker(str(endpoint), connection_retries=1)
        context.client_worker = worker
        context.api.worker = worker
        try:
            worker._server_init(JobConfig(), _SERVER_OPTIONS)
            context._check_versions(worker.connection_info(), ignore_version=False)
        except Exception:
            # The server holds a failed connection open for 30 s, and disconnecting waits for that.
            run_in_thread(context.disconnect)
            raise
        return connection

    @property
    def is_connected(self) -> bool:
        return self._context.is_connected()

    def attach(self) -> None:
        """Send the calling thread's calls through this connection. The thread must be one of our own."""
        ray_client.set_context(self._context)

    def start_actor(self, actor_class: type, resources: dict[str, float]) -> Any:
        """Return the handle of a new actor, which has the class's methods and ends with the connection."""
        return ray_client.remote(num_cpus=0, resources=resources)(actor_class).remote()

    def get(self, reference: object) -> Any:
        return ray_client.get(reference)

    def close(self, actor: object | None) -> None:
        """End the actor. The connection ends too, unless it is the program's."""
        if not self._is_borrowed:
            self._context.disconnect()
        elif actor is not None and self.is_connected:
            ray_client.kill(actor)
