"""Foredraft's application with a stand-in for each target, which loads nothing and so starts at once.

It is for finding faults in how changes are handed to Serve. tests/served/test_changes.py has real engines.
"""

from dataclasses import asdict
from pathlib import Path
from unittest import mock

from ray import serve

from foredraft.cluster.config import parse_config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.cluster.policies.capacity import Load
from foredraft.deployments import ray_internals
from foredraft.deployments.messages import TargetLoad
from foredraft.deployments.startup import builder
from foredraft.deployments.startup.nodes import running_cluster


class StandInTarget:
    """It fails to start if its `env` has FAILS, or while the file that FAILS_IF names is there."""

    def __init__(self, launch, drafters=None):
        self.launch = launch.with_settings(ray_internals.starting_user_config())
        self.slo_at_start = self.launch.config.slo
        env = launch.config.target.env
        if "FAILS" in env or ("FAILS_IF" in env and Path(env["FAILS_IF"]).exists()):
            raise DeployError("the stand-in was told to fail")

    def reconfigure(self, settings):
        self.launch = self.launch.with_settings(settings)
        ray_internals.follow_autoscaling_config()

    def load(self):
        replica = serve.get_replica_context().replica_id.unique_id
        return TargetLoad(id=replica, ongoing_requests=0, max_batch=1, speed=None)

    def record_autoscaling_stats(self):
        return asdict(Load())

    def ttft_ms(self):
        """The objective that it started with, and the one that it has now."""
        return self.slo_at_start.ttft_ms, self.launch.config.slo.ttft_ms


def with_stand_ins():
    return mock.patch.multiple(builder, Target=StandInTarget, Drafter=StandInTarget)


def build(args):
    config = parse_config(args)
    nodes = running_cluster()
    with with_stand_ins():
        return builder.bind_app(
            config, deployment_specs(config, nodes), nodes, Path.cwd(), api_key_digest=None
        )
