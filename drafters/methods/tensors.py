"""Find the tensors that a checkpoint lacks, by their names alone.

vLLM loads most incomplete drafters without a word, and they then draft badly.
"""

import re
from collections.abc import Iterable, Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.pair import Pair, layer_count

# The kinds of model whose layers are all alike, and have rotary positions even where no key says so.
PLAIN_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "muse_glimmer_assistant")

# Any decoder layer has a tensor that matches each of these, however its attention and experts are laid out.
_PARTS_OF_ANY_LAYER = {
    "self_attn.q_proj": r"\.(q_proj|q_a_proj|qkv_proj)\.",
    "self_attn.k_proj": r"\.(k_proj|kv_a_proj_with_mqa|qkv_proj)\.",
    "self_attn.o_proj": r"\.o_proj\.",
    "mlp.up_proj": r"(up_proj|\.w3\.)",
    "mlp.down_proj": r"(down_proj|\.w2\.)",
    "post_attention_layernorm": r"\.post_attention_layernorm\.",
}
# Other kinds of model may share their keys and values, or have no gate.
_PARTS_OF_A_PLAIN_LAYER = _PARTS_OF_ANY_LAYER | {
    "self_attn.v_proj": r"\.(v_proj|qkv_proj|kv_b_proj)\.",
    "mlp.gate_proj": r"(gate_proj|gate_up_proj|\.w1\.)",
}

_TENSOR_OF_A_LAYER = re.compile(
    r"(?:(?:model|language_model|transformer)\.)*(?:layers|h)\.(?P<index>\d+)\..+"
)
_MOST_NAMES_LISTED = 6


def target_tensors(pair: Pair) -> Iterator[str]:
    """Check that the target's checkpoint is complete, if vLLM is to load it from safetensors files."""
    load_format = pair.config.target.engine_args.get("load_format", "auto")
    if load_format in ("auto", "safetensors"):
        yield from missing_from_model(pair.target)


def missing_from_model(checkpoint: Checkpoint) -> Iterator[str]:
    """Report what a whole language model lacks.

    Every layer must have some tensor. Only in the plain architectures is each tensor looked for.
    """
    stored_layers: set[int] = set()
    for name in checkpoint.tensors:
        match = _TENSOR_OF_A_LAYER.fullmatch(name)
        if match:
            stored_layers.add(int(match["index"]))
    if not stored_layers:
        raise UnreadError(f"{checkpoint.name} names its tensors in an unfamiliar way")

    indices = range(layer_count(checkpoint))
    absent = [f"layers.{index}" for index in indices if index not in stored_layers]
    if checkpoint.config.get("model_type") in PLAIN_MODEL_TYPES:
        present_layers = [f"layers.{index}" for index in indices if index in stored_layers]
        absent += missing_layer_parts(checkpoint, present_layers)
        absent += missing_at_top_level(checkpoint, "embed_tokens", "norm.weight")
        if not checkpoint.setting("tie_word_embeddings"):
            absent += missing_at_top_level(checkpoint, "lm_head")
    yield from report_missing(checkpoint, absent)


def missing_from_head(drafter: Checkpoint, *own: str) -> Iterator[str]:
    """Report what a drafter of a few layers over the target's hidden states lacks.

    `own` names the tensors that its method needs beyond those of every such drafter.
    """
    has_draft_vocabulary = drafter.setting("draft_vocab_size") not in (None, drafter.number("vocab_size"))
    if has_draft_vocabulary:  # `d2t` maps its ids to the target's
        yield from report_missing(drafter, missing_at_top_level(drafter, "d2t", "lm_head"))
    if drafter.text.get("model_type") not in PLAIN_MODEL_TYPES:
        raise UnreadError(f"the tensors of a {drafter.architecture} are known only to vLLM's loader")

    absent = missing_at_top_level(drafter, "norm.weight", *own)
    fuses_layers = drafter.setting("use_aux_hidden_state") is not False
    if fuses_layers and missing_at_top_level(drafter, "encoder.fc"):  # the other name of `fc`
        absent += missing_at_top_level(drafter, "fc.")
    absent += missing_layer_parts(drafter, layer_names(drafter))
    yield from report_missing(drafter, absent)


def layer_names(checkpoint: Checkpoint) -> list[str]:
    """Return `layers.0`, `layers.1` and so on, for each layer that its configuration states."""
    return [f"layers.{index}" for index in range(layer_count(checkpoint))]


def missing_at_top_level(checkpoint: Checkpoint, *wanted: str) -> list[str]:
    """Return those of the `wanted` tensors or modules with which no tensor's name starts."""
    names = [name.removeprefix("model.") for name in checkpoint.tensors]
    return [prefix for prefix in wanted if not any(name.startswith(prefix) for name in names)]


def missing_layer_parts(checkpoint: Checkpoint, layers: Iterable[str], but: str = "") -> list[str]:
    """Return the parts that these layers lack, except the part `but`. An empty layer is listed whole."""
    is_plain = checkpoint.text.get("model_type") in PLAIN_MODEL_TYPES
    parts = _PARTS_OF_A_PLAIN_LAYER if is_plain else _PARTS_OF_ANY_LAYER

    absent: list[str] = []
    for layer in layers:
        # The authors of EAGLE-3 call its one layer `midlayer`.
        names = [name for name in checkpoint.tensors if f"{layer}." in name.replace("midlayer", "layers.0")]
        if not names:
            absent.append(layer)
            continue
        for part, pattern in parts.items():
            if part != but and not any(re.search(pattern, name) for name in names):
                absent.append(f"{layer}.{part}")
    return absent


def report_missing(checkpoint: Checkpoint, absent: list[str]) -> Iterator[str]:
    """Yield one sentence about the `absent` tensors, or nothing if there are none."""
    if absent:
        yield (
            f"{checkpoint.key}: tensors are missing: {short_list(absent)}; "
            "download or export the checkpoint again"
        )


def short_list(names: list[str]) -> str:
    """Join the first few names for a message, and count the rest."""
    shown = ", ".join(name.rstrip(".") for name in names[:_MOST_NAMES_LISTED])
    left_out = len(names) - _MOST_NAMES_LISTED
    return f"{shown} and {left_out} more" if left_out > 0 else shown
