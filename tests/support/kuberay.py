"""The objects of infra/rayservice.yaml, and what Ray's autoscaler decides for them.

The decision is made by Ray's own code. Only the Kubernetes API, which would act on it, is missing.
"""

from collections import Counter

import yaml

from tests.support.source import ROOT

MANIFEST = ROOT / "infra/rayservice.yaml"
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all(MANIFEST.read_bytes())}
SERVICE = OBJECTS["RayService"]["spec"]
CLUSTER = SERVICE["rayClusterConfig"]
GROUPS = {group["groupName"]: group for group in CLUSTER["workerGroupSpecs"]}
ARGUMENTS = yaml.safe_load(SERVICE["serveConfigV2"])["applications"][0]["args"]


def waiting_requests(address):
    """What a live cluster tells its autoscaler that it has no room for."""
    from ray._raylet import GcsClient
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    return list(get_cluster_resource_state(GcsClient(address)).pending_resource_requests)


def pods_to_add(requests):
    """How many pods of each group the autoscaler would add for these requests, if no other has room."""
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest

    resource = {"metadata": {"name": "foredraft", "namespace": "default"}, "spec": CLUSTER}
    config = AutoscalingConfig(_derive_autoscaling_config_from_ray_cr(resource))
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=config.get_node_type_configs(),
        max_num_nodes=config.get_max_num_nodes(),
        resource_requests=requests,
    )
    pods = Counter()
    for launch in ResourceDemandScheduler().schedule(request).to_launch:
        pods[launch.instance_type] += launch.count
    return pods
