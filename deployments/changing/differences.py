"""How two configurations differ, and which kinds of replica must restart for each difference."""

from collections.abc import Mapping
from dataclasses import dataclass

from foredraft.cluster.config import Config
from foredraft.cluster.config.http_options import is_read_by_the_gateway
from foredraft.cluster.config.live import Settings, has_replaceable_drafter, live_settings
from foredraft.cluster.config.secret_names import holds_a_secret
from foredraft.cluster.placement.pools import DRAFTER, REGISTRY, TRAINER, DeploymentSpec
from foredraft.engine.launch.options import option_shapes_the_drafter, variable_shapes_the_drafter
from foredraft.engine.launch.speculation import VERIFIER_KEYS

# The keys of `drafter` that a target's engine reads.
_LINK_KEYS = ("drafter.deadline_ms", "drafter.overlap", "drafter.eight_bit_features")
_KEYS_THAT_NO_DRAFTER_READS = ("drafter.deadline_ms", "drafter.hardware", "speculation.lookup")
# The keys that say what the whole application is.
_IDENTITY_KEYS = ("model", "placement", "rehearsal", "speculation.method", "learning")
# The keys that say what a drafter's versions are versions of. `basis_of` reads them.
_BASIS_KEYS = (
    "model",
    "target.engine_args.revision",
    "speculation.model",
    "speculation.subfolder",
    "speculation.revision",
    "learning.draft_vocab_size",
)
# These have no effect of their own: a preset shows in other keys, and hardware in each pool's resources.
_INDIRECT_KEYS = ("preset", "hardware")


@dataclass(frozen=True)
class Difference:
    """One key whose value differs, such as `target.engine_args.max_model_len`. None stands for unset."""

    key: str
    old: object
    new: object

    def __str__(self) -> str:
        """The key with both values, or alone if they may be secrets."""
        name = self.key.rpartition(".")[-1]
        if ".env." in self.key or holds_a_secret(name, self.old) or holds_a_secret(name, self.new):
            return f"{self.key} changes"
        return f"{self.key}: {_show(self.old)} -> {_show(self.new)}"


@dataclass(frozen=True)
class Differences:
    """The differences between two configurations, by what they restart. One may restart several kinds."""

    in_place: list[Difference]
    gateway: list[Difference]
    targets: list[Difference]
    drafters: list[Difference]
    trainer: list[Difference]
    registry: list[Difference]

    def that_restart(self, spec: DeploymentSpec) -> list[Difference]:
        by_name = {DRAFTER: self.drafters, TRAINER: self.trainer, REGISTRY: self.registry}
        return by_name.get(spec.name, self.targets)


def compare(old: Config, new: Config) -> Differences:
    """Return what changes from one configuration to the other."""
    return _sort_differences(
        old_values=_by_dotted_key(old.as_written()),
        new_values=_by_dotted_key(new.as_written()),
        live=live_settings(old) | live_settings(new),
        is_replaceable=has_replaceable_drafter(old) and has_replaceable_drafter(new),
    )


def settings_by_restart(config: Config) -> Differences:
    """Return every setting of a configuration as if it were new, by what a change of it would restart."""
    return _sort_differences(
        old_values={},
        new_values=_by_dotted_key(config.as_written()),
        live=live_settings(config),
        is_replaceable=has_replaceable_drafter(config),
    )


def _sort_differences(
    old_values: dict[str, object], new_values: dict[str, object], live: Settings, is_replaceable: bool
) -> Differences:
    live_keys = _by_dotted_key(live).keys() - {"speculation.model", "learning"}
    keeps_learning = "learning" in old_values and "learning" in new_values
    differences = Differences(in_place=[], gateway=[], targets=[], drafters=[], trainer=[], registry=[])
    for key in old_values | new_values:
        difference = Difference(key, old_values.get(key), new_values.get(key))
        is_same = difference.old == difference.new and (key in old_values) == (key in new_values)
        comes_with_its_section = key.startswith("learning.") and not keeps_learning
        if is_same or comes_with_its_section or key in _INDIRECT_KEYS:
            continue
        if key in live_keys:
            differences.in_place.append(difference)
            continue
        if keeps_learning and (key in _BASIS_KEYS or key == "learning.directory"):
            differences.registry.append(difference)
        if keeps_learning and _restarts_the_trainer(key):
            differences.trainer.append(difference)
        if key.startswith("learning.") and key not in _BASIS_KEYS:  # no other replica reads it
            continue
        if _restarts_the_gateway(key, is_replaceable):
            differences.gateway.append(difference)
        if _restarts_targets(difference, is_replaceable):
            differences.targets.append(difference)
        if _restarts_drafters(key):
            differences.drafters.append(difference)
    return differences


def concerns_only_the_drafter(speculation_key: str) -> bool:
    """Return whether the targets of a replaceable drafter ignore this key of `speculation`."""
    return speculation_key not in ("method", "lookup", *VERIFIER_KEYS)


def _restarts_the_gateway(key: str, is_replaceable: bool) -> bool:
    """The gateway loads nothing, but it acts on these, or its status names them."""
    if key.startswith("target.engine_args."):
        return is_read_by_the_gateway(key.removeprefix("target.engine_args."))
    if key == "speculation.model":
        return not is_replaceable
    return key in _IDENTITY_KEYS or key == "speculation.num_speculative_tokens"


def _restarts_targets(difference: Difference, is_replaceable: bool) -> bool:
    section, _, name = difference.key.partition(".")
    if difference.key == "drafter.hardware":  # a target waits longer for a drafter on a CPU
        return "cpu" in (difference.old, difference.new)
    if section == "drafter":
        return difference.key in _LINK_KEYS
    if section == "speculation" and is_replaceable:
        return not concerns_only_the_drafter(name)
    return True


def _restarts_the_trainer(key: str) -> bool:
    if key.startswith("target.env."):
        return variable_shapes_the_drafter(key.removeprefix("target.env."))
    return key in (*_BASIS_KEYS, "rehearsal") or key.startswith(("learning.trainer.", "learning.buffer_"))


def _restarts_drafters(key: str) -> bool:
    if key.startswith("target.engine_args."):
        return option_shapes_the_drafter(key.removeprefix("target.engine_args."))
    if key.startswith("target.env."):
        return variable_shapes_the_drafter(key.removeprefix("target.env."))
    return not key.startswith("target.") and key not in _KEYS_THAT_NO_DRAFTER_READS


def _by_dotted_key(sections: Mapping[str, object]) -> dict[str, object]:
    """Flatten a configuration. Each entry of `engine_args`, `env` or `trainer` is a key of its own."""
    values: dict[str, object] = {}
    for section_name, section in sections.items():
        if not isinstance(section, Mapping):
            values[section_name] = section
            continue
        if section_name == "learning":
            values["learning"] = "on"
        for name, value in section.items():
            if name in ("engine_args", "env", "trainer"):
                values.update({f"{section_name}.{name}.{entry}": given for entry, given in value.items()})
            else:
                values[f"{section_name}.{name}"] = value
    return values


def _show(value: object) -> str:
    if value is None:
        return "unset"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
