"""The live settings: the part of a configuration that running replicas take without restarting.

They reach a replica as Serve's `user_config`. They are written as in `args`, and are laid over the
configuration that the replica was built with.
"""

from collections.abc import Mapping

from foredraft.cluster.config.application import Config, parse_config

Settings = dict[str, dict[str, object]]  # by section, and then by key

# As `speculation.model`, this leaves the drafter's name to the live settings, since Serve restarts every
# replica when `args` change. `foredraft apply --print` writes it.
NAMED_IN_USER_CONFIG = "@user_config"

_WHOLE_SECTIONS = ("gateway", "slo", "limits", "tracing")
_SCALING_KEYS = ("min_replicas", "max_replicas", "upscale_delay_s", "downscale_delay_s", "max_hold_s")
_LEARNING_KEYS = ("tokens_per_second", "request_tokens", "epochs", "interval_s", "min_gain", "keep")


def has_replaceable_drafter(config: Config) -> bool:
    """Return whether the targets load nothing of the drafter, which can then be replaced under them."""
    is_remote = config.placement == "disaggregated"
    return is_remote and config.speculation.method == "draft_model" and config.speculation.model is not None


def live_settings(config: Config) -> Settings:
    """Return the live settings of a configuration.

    They name a replaceable drafter too, since the gateway and the targets need no restart to learn of one.
    """
    values = config.as_written()
    settings: Settings = {name: values[name] for name in _WHOLE_SECTIONS}
    settings["target"] = {key: values["target"][key] for key in _SCALING_KEYS}
    if config.placement == "disaggregated":
        settings["drafter"] = {key: values["drafter"][key] for key in (*_SCALING_KEYS, "utilisation")}
    if config.learning is not None:
        settings["learning"] = {key: values["learning"][key] for key in _LEARNING_KEYS}
    if has_replaceable_drafter(config):
        settings["speculation"] = {"model": config.speculation.model}
    return settings


def describes_the_drafter(settings: Settings) -> bool:
    """Return whether these settings say all that a drafter loads, as those of a printed config may."""
    return "engine_args" in settings.get("drafter", {})


def with_settings(config: Config, settings: Mapping[str, Mapping[str, object]]) -> Config:
    """Return the configuration with these keys of its sections replaced. Raises `DeployError` if invalid."""
    values = config.model_dump()
    values["tracing"] = config.tracing.as_written()
    values["preset"] = None  # it has been applied, and must not bring back what the settings replace
    for name, section in settings.items():
        if name == "learning" and config.learning is None:  # it takes a restart to begin learning
            continue
        values[name] = {**values.get(name, {}), **section}
    return parse_config(values).model_copy(update={"preset": config.preset})
