"""The settings that a replica hands to the parts of Foredraft that run inside vLLM.

They travel as the section `foredraft` of vLLM's `additional_config`, which vLLM copies to the engine core
and to every worker. Most of that section is part of the key of vLLM's compilation cache
(`engine/launch/compile_key.py`), so its keys and values stay as they are when a field here is renamed. For
the same reason, give a new field a default.
"""

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Self

import msgspec

if TYPE_CHECKING:
    from vllm.config import VllmConfig

SECTION = "foredraft"


class DrafterSkips(Enum):
    """What the drafter skips once the proposal length has stayed at 0 for a while."""

    # It reads every token.
    NOTHING = "never"
    # It skips decoding steps, and is sent their tokens when drafting resumes.
    STEPS_UNTIL_NEEDED = "freely"
    # It skips steps, and nothing sends it their tokens. The scheduler has it catch up where the cache allows.
    STEPS_FOR_GOOD = "with gaps"


class Trimming(Enum):
    """What gives each request its own proposal length."""

    NONE = "none"  # nothing: a step has one length for all
    ON_HOST = "host"  # Foredraft, on a CPU, where the scheduler sees each proposal
    ON_DEVICE = "device"  # vLLM's adaptive verification


class EngineSettings(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The settings that every engine has."""

    uses_confidence: bool = msgspec.field(name="confidence")  # the drafter's, to trim its proposals
    capture_text: bool  # whether traces hold the proposed tokens
    drafter_skips: DrafterSkips = msgspec.field(name="rests")
    # The proposal lengths that get graphs. It is set only where Foredraft has chosen the graphs' batch sizes.
    graph_lengths: tuple[int, ...] | None = None
    looks_up: bool = False  # whether a lookup runs beside the drafter
    trimming: Trimming = Trimming.NONE
    drops_padding: bool = False  # of the `ngram` and `suffix` methods
    longest_draft: int | None = None  # set only if a proposal has more slots than the drafter may fill
    int8_drafter: bool = False  # on a CPU
    float32_products: bool = False  # on a CPU, even if it has faster bfloat16 arithmetic
    learns: bool = False  # a target samples features, and the drafter's weights may change

    @classmethod
    def of(cls, vllm_config: "VllmConfig") -> Self:
        """Read the settings of the engine that `vllm_config` describes."""
        return msgspec.convert(_section_of(vllm_config), cls)

    def as_json(self) -> dict[str, object]:
        """The settings as the section of `additional_config`."""
        section: dict[str, object] = msgspec.to_builtins(self)
        return section


class DisaggregatedSettings(EngineSettings, frozen=True, omit_defaults=True, kw_only=True):
    """The settings of a target whose drafter is remote, and of that drafter."""

    deadline_ms: float  # how long the target waits for a proposal
    overlap: bool  # whether the drafter drafts ahead while the target verifies
    eight_bit_features: bool = msgspec.field(name="eight_bit")
    gpu_share: float  # the drafter's share of its GPU


def set_graph_lengths(vllm_config: "VllmConfig", lengths: Sequence[int]) -> None:
    """Set `graph_lengths`, which is known only once vLLM has built its configuration."""
    _section_of(vllm_config)["graph_lengths"] = list(lengths)


def set_proposals(vllm_config: "VllmConfig", trimming: Trimming, longest_draft: int) -> None:
    """Set how a target's proposals are shaped, which is also known only then."""
    section = _section_of(vllm_config)
    if trimming is Trimming.NONE:
        section["confidence"] = False
    else:
        section["trimming"] = trimming.value
    if longest_draft < vllm_config.num_speculative_tokens:
        section["longest_draft"] = longest_draft


def has_settings(vllm_config: "VllmConfig") -> bool:
    """Whether Foredraft configured this engine. Bare `vllm serve` can run on the CPU platform too."""
    additional_config = vllm_config.additional_config
    return isinstance(additional_config, dict) and SECTION in additional_config


def _section_of(vllm_config: "VllmConfig") -> dict[str, object]:
    additional_config = vllm_config.additional_config
    assert isinstance(additional_config, dict)
    section: dict[str, object] = additional_config[SECTION]
    return section
