"""The configurations that a sweep tries."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.cluster.config import Config, parse_config
from foredraft.cluster.config.secret_names import looks_like_secret
from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.drafters.methods import METHODS, longest_proposal


@dataclass(frozen=True)
class Setting:
    method: str
    model: str | None = None
    length: int = 0

    @property
    def drafter(self) -> str:
        return f"{self.method} {self.model}" if self.model else self.method

    def __str__(self) -> str:
        return f"{self.drafter} at {self.length}" if self.length else "plain decoding"

    def arguments(self, config: Config) -> dict[str, Any]:
        """The configuration's own, with this speculation."""
        arguments = config.model_dump(mode="json", exclude_defaults=True, exclude={"preset"})
        own = config.speculation.options if self.method == config.speculation.method else {}
        drafting = {"model": self.model, "num_speculative_tokens": self.length, **own} if self.length else {}
        arguments |= {
            "model": config.model,
            "speculation": {"method": self.method} | {k: v for k, v in drafting.items() if v is not None},
        }
        if METHODS[self.method].why_colocated:
            return {key: value for key, value in arguments.items() if key not in ("placement", "drafter")}
        return arguments

    def for_one_replica(self, config: Config) -> Config:
        arguments, one = self.arguments(config), {"min_replicas": 1, "max_replicas": 1}
        pools = ("target", "drafter") if "placement" in arguments else ("target",)
        arguments |= {pool: arguments.get(pool, {}) | one for pool in pools}
        return parse_config(arguments | {"hardware": config.hardware[0], "tracing": {"directory": None}})


PLAIN = Setting("none")


def list_settings(config: Config, methods: list[str], lengths: list[int]) -> tuple[list[Setting], list[str]]:
    """Plain decoding first, and notes on what was left out. Raises before anything is deployed."""
    settings, notes = [PLAIN], []
    for given in methods or [config.speculation.method]:
        name, _, model = given.partition("=")
        method = parse_config({"model": config.model, "speculation": {"method": name}}).speculation.method
        drafter = model or (config.speculation.model if method == config.speculation.method else None)
        if method == "none":
            continue
        arguments = Setting(method, drafter, 1).arguments(config)
        arguments["speculation"]["num_speculative_tokens"] = "auto"
        review(pair := Pair.open(parse_config(arguments), Path.cwd())).require()
        for length in lengths:
            setting = Setting(method, drafter, length)
            if (
                length > longest_proposal(pair)
                and review(Pair.open(setting.for_one_replica(config), Path.cwd())).problems
            ):
                notes.append(f"Left out {setting}, which is longer than it can draft.")
            elif setting not in settings:
                settings.append(setting)
    if len(settings) == 1:
        raise DeployError(
            " ".join([*notes, "there is nothing to compare with plain decoding; give --method and --lengths"])
        )
    return settings, notes


def without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: "<as in your config>" if looks_like_secret(key) else without_secrets(each)
        for key, each in value.items()
    }
