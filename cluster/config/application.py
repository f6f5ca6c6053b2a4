"""The whole configuration of one application: its sections, its defaults, and the rules between them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from foredraft.cluster.config.gateways import Gateways
from foredraft.cluster.config.learning import Learning
from foredraft.cluster.config.pools import DrafterPool, HardwareName, TargetPool
from foredraft.cluster.config.presets import with_preset
from foredraft.cluster.config.section import Section, as_mapping, describe, from_text, one_of
from foredraft.cluster.config.serving import Limits, Slo, Tracing
from foredraft.cluster.config.speculation import Speculation
from foredraft.cluster.errors import DeployError

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each is loaded at this commit unless the config names a revision, so that every node has the same weights.
DEFAULT_REVISIONS = {
    DEFAULT_TARGET: "31b70e2e869a7173562077fd711b654946d38674",
    DEFAULT_DRAFTER: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
}

# For these keys of `speculation`, a disaggregated drafter supports only the value that is given here.
_REQUIRED_WHEN_DISAGGREGATED = {
    "draft_sample_method": "greedy",
    "draft_tensor_parallel_size": 1,
}

# The first would have a blank drafter propose, and the others load the drafter otherwise than a version is.
_NOT_WITH_LEARNING = (
    "num_speculative_tokens_per_batch_size",
    "draft_lm_head_quantization",
    "draft_load_config",
)

_PlacementName = Annotated[Literal["colocated", "disaggregated"], one_of(["colocated", "disaggregated"])]


class Config(Section):
    """The validated arguments of one Foredraft application. `parse_config` makes one from a user's input."""

    preset: str | None = None
    model: str = Field(default=DEFAULT_TARGET, min_length=1)  # the target
    hardware: tuple[HardwareName, ...] = Field(default=("auto",), min_length=1)  # one target pool for each
    placement: _PlacementName = "colocated"  # whether drafters run in the targets, or in a pool of their own
    rehearsal: bool = False  # place replicas by the declared GPUs, but compute on the CPU
    speculation: Speculation = Speculation(method="draft_model", model=DEFAULT_DRAFTER)
    target: TargetPool = TargetPool()
    drafter: DrafterPool = DrafterPool()
    gateway: Gateways = Gateways()
    slo: Slo = Slo()
    limits: Limits = Limits()
    tracing: Tracing = Tracing()
    learning: Learning | None = Field(default=None, exclude_if=lambda section: section is None)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Unpickle the config, which in a running application of an earlier release has no `learning`."""
        super().__setstate__(state)
        self.__dict__.setdefault("learning", None)

    @property
    def starts_from_nothing(self) -> bool:
        """Whether it learns, and names no drafter to begin with."""
        return self.learning is not None and not self.speculation.model and not self.speculation.subfolder

    @classmethod
    def with_defaults(cls, data: dict[str, object]) -> dict[str, object]:
        """Apply the preset, and give the default target the default drafter if its method needs one."""
        data = with_preset(data)
        speculation = _expand_speculation(data.get("speculation"))
        is_default_target = "model" not in data
        if is_default_target and isinstance(speculation, Mapping) and _wants_draft_model(speculation):
            speculation = {"model": DEFAULT_DRAFTER, **speculation}
        return data | {"speculation": speculation}

    def as_written(self) -> dict[str, Any]:
        """Return every key as JSON, in a form that `parse_config` reads back with the same meaning."""
        return self.model_dump(mode="json") | {"tracing": self.tracing.as_written()}

    @field_validator("hardware", mode="before")
    @classmethod
    def _split_hardware(cls, value: object) -> object:
        return value.split(",") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        self._check_hardware()
        if self.learning is not None:
            self._check_learning(self.learning)
        if self.placement == "disaggregated":
            self._check_remote_drafting()
        elif self.drafter != DrafterPool():
            raise ValueError("drafter: this section needs `placement: disaggregated`")
        return self

    def _check_hardware(self) -> None:
        has_repeats = len(set(self.hardware)) < len(self.hardware)
        has_auto_among_others = "auto" in self.hardware and len(self.hardware) > 1
        if has_repeats or has_auto_among_others:
            raise ValueError(f"hardware: list each kind once, and auto only alone, not {list(self.hardware)}")

    def _check_learning(self, learning: Learning) -> None:
        """Refuse the settings under which a drafter cannot be trained, or cannot be changed in place."""
        speculation = self.speculation
        if speculation.method != "eagle3":
            raise ValueError(
                f"learning: only an EAGLE-3 drafter can learn, and the method is {speculation.method}; set "
                "`speculation: {method: eagle3}`, with or without a `model` to start from"
            )
        splits_contexts = any(
            key.endswith("context_parallel_size") and int(size) > 1
            for key, size in self.target.engine_args.items()
        )
        if self.target.ranks != self.target.tensor_parallel_size or splits_contexts:
            raise ValueError("learning: targets that learn are only tensor parallel; add replicas instead")
        for key in _NOT_WITH_LEARNING:
            if key in speculation.options:
                raise ValueError(f"speculation.{key}: it cannot go with `learning`; remove one of the two")
        if learning.draft_vocab_size is not None and not self.starts_from_nothing:
            raise ValueError(
                "learning.draft_vocab_size: the drafter in `speculation` has its own already; remove one of "
                "the two"
            )

    def _check_remote_drafting(self) -> None:
        """Refuse the settings that cannot work with the drafter in a pool of its own."""
        method = self.speculation.method
        if self.target.ranks != self.target.tensor_parallel_size:
            raise ValueError(
                "placement: disaggregated targets are only tensor parallel; add replicas instead"
            )
        if self.drafter.overlap and method != "draft_model":
            raise ValueError(
                f"drafter.overlap: {method} drafts from the target's own results, so it cannot start before "
                "them; use draft_model, or set this to false"
            )
        for key, required in _REQUIRED_WHEN_DISAGGREGATED.items():
            given = self.speculation.options.get(key, required)
            if from_text(given) != required:
                raise ValueError(f"speculation.{key}: {given!r} needs `placement: colocated`")


def _expand_speculation(given: object) -> object:
    """Return the `speculation` section in full. It may be given as `false`, or as a method's name alone."""
    if given is False or given == "":
        return {"method": "none"}
    if isinstance(given, str) and "{" not in given:
        return {"method": given}
    return as_mapping(given)


def _wants_draft_model(speculation: Mapping[str, object]) -> bool:
    """Return whether this section, which is not yet validated, asks for a separate draft model."""
    method = str(speculation.get("method", "draft_model")).lower()
    return "draft" in method and "subfolder" not in speculation


def parse_config(args: Mapping[str, object] | Config | None) -> Config:
    """Validate application arguments, or raise a `DeployError` that names each bad field."""
    if isinstance(args, Config):
        return args
    try:
        return Config.model_validate(args or {})
    except ValidationError as error:
        raise DeployError(describe(error)) from None


def is_of_this_release(config: Config) -> bool:
    """Return whether a running deployment's config has every section, which an earlier release's has not."""
    return vars(config).keys() >= Config.model_fields.keys()


def takes_every_setting(config: Config) -> bool:
    """Return whether a running deployment's config has every key too. Its replicas refuse any other."""
    sections = [section for section in vars(config).values() if isinstance(section, Section)]
    has_keys = all(vars(section).keys() >= type(section).model_fields.keys() for section in sections)
    return has_keys and is_of_this_release(config)
