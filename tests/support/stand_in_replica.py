"""A Serve replica that starts as a target does, but whose loading is a stand-in that files control."""

import asyncio

import ray

from foredraft.cluster.errors import DeployError
from foredraft.deployments.replica import starting


class StandInReplica:
    """Adds its node to the file `loads`. It fails if a file has that node's name, and else waits for `go`."""

    async def __init__(self, launch, folder):
        node = ray.get_runtime_context().get_node_id()
        async with starting(launch):
            with (folder / "loads").open("a") as loads:
                print(node, file=loads)
            if (folder / node).exists():
                raise DeployError("the weights have the wrong shape")
            while not (folder / "go").exists():  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    def reconfigure(self, settings):
        pass
