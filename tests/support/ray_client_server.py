"""A Ray Client server on loopback, for a cluster that `serve run` has started without one."""

import contextlib
import os
import socket
import subprocess
import sys

import psutil

from tests.support.serving import free_port, wait_for

# Runs Ray's server so that the first processes that it forks end at once, as gRPC makes some of them do.
_SERVER = """
import os, runpy
forks = []
os.register_at_fork(before=lambda: forks.append(1), after_in_child=lambda: len(forks) > {lost} or os._exit(1))
runpy.run_module("ray.util.client.server", run_name="__main__", alter_sys=True)
"""


def _raylet_option(run, name):
    (raylet,) = (child for child in psutil.Process(run.process.pid).children() if child.name() == "raylet")
    return next(word.partition("=")[2] for word in raylet.cmdline() if word.startswith(f"--{name}="))


def _agent_port(run):
    """Ray lets the agent that prepares runtime environments choose its own port."""
    for process in psutil.Process(run.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline()[:3])
            if "RuntimeEnvAgent" in title or "runtime_env/agent" in title:
                return next(each.laddr.port for each in process.net_connections() if each.status == "LISTEN")
    raise AssertionError("the cluster has no runtime environment agent")


class RayClientServer:
    """The same server that `ray start --head` runs. It loses its first `lost_forks` forks, and no others."""

    def __init__(self, run, port=None, lost_forks=0):
        self.port = port or free_port()
        self.address = f"ray://127.0.0.1:{self.port}"
        command = [
            sys.executable,
            "-c",
            _SERVER.format(lost=lost_forks),
            f"--address={run.ray_address}",
            "--host=127.0.0.1",
            f"--port={self.port}",
            f"--runtime-env-agent-address=http://127.0.0.1:{_agent_port(run)}",
            f"--node-id={_raylet_option(run, 'node_id')}",
        ]
        env = os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "0"}
        with (run.folder / f"ray_client_server_{self.port}.log").open("w") as log:
            self.process = psutil.Popen(
                command, env=env, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
            )

    def __enter__(self):
        wait_for(self._is_listening, 60, "the Ray Client server")
        return self

    def __exit__(self, *details):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def processes(self):
        """The server, and the one that it has started for each client."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
