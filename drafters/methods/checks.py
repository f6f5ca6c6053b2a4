"""The checks that several methods share."""

import re
from collections.abc import Iterable, Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.drafter_config import default_layers, stated_layers
from foredraft.drafters.checkpoints.pair import Pair, borrowable, context_of, layer_count
from foredraft.drafters.methods.method import Advice

_MOST_PADDING = 1024  # tokens

OTHER_DRAFTER = "use a drafter trained for this target"
COLOCATE = "use `placement: colocated`"

# The kinds of model whose layers are all alike, and have rotary positions even where no key says so.
_PLAIN_TYPES = ("llama", "mistral", "qwen2", "qwen3", "muse_glimmer_assistant")

# A decoder layer has a tensor that matches each, however its attention and its experts are laid out.
_LAYER_PARTS = {
    "self_attn.q_proj": r"\.(q_proj|q_a_proj|qkv_proj)\.",
    "self_attn.k_proj": r"\.(k_proj|kv_a_proj_with_mqa|qkv_proj)\.",
    "self_attn.o_proj": r"\.o_proj\.",
    "mlp.up_proj": r"(up_proj|\.w3\.)",
    "mlp.down_proj": r"(down_proj|\.w2\.)",
    "post_attention_layernorm": r"\.post_attention_layernorm\.",
}
# Other kinds of model may share their keys and values, or have no gate.
_PLAIN_PARTS = {
    "self_attn.v_proj": r"\.(v_proj|qkv_proj|kv_b_proj)\.",
    "mlp.gate_proj": r"(gate_proj|gate_up_proj|\.w1\.)",
}


def heads_over_ranks(pair: Pair) -> Iterator[str]:
    ranks = pair.config.target.tensor_parallel_size
    split = [pair.target]
    if pair.config.speculation.options.get("draft_tensor_parallel_size") != 1:
        split = pair.loaded_by(is_drafter=False)
    for checkpoint in split if ranks > 1 else ():
        heads = checkpoint.number("num_attention_heads", "n_head")
        shared = checkpoint.text.get("num_key_value_heads") or heads
        fitting = [n for n in range(1, 9) if not heads % n and not (shared % n and n % shared)]
        if heads % ranks or (shared % ranks and ranks % shared):
            which = f"{heads} heads" if heads % ranks else f"{shared} key/value heads"
            other = "" if checkpoint is pair.target else ", or use `placement: disaggregated`"
            yield (
                f"{checkpoint.key}: its {which} do not divide by tensor_parallel_size {ranks}; "
                f"set that to {' or '.join(map(str, fitting))}{other}"
            )


def vocabulary_size(pair: Pair) -> Iterator[str]:
    ours, theirs = pair.drafter.number("vocab_size"), pair.target.number("vocab_size")
    # A DSpark drafter, or one that maps its own ids to the target's, may pad its table further.
    may_pad = pair.config.speculation.method == "dspark" or pair.drafter.setting("draft_vocab_size") not in (
        None,
        ours,
    )
    if ours != theirs and not (may_pad and theirs < ours < theirs + _MOST_PADDING):
        yield (
            f"speculation.model: a vocabulary of {ours:,} tokens does not match the target's {theirs:,}; "
            "use a drafter of the target's own family"
        )


def tokenizer(pair: Pair) -> Iterator[str]:
    """A drafter without a tokenizer of its own uses the target's."""
    if pair.drafter.file("tokenizer.json"):
        ours, theirs = pair.drafter.vocabulary, pair.target.vocabulary
        tokens = {index: token for token, index in theirs.items()}
        if wrong := [token for token, index in ours.items() if tokens.get(index, token) != token]:
            index = ours[wrong[0]]
            yield (
                f"speculation.model: its tokenizer differs from the target's in {len(wrong):,} ids: "
                f"{index} is "
                f"{wrong[0]!r}, not {tokens[index]!r}; use a drafter of the target's own family"
            )


def hidden_size(pair: Pair) -> Iterator[str]:
    ours = pair.drafter.setting("target_hidden_size", "backbone_hidden_size") or pair.drafter.number(
        "hidden_size"
    )
    if ours != (theirs := pair.target.number("hidden_size")):
        yield f"speculation.model: hidden size {ours} does not match the target's {theirs}; {OTHER_DRAFTER}"


def layer_ids(pair: Pair) -> Iterator[str]:
    drafter, depth = pair.drafter, layer_count(pair.target)
    if drafter.setting("use_aux_hidden_state") is False:
        return
    ids = stated_layers(pair) or default_layers(pair)
    allowed = range(depth + 1)
    if any(index not in allowed for index in ids) or len(set(ids)) < len(ids):
        yield (
            f"speculation.model: layer ids {ids} are not {len(ids)} different ones of the target's {depth} "
            f"layers; {OTHER_DRAFTER}"
        )
    width = drafter.setting("target_hidden_size") or drafter.number("hidden_size")
    fused = drafter.tensors.get("fc.weight") or drafter.tensors.get("encoder.fc.weight")
    if fused and not drafter.setting("quantization_config") and fused.shape[-1] != len(ids) * width:
        yield (
            f"speculation.model: it names {len(ids)} layer ids, but fc.weight takes "
            f"{fused.shape[-1] / width:g} "
            "hidden states; restore the config.json that it was trained with"
        )


def drafter_context(pair: Pair) -> Iterator[str]:
    drafter, asked = pair.drafter, pair.config.speculation.options.get("max_model_len")
    limit = context_of(drafter)
    rope = drafter.text.get("rope_parameters") or drafter.text.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "yarn" and (original := rope.get("original_max_position_embeddings")):
        limit = max(limit, int(original * rope.get("factor", 1)))
    # Rotary tables of these kinds can be lengthened without changing the positions that they have.
    is_rotary = bool(rope) or "rope_theta" in drafter.text or drafter.text.get("model_type") in _PLAIN_TYPES
    is_head = pair.config.speculation.method != "draft_model"  # which takes the target's positions
    extends = kind in ("default", "linear", "llama3", "ntk", "proportional") and (is_rotary or is_head)
    if isinstance(asked, int) and asked > limit:
        yield f"speculation.max_model_len: {asked:,} is past the drafter's context of {limit:,}; remove it"
    elif limit < pair.context:
        short = (
            f"speculation.model: its context of {limit:,} tokens is less than the target's {pair.context:,}"
        )
        if pair.is_remote or extends:
            yield Advice(f"{short}, so longer requests gain little from it; they still complete")
        else:
            yield (
                f"{short}, and vLLM would cut every request to that; set target.engine_args.max_model_len to "
                f"{limit}, or use `placement: disaggregated`"
            )


def borrowed_tensors(pair: Pair) -> Iterator[str]:
    """A remote drafter loads the target's embedding and head, unless it has its own."""
    for part in ("embed_tokens", "lm_head") if pair.is_remote else ():
        if pair.separate and any(part in name for name in pair.separate.tensors):
            continue
        name = borrowable(part, pair.target.tensors)
        if name is None or pair.target.tensors[name].dtype not in ("BF16", "F16", "F32"):
            yield (
                f"model: the drafter borrows its {part}, which is {'quantised' if name else 'absent'}; "
                f"{COLOCATE}"
            )


def whole_model(checkpoint: Checkpoint) -> Iterator[str]:
    """Every layer has tensors, and in the plainest architectures it has each that it needs."""
    layers: dict[int, set[str]] = {}
    for name in checkpoint.tensors:
        if match := re.fullmatch(
            r"(?:(?:model|language_model|transformer)\.)*(?:layers|h)\.(\d+)\.(.+)", name
        ):
            layers.setdefault(int(match[1]), set()).add(match[2])
    if not layers:
        raise UnreadError(f"{checkpoint.name} names its tensors in an unfamiliar way")
    absent = [f"layers.{index}" for index in range(layer_count(checkpoint)) if index not in layers]
    if checkpoint.config.get("model_type") in _PLAIN_TYPES:
        absent += missing_layer_parts(
            checkpoint, [f"layers.{i}" for i in range(layer_count(checkpoint)) if i in layers]
        )
        absent += missing(checkpoint, "embed_tokens", "norm.weight")
        absent += [] if checkpoint.setting("tie_word_embeddings") else missing(checkpoint, "lm_head")
    yield from report_missing(checkpoint, absent)


def missing(checkpoint: Checkpoint, *wanted: str) -> list[str]:
    """Those of these tensors or modules that the checkpoint lacks at its top level."""
    names = [name.removeprefix("model.") for name in checkpoint.tensors]
    return [want for want in wanted if not any(name.startswith(want) for name in names)]


def missing_layer_parts(checkpoint: Checkpoint, layers: Iterable[str], but: str = "") -> list[str]:
    absent = []
    needed = _LAYER_PARTS | (_PLAIN_PARTS if checkpoint.text.get("model_type") in _PLAIN_TYPES else {})
    for layer in layers:
        names = [name for name in checkpoint.tensors if f"{layer}." in name.replace("midlayer", "layers.0")]
        parts = [part for part, form in needed.items() if not any(re.search(form, name) for name in names)]
        absent += [f"{layer}.{part}" for part in parts if part != but] if names else [layer]
    return absent


def missing_from_head(drafter: Checkpoint, *own: str) -> Iterator[str]:
    """For a drafter of a few layers over the target's features. vLLM would load most such without a word."""
    if drafter.setting("draft_vocab_size") not in (None, drafter.number("vocab_size")):
        yield from report_missing(drafter, missing(drafter, "d2t", "lm_head"))
    if drafter.text.get("model_type") not in _PLAIN_TYPES:
        raise UnreadError(f"the tensors of a {drafter.architecture} are known only to vLLM's loader")
    absent = missing(drafter, "norm.weight", *own)
    if drafter.setting("use_aux_hidden_state") is not False and missing(drafter, "encoder.fc"):
        absent += missing(drafter, "fc.")
    absent += missing_layer_parts(drafter, [f"layers.{index}" for index in range(layer_count(drafter))])
    yield from report_missing(drafter, absent)


def listed(names: list[str]) -> str:
    first = ", ".join(name.rstrip(".") for name in names[:6])
    return first if len(names) <= 6 else f"{first} and {len(names) - 6} more"


def report_missing(checkpoint: Checkpoint, absent: list[str]) -> Iterator[str]:
    if absent:
        fix = "download or export the checkpoint again"
        yield f"{checkpoint.key}: tensors are missing: {listed(absent)}; {fix}"


def target_tensors(pair: Pair) -> Iterator[str]:
    if pair.config.target.engine_args.get("load_format", "auto") in ("auto", "safetensors"):
        yield from whole_model(pair.target)


FOR_A_HEAD = (vocabulary_size, tokenizer, hidden_size, layer_ids, drafter_context, borrowed_tensors)
