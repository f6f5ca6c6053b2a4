"""A configuration with the checkpoints that it names."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.cluster.config import DEFAULT_REVISIONS, Config
from foredraft.cluster.config.section import human_number
from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError

# What a drafter may borrow, by the names that published targets give them.
_BORROWABLE = {
    "embed_tokens": r"(^|\.)(embed_tokens|embed|embeddings|word_embeddings|tok_embeddings)\.weight$",
    "lm_head": r"(^|\.)lm_head\.weight$|^(head|output)\.weight$",
}


def locate(model: str, base: Path) -> str:
    """A folder relative to `base` as a full path; a hub name as it is."""
    folder = base / Path(model).expanduser()
    return str(folder) if folder.is_dir() else model


def borrowable(part: str, names: Any) -> str | None:
    """Which of a target's tensors is its `embed_tokens` or its `lm_head`, which may be tied to the first."""
    found = [
        name for name in names if re.search(_BORROWABLE[part], name) and not re.search("vis|audio|mtp", name)
    ]
    return min(found, key=len, default=None) or (
        borrowable("embed_tokens", names) if part == "lm_head" else None
    )


def in_default_subfolder(target: Checkpoint, method: str) -> Checkpoint | None:
    """The drafter that a target keeps in a subfolder named after the method, as vLLM allows."""
    if method not in ("draft_model", "eagle", "eagle3", "dflash", "dspark"):
        return None
    drafter = target.inside(method)
    return drafter if drafter.file("config.json") else None


def _target_revision(name: str, engine_args: dict[str, Any]) -> str | None:
    if engine_args.get("revision"):
        return str(engine_args["revision"])
    if engine_args.keys() & {"tokenizer", "hf_config_path"}:
        return None  # vLLM would look for the same commit in those repositories too
    return DEFAULT_REVISIONS.get(name)


@dataclass(frozen=True)
class Pair:
    config: Config
    target: Checkpoint
    separate: Checkpoint | None  # the drafter's, if it has one of its own

    @classmethod
    def open(cls, config: Config, base: Path, offline: bool = False) -> "Pair":
        """Nothing is read yet, unless the drafter must be looked for in the target's folders."""
        speculation, arguments = config.speculation, config.target.engine_args
        token = (config.drafter.env | config.target.env).get("HF_TOKEN") or arguments.get("hf_token")
        access = (arguments.get("download_dir"), token if isinstance(token, str) else None, offline)
        target_name = locate(config.model, base)
        target = Checkpoint("model", target_name, _target_revision(target_name, arguments), *access)
        if speculation.subfolder:
            return cls(config, target, target.inside(speculation.subfolder))
        if not speculation.checkpoint:
            with contextlib.suppress(UnreadError, DeployError):  # the review says why
                return cls(config, target, in_default_subfolder(target, speculation.method))
            return cls(config, target, None)
        name = locate(speculation.checkpoint, base)
        revision = speculation.options.get("revision") or DEFAULT_REVISIONS.get(name)
        return cls(config, target, Checkpoint("speculation.model", name, revision, *access))

    @property
    def drafter(self) -> Checkpoint:
        """Where the drafter's weights are."""
        return self.separate or self.target

    @property
    def is_remote(self) -> bool:
        return self.config.placement == "disaggregated"

    @property
    def asked_length(self) -> int:
        """The proposal length, or 0 for `auto`."""
        length = self.config.speculation.num_speculative_tokens
        return 0 if length == "auto" else length

    @property
    def context(self) -> int:
        """The longest request that the target takes."""
        return human_number(self.config.target.engine_args.get("max_model_len")) or context_of(self.target)

    def loaded_by(self, is_drafter: bool) -> list[Checkpoint]:
        """The checkpoints that a replica loads whole."""
        drafting = [self.separate] if self.separate and is_drafter == self.is_remote else []
        return drafting if is_drafter else [self.target, *drafting]


def context_of(checkpoint: Checkpoint) -> int:
    return checkpoint.number("max_position_embeddings", "n_positions", "max_sequence_length")


def layer_count(checkpoint: Checkpoint) -> int:
    return checkpoint.number("num_hidden_layers", "n_layer")


def exceeds_drafter_context(pair: Pair) -> bool:
    """Whether the target is known to take longer requests than the drafter was made for."""
    try:
        return context_of(pair.drafter) < pair.context
    except UnreadError:
        return False
