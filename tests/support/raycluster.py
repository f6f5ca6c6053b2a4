"""A Ray cluster of real processes on this machine, whose nodes may declare GPUs that they do not have."""

import contextlib

import psutil
import ray
from ray import serve
from ray.cluster_utils import Cluster

from tests.support.serving import free_port


@contextlib.contextmanager
def ray_cluster(nodes, **head_options):
    head = {
        "num_cpus": 2,
        "include_dashboard": True,
        "dashboard_port": free_port(),
        "object_store_memory": 200 << 20,
        **head_options,
    }
    others = set(psutil.Process().children(recursive=True))
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        for node in nodes:
            cluster.add_node(num_cpus=2, object_store_memory=100 << 20, **node)
        yield cluster
    finally:
        started = set(psutil.Process().children(recursive=True)) - others
        if serve.context._global_client is not None:  # or its handles would report to the next cluster
            serve.context._global_client.shutdown_cached_handles()
            serve.context._disconnect()
        ray.shutdown()
        cluster.shutdown()
        for process in started:  # stopping a raylet does not drain its replicas
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
