"""Why a running deployment's replicas would have to restart to become those of a new one."""

from collections.abc import Mapping

from foredraft.cluster.config.http_options import option_warnings
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.deployments.changing.differences import compare
from foredraft.deployments.changing.running import api_key_digest_of, config_of, launch_of
from foredraft.deployments.changing.versions import VersionedDeployment

# These list the nodes that had joined when the application was built, so they differ once another has.
_PLACEMENT_OPTIONS = ("label_selector", "fallback_strategy")


def restart_reasons(
    old: VersionedDeployment, new: VersionedDeployment, overrides_placement: bool
) -> list[str]:
    """Return a phrase for each reason. `overrides_placement` says that the file names the nodes itself."""
    differences = compare(config_of(old), config_of(new))
    old_launch = launch_of(old)
    new_launch = launch_of(new)
    if old_launch is None or new_launch is None:
        reasons = [str(difference) for difference in differences.gateway]
        if not reasons and _pools_behind(old) != _pools_behind(new):
            reasons.append("its pools change")
        if not reasons and option_warnings(config_of(old)) != option_warnings(config_of(new)):
            reasons.append("the warnings in its status change")
        if api_key_digest_of(old) != api_key_digest_of(new):
            reasons.append("the API key changes")
    else:
        reasons = [str(difference) for difference in differences.that_restart(new_launch.spec)]
        if old_launch.spec.hardware != new_launch.spec.hardware:
            reasons.append(f"hardware: {old_launch.spec.hardware.name} -> {new_launch.spec.hardware.name}")
    # A key of the config that changes a replica's resources has been named already.
    return reasons or changed_options(old, new, overrides_placement)


def _pools_behind(gateway: VersionedDeployment) -> list[tuple[str, str, float]]:
    """Return what the gateway knows of each pool, and cannot learn anew."""
    _, _, specs, *_ = gateway.init_args
    assert isinstance(specs, list)
    pools: list[DeploymentSpec] = specs
    return [(spec.name, spec.hardware.name, spec.gpus) for spec in pools]


def changed_options(
    old: VersionedDeployment, new: VersionedDeployment, overrides_placement: bool
) -> list[str]:
    """Name Serve's options that differ. Their values are left out, since an environment holds secrets."""
    old_options = _by_dotted_name(old.options_that_restart())
    new_options = _by_dotted_name(new.options_that_restart())
    changed = [name for name in old_options | new_options if old_options.get(name) != new_options.get(name)]
    if not overrides_placement:
        changed = [name for name in changed if not name.startswith(_PLACEMENT_OPTIONS)]
    return [f"{name} changes" for name in changed]


def _by_dotted_name(options: Mapping[str, object]) -> dict[str, object]:
    """Flatten nested options, leaving out what Ray notes in them for itself."""
    values: dict[str, object] = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            values.update({f"{name}.{inner}": given for inner, given in _by_dotted_name(value).items()})
        elif not name.startswith("_"):
            values[name] = value
    return values
