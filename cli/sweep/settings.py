"""The settings that a sweep tries, and the config that each of them stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from foredraft.cluster.config import Config, parse_config
from foredraft.cluster.config.secret_names import holds_a_secret, looks_like_secret
from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.drafters.methods import METHODS, longest_proposal

_PLACEHOLDER = "<as in your config>"


@dataclass(frozen=True)
class Setting:
    """One way to speculate: a method, its drafter's checkpoint if it needs one, and a proposal length."""

    method: str
    model: str | None = None
    length: int = 0

    @property
    def drafter(self) -> str:
        """The method and the checkpoint, which name a setting whatever its length."""
        return f"{self.method} {self.model}" if self.model else self.method

    def __str__(self) -> str:
        return f"{self.drafter} at {self.length}" if self.length else "plain decoding"

    def arguments(self, config: Config) -> dict[str, object]:
        """Return the arguments of the user's config, with this setting as their `speculation`."""
        arguments: dict[str, object] = config.model_dump(
            mode="json", exclude_defaults=True, exclude={"preset", "learning"}
        )
        arguments["model"] = config.model
        arguments["speculation"] = self._speculation(config)
        if METHODS[self.method].why_colocated:  # it cannot have a pool of drafters
            arguments.pop("placement", None)
            arguments.pop("drafter", None)
        if config.learning is not None and self.method == "eagle3" and self.model == config.speculation.model:
            arguments["learning"] = config.learning.model_dump(mode="json", exclude_defaults=True)
        return arguments

    def for_one_replica(self, config: Config) -> Config:
        """Return the config to measure: one replica a pool, on the first kind of hardware, without traces."""
        arguments = self.arguments(config)
        arguments.pop("learning", None)  # a drafter that changed would spoil the comparison
        one_replica = {"min_replicas": 1, "max_replicas": 1}
        _update_section(arguments, "target", one_replica)
        if "placement" in arguments:  # the default, which is colocated, is not among the arguments
            _update_section(arguments, "drafter", one_replica)
        arguments["hardware"] = config.hardware[0]
        arguments["tracing"] = {"directory": None, "otlp_endpoint": None}
        return parse_config(arguments)

    def _speculation(self, config: Config) -> dict[str, object]:
        """Return the `speculation` section. The config's further options apply to its own method alone."""
        section: dict[str, object] = {"method": self.method}
        if self.length:
            section["model"] = self.model
            section["num_speculative_tokens"] = self.length
            if not config.speculation.lookup:
                section["lookup"] = False
            if self.method == config.speculation.method:
                section.update(config.speculation.options)
        return {key: value for key, value in section.items() if value is not None}


PLAIN = Setting("none")


def list_settings(config: Config, methods: list[str], lengths: list[int]) -> tuple[list[Setting], list[str]]:
    """Return the settings to measure, with plain decoding first, and a note on each that was left out.

    Each of `methods` is `NAME` or `NAME=DRAFTER`. A drafter that does not suit the target is refused here,
    before anything is deployed.
    """
    settings = [PLAIN]
    notes = []
    for option in methods or [config.speculation.method]:
        method, drafter = _parse_method(option, config)
        if method == "none":
            continue
        pair = _checked_pair(config, method, drafter)
        for length in lengths:
            setting = Setting(method, drafter, length)
            if _is_too_long(setting, pair, config):
                notes.append(f"Left out {setting}, which is longer than it can draft.")
            elif setting not in settings:
                settings.append(setting)
    if settings == [PLAIN]:
        problem = "there is nothing to compare with plain decoding; give --method and --lengths"
        raise DeployError(" ".join([*notes, problem]))
    return settings, notes


def without_secrets(arguments: Mapping[str, object]) -> dict[str, object]:
    """Return a copy of the arguments that is fit to print, with a placeholder for whatever seems secret."""
    shown: dict[str, object] = {}
    for key, value in arguments.items():
        if looks_like_secret(key, value):
            shown[key] = _PLACEHOLDER
        elif isinstance(value, dict):
            shown[key] = without_secrets(value)
        elif holds_a_secret(key, value):  # in a list
            shown[key] = _PLACEHOLDER
        else:
            shown[key] = value
    return shown


def _parse_method(option: str, config: Config) -> tuple[str, str | None]:
    """Return the method and the drafter that a `--method` names. The config's own method has its drafter."""
    name, _, drafter = option.partition("=")
    # A config accepts several spellings of a method, and refuses an unknown one with a suggestion.
    method = parse_config({"model": config.model, "speculation": {"method": name}}).speculation.method
    if drafter:
        return method, drafter
    if method == config.speculation.method:
        if config.starts_from_nothing:
            raise DeployError(
                "a sweep needs a drafter; name one of its versions, as in --method eagle3=drafters/v3"
            )
        return method, config.speculation.model
    return method, None


def _checked_pair(config: Config, method: str, drafter: str | None) -> Pair:
    """Open the target and this drafter, and raise if they cannot work together at any length."""
    arguments = Setting(method, drafter, length=1).arguments(config)
    _update_section(arguments, "speculation", {"num_speculative_tokens": "auto"})
    pair = Pair.open(parse_config(arguments), Path.cwd())
    review(pair).require()
    return pair


def _is_too_long(setting: Setting, pair: Pair, config: Config) -> bool:
    """Return whether the drafter cannot propose this many. Some can go past the longest length of `auto`."""
    if setting.length <= longest_proposal(pair):
        return False
    pair_at_length = Pair.open(setting.for_one_replica(config), Path.cwd())
    return bool(review(pair_at_length).problems)


def _update_section(arguments: dict[str, object], name: str, values: Mapping[str, object]) -> None:
    """Set some keys in one section of the arguments, and keep its others."""
    section = arguments.setdefault(name, {})
    assert isinstance(section, dict)
    section.update(values)
