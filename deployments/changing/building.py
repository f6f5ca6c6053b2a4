"""Build a new config's deployments as Serve would, but so that they fit those that are running."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ServeApplicationSchema

from foredraft.cluster.config import Config, DrafterPool
from foredraft.cluster.config.http_options import API_KEY_VARIABLE
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import TRAINER, DeploymentSpec, deployment_specs, trainer_spec
from foredraft.deployments import ray_internals
from foredraft.deployments.changing import versions
from foredraft.deployments.changing.running import RunningApplication, config_of
from foredraft.deployments.changing.versions import VersionedDeployment
from foredraft.deployments.gateway.access import key_digest
from foredraft.deployments.startup.builder import bind_app, check_for_cluster, local_key_digest

Result = TypeVar("Result")


@dataclass(frozen=True)
class WantedApplication:
    """One application as a file asks for it."""

    config: Config
    entry: ServeApplicationSchema  # its name, its route, its runtime environment and its overrides


@dataclass(frozen=True)
class Build:
    """A request's deployments, all under a new version, with what is needed to check them."""

    config: Config
    specs: list[DeploymentSpec]
    deployments: dict[str, VersionedDeployment]
    runtime_env: dict[str, object]
    base: Path

    def check(self, nodes: Sequence[Node], needs_hub: bool) -> None:
        """Run the builder's checks in the application's own environment. Raises `DeployError` to refuse.

        With `needs_hub`, it also refuses a config that cannot be checked because the hub is away.
        """
        check = partial(_check, self.config, self.specs, nodes, self.base, needs_hub)
        refusal = _run_in(self.runtime_env, check)
        if refusal:
            raise DeployError(refusal)


def build(request: WantedApplication, running: RunningApplication | None, nodes: Sequence[Node]) -> Build:
    """Build the deployments, without checking the config. Raises `DeployError` for a bad override."""
    runtime_env = runtime_env_for(request.entry)
    base = _base(runtime_env, running)
    specs = deployment_specs(request.config, nodes)
    if running is not None:
        specs = _continuing(running, request.config, specs)

    app = bind_app(request.config, specs, nodes, base, api_key_digest_for(request.entry, running))
    try:
        deployments = versions.build_deployments(app, request.entry, runtime_env)
    except (TypeError, ValueError, RayServeException) as error:
        raise DeployError(f"Serve refuses {request.entry.name}: {error}") from None
    return Build(request.config, specs, deployments, runtime_env, base)


def _continuing(
    running: RunningApplication, config: Config, specs: list[DeploymentSpec]
) -> list[DeploymentSpec]:
    """Return the specs, changed so that a running pool goes on wherever the config still asks for it.

    `auto` keeps the hardware that it once found, whichever nodes have joined since. A pool keeps its name
    when pools of other hardware come or go, since Serve would take another name for another deployment.
    """
    running_by_name = {spec.name: spec for spec in running.specs}
    running_targets = [spec for spec in running.specs if spec.is_target]
    before = config_of(running.deployments[running_targets[0].name])
    stays_auto = config.hardware == before.hardware == ("auto",)

    continuing: list[DeploymentSpec] = []
    for spec in specs:
        old = running_targets[0] if spec.is_target else running_by_name.get(spec.name)
        if spec.name == TRAINER:
            assert config.learning is not None
            if config.learning.trainer.hardware is None:  # it follows the targets
                spec = trainer_spec(config.learning, continuing[0], nodes=[])
        elif old is not None and _keeps_auto_hardware(spec, old, stays_auto):
            spec = spec.on(old.hardware)
        if spec.is_target:
            names = [target.name for target in running_targets if target.hardware == spec.hardware]
            spec = replace(spec, name=names[0] if names else spec.name)
        continuing.append(spec)
    return continuing


def _keeps_auto_hardware(spec: DeploymentSpec, old: DeploymentSpec, targets_stay_auto: bool) -> bool:
    if not isinstance(spec.pool, DrafterPool) or not isinstance(old.pool, DrafterPool):
        return targets_stay_auto
    if spec.pool.hardware is None:  # the drafters follow the targets
        return targets_stay_auto and old.pool.hardware is None
    return spec.pool.hardware == old.pool.hardware


def runtime_env_for(entry: ServeApplicationSchema) -> dict[str, object]:
    """Return the environment in which Serve's own build task would run."""
    inherited = versions.controller_runtime_env() if ray_internals.is_serve_running() else {}
    runtime_env = {**inherited, **entry.runtime_env}
    variables = _variables(inherited) | _variables(entry.runtime_env)
    if variables:
        runtime_env["env_vars"] = variables
    return runtime_env


def _variables(runtime_env: Mapping[str, object]) -> dict[str, str]:
    variables = runtime_env.get("env_vars")
    return dict(variables) if isinstance(variables, Mapping) else {}


def _base(runtime_env: dict[str, object], running: RunningApplication | None) -> Path:
    """Return what the config's relative paths are relative to, which a running application keeps."""
    if "working_dir" in runtime_env:
        return _run_in(runtime_env, _working_directory)
    return Path.cwd() if running is None else running.base


def api_key_digest_for(entry: ServeApplicationSchema, running: RunningApplication | None) -> bytes | None:
    """Return the digest that the gateway is built with. A shell without the key must not open the API."""
    key = _variables(entry.runtime_env).get(API_KEY_VARIABLE)
    if key:
        return key_digest(key)
    return local_key_digest() if running is None else running.api_key_digest


def _run_in(runtime_env: dict[str, object], function: Callable[[], Result]) -> Result:
    """Run a function as a task in this environment. Raises `DeployError` if there can be no such one."""

    def run() -> Result:
        return function()

    try:
        task = ray.remote(run).options(num_cpus=0, max_retries=0, runtime_env=runtime_env).remote()
    except (TypeError, ValueError) as error:
        raise DeployError(f"Ray refuses the application's runtime_env: {error}") from None
    try:
        return ray.get(task)
    except RayTaskError:
        raise
    except RayError as error:
        raise DeployError(f"the checks could not run in the application's runtime_env: {error}") from None


def _working_directory() -> Path:
    return Path.cwd()


def _check(
    config: Config, specs: list[DeploymentSpec], nodes: Sequence[Node], base: Path, needs_hub: bool
) -> str | None:
    """Return why the config is refused, if it is."""
    try:
        check_for_cluster(config, specs, nodes, base, needs_hub)
    except DeployError as error:
        return error.message
    return None
