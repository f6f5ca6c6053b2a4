"""Rewrite an application's entry in a Serve config, so that Serve changes its live settings in place.

Serve restarts every replica of an application when its `args` change, or the list of its scaling policies.
It reconfigures them when a deployment's `user_config` or bounds change. So the live settings move out of
`args` into those overrides, and every pool names its policy, even one of a fixed size.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foredraft.cluster.config import Config, Pool
from foredraft.cluster.config.live import (
    NAMED_IN_USER_CONFIG,
    Settings,
    has_replaceable_drafter,
    live_settings,
)
from foredraft.cluster.placement.gateways import GatewayBounds, application_bounds
from foredraft.cluster.placement.pools import DeploymentSpec, deployment_specs
from foredraft.deployments.changing.differences import concerns_only_the_drafter
from foredraft.deployments.messages import GATEWAY
from foredraft.deployments.startup.serve_options import (
    GATEWAY_SURGE_PERCENT,
    autoscaling,
    gateway_actor_options,
    gateway_autoscaling,
)

Entry = dict[str, Any]  # one of a Serve config's `applications`, or of an application's `deployments`


def printed_entry(entry: Entry, config: Config) -> Entry:
    """Return the entry for this config. The overrides that it has already are kept, but for our own."""
    settings = _settings(config)
    specs = deployment_specs(config, nodes=[])
    bounds = _gateway_bounds(config, specs)
    ours: dict[str, Entry] = {
        GATEWAY: {
            "user_config": settings,
            "autoscaling_config": gateway_autoscaling(config.gateway, bounds).model_dump(exclude_unset=True),
            "graceful_shutdown_timeout_s": config.limits.drain_s,
        }
    }
    for spec in specs:
        ours[spec.name] = _pool_overrides(spec, config, settings)

    overrides = {given["name"]: dict(given) for given in entry.get("deployments") or []}
    for name, options in ours.items():
        override = overrides.setdefault(name, {"name": name})
        if "num_replicas" in override:
            options.pop("autoscaling_config", None)
        override.update(options)
    overrides[GATEWAY].setdefault("max_surge_percent", GATEWAY_SURGE_PERCENT)
    if bounds.most > 1:  # the builder sees no bounds in `args`, and so would keep the gateways on the head
        overrides[GATEWAY].setdefault("ray_actor_options", gateway_actor_options(bounds))
    printed = {"import_path": "foredraft:build", "args": _args(config, settings)}
    return entry | printed | {"deployments": list(overrides.values())}


def _gateway_bounds(config: Config, specs: list[DeploymentSpec]) -> GatewayBounds:
    """The cluster is not known here, so `hardware: auto` is taken to find GPUs."""
    if config.hardware == ("auto",):
        specs = [replace(spec, gpus=spec.pool.ranks) for spec in specs]
    return application_bounds(config.gateway, specs, nodes=[])


def _settings(config: Config) -> Settings:
    """Return the live settings, and with them all that only a replaceable drafter loads."""
    settings = live_settings(config)
    if has_replaceable_drafter(config):
        values = config.model_dump(mode="json")
        speculation = values["speculation"].items()
        settings["speculation"] = {key: value for key, value in speculation if concerns_only_the_drafter(key)}
        settings["drafter"] |= {key: values["drafter"][key] for key in ("engine_args", "env")}
    return settings


def _args(config: Config, settings: Settings) -> dict[str, object]:
    """Return the rest of the config. A preset is written out, so that a later release cannot change it."""
    values = config.model_dump(mode="json")
    args: dict[str, object] = {key: values[key] for key in ("model", "hardware", "placement", "rehearsal")}
    given_by_section: dict[str, Mapping[str, object]] = {
        "speculation": config.speculation.model_dump(mode="json", exclude_none=True),
        "target": config.target.model_dump(mode="json", exclude_defaults=True),
        "drafter": config.drafter.model_dump(mode="json", exclude_defaults=True),
    }
    if config.learning is not None:
        given_by_section["learning"] = config.learning.model_dump(mode="json", exclude_defaults=True)
    for name, given in given_by_section.items():
        section = {key: value for key, value in given.items() if key not in settings.get(name, {})}
        if name == "speculation" and has_replaceable_drafter(config):
            section["model"] = NAMED_IN_USER_CONFIG
        if section:
            args[name] = section
    return args


def _pool_overrides(spec: DeploymentSpec, config: Config, settings: Settings) -> Entry:
    overrides: Entry = {"user_config": settings, "autoscaling_config": _bounds_and_policy(spec.pool)}
    if spec.is_target:
        overrides["graceful_shutdown_timeout_s"] = config.limits.drain_s
    return overrides


def _bounds_and_policy(pool: Pool) -> dict[str, object]:
    """An override replaces the whole autoscaling config, so it restates what the builder would set."""
    config = autoscaling(pool)
    policy = {"policy_function": config.policy.policy_function}
    return config.model_dump(exclude_unset=True, exclude={"policy"}) | {"policy": policy}
