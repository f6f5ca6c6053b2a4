"""A configuration together with the checkpoints that it names: the target's and the drafter's."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft.cluster.config import DEFAULT_REVISIONS, Config
from foredraft.cluster.config.section import human_number
from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.blank import blank_drafter
from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError

# The parts of its target that a drafter may borrow, with the names that published targets store them under.
BORROWABLE_PARTS = {
    "embed_tokens": re.compile(
        r"(^|\.)(embed_tokens|embed|embeddings|word_embeddings|tok_embeddings)\.weight$"
    ),
    "lm_head": re.compile(r"(^|\.)lm_head\.weight$|^(head|output)\.weight$"),
}
_OUTSIDE_THE_DECODER = re.compile("vis|audio|mtp")  # such modules have embeddings and heads of their own

_METHODS_WITH_A_DEFAULT_SUBFOLDER = ("draft_model", "eagle", "eagle3", "dflash", "dspark")


@dataclass(frozen=True)
class Pair:
    """A target and its drafter, with the configuration that serves them. Every check takes one."""

    config: Config
    target: Checkpoint
    separate: Checkpoint | None  # the drafter's own checkpoint; None if it has none, or is part of the target
    base: Path = Path()  # from which relative folders are taken

    @classmethod
    def open(cls, config: Config, base: Path, offline: bool = False) -> "Pair":
        """Find a configuration's checkpoints, taking relative folders from `base`.

        Nothing is read yet, unless the drafter must be looked for in the target's subfolders.
        """
        target = _open_target(config, base, offline)
        return cls(config, target, _open_drafter(config, base, target), base)

    @property
    def drafter(self) -> Checkpoint:
        """The checkpoint that holds the drafter's weights. For an MTP head, that is the target's."""
        return self.separate or self.target

    @property
    def is_remote(self) -> bool:
        """Whether the drafter runs on Drafter replicas, and not in the target's engine."""
        return self.config.placement == "disaggregated"

    @property
    def asked_length(self) -> int:
        """The proposal length that the configuration asks for, or 0 for `auto`."""
        length = self.config.speculation.num_speculative_tokens
        return 0 if length == "auto" else length

    @property
    def context(self) -> int:
        """The longest request that the target takes, in tokens."""
        configured = human_number(self.config.target.engine_args.get("max_model_len"))
        return configured or context_of(self.target)

    def loaded_by(self, is_drafter: bool) -> list[Checkpoint]:
        """Return the checkpoints that a Drafter replica, or else a Target replica, loads whole."""
        checkpoints = [] if is_drafter else [self.target]
        runs_the_drafter = is_drafter == self.is_remote
        if self.separate and runs_the_drafter:
            checkpoints.append(self.separate)
        return checkpoints


def locate(model: str, base: Path) -> str:
    """Return the full path of `model` if it is a folder, relative to `base`. A hub name stays as it is."""
    folder = base / Path(model).expanduser()
    return str(folder) if folder.is_dir() else model


def in_default_subfolder(target: Checkpoint, method: str) -> Checkpoint | None:
    """Return the drafter that a target keeps in a subfolder named after the method, as vLLM allows."""
    if method not in _METHODS_WITH_A_DEFAULT_SUBFOLDER:
        return None
    drafter = target.inside(method)
    return drafter if drafter.file("config.json") else None


def borrowable(part: str, names: Collection[str]) -> str | None:
    """Return which of a target's tensor names is its `embed_tokens` or its `lm_head`, or None.

    A target that stores no `lm_head` has it tied to its embedding, so the embedding's name is returned.
    """
    pattern = BORROWABLE_PARTS[part]
    matches = [name for name in names if pattern.search(name) and not _OUTSIDE_THE_DECODER.search(name)]
    if matches:
        return min(matches, key=len)
    if part == "lm_head":
        return borrowable("embed_tokens", names)
    return None


def context_of(checkpoint: Checkpoint) -> int:
    """Return the longest sequence that a model was made for, in tokens."""
    return checkpoint.number("max_position_embeddings", "n_positions", "max_sequence_length")


def layer_count(checkpoint: Checkpoint) -> int:
    """Return the number of a model's decoder layers."""
    return checkpoint.number("num_hidden_layers", "n_layer")


def exceeds_drafter_context(pair: Pair) -> bool:
    """Return whether the target is known to take longer requests than the drafter was made for."""
    try:
        return context_of(pair.drafter) < pair.context
    except UnreadError:
        return False


def _open_target(config: Config, base: Path, offline: bool) -> Checkpoint:
    engine_args = config.target.engine_args
    environment = config.drafter.env | config.target.env
    token = environment.get("HF_TOKEN") or engine_args.get("hf_token")
    cache_dir = engine_args.get("download_dir")
    name = locate(config.model, base)
    return Checkpoint(
        key="model",
        name=name,
        revision=_target_revision(name, config),
        cache_dir=None if cache_dir is None else str(cache_dir),
        token=token if isinstance(token, str) else None,
        offline=offline,
    )


def _target_revision(name: str, config: Config) -> str | None:
    engine_args = config.target.engine_args
    if engine_args.get("revision"):
        return str(engine_args["revision"])
    if "tokenizer" in engine_args or "hf_config_path" in engine_args:
        return None  # vLLM would look for the same commit in those repositories too
    return DEFAULT_REVISIONS.get(name)


def _open_drafter(config: Config, base: Path, target: Checkpoint) -> Checkpoint | None:
    """Return the drafter's own checkpoint, if it has one. It shares the target's hub cache and token."""
    speculation = config.speculation
    if speculation.subfolder:
        return target.inside(speculation.subfolder)

    if speculation.checkpoint:
        name = locate(speculation.checkpoint, base)
        asked_revision = speculation.options.get("revision")
        revision = str(asked_revision) if asked_revision else DEFAULT_REVISIONS.get(name)
        return replace(target, key="speculation.model", name=name, revision=revision)

    if config.learning is not None:
        return blank_drafter(target, config.learning.draft_vocab_size)

    try:
        return in_default_subfolder(target, speculation.method)
    except (UnreadError, DeployError):  # the review meets the same error, and reports it
        return None
