"""The checks that several methods share, each of which compares a drafter with its target or its settings.

A *head* is a drafter of a few layers that reads the target's hidden states, as all but `draft_model` do.
The checks for missing tensors are in `tensors.py`.
"""

from collections.abc import Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.drafter_config import layers_read
from foredraft.drafters.checkpoints.pair import BORROWABLE_PARTS, Pair, borrowable, context_of, layer_count
from foredraft.drafters.methods.method import Advice
from foredraft.drafters.methods.tensors import PLAIN_MODEL_TYPES

# Fixes that several messages end with.
OTHER_DRAFTER = "use a drafter trained for this target"
COLOCATE = "use `placement: colocated`"
RESTORE_CONFIG = "restore the config.json that it was trained with"
_SAME_FAMILY = "use a drafter of the target's own family"

_MOST_PADDING_TOKENS = 1024
_RANKS_TO_SUGGEST = range(1, 9)
UNQUANTISED_DTYPES = ("BF16", "F16", "F32")
# Rotary tables of these kinds can be lengthened without changing the positions that they already have.
_EXTENSIBLE_ROPE_TYPES = ("default", "linear", "llama3", "ntk", "proportional")


def heads_over_ranks(pair: Pair) -> Iterator[str]:
    """Check that the attention heads of each model on a Target replica divide among its ranks."""
    ranks = pair.config.target.tensor_parallel_size
    if ranks <= 1:
        return
    drafts_on_one_rank = pair.config.speculation.options.get("draft_tensor_parallel_size") == 1
    sharded = [pair.target] if drafts_on_one_rank else pair.loaded_by(is_drafter=False)

    for checkpoint in sharded:
        undivided = _undivided_heads(checkpoint, ranks)
        if undivided is None:
            continue
        fitting = [str(size) for size in _RANKS_TO_SUGGEST if _undivided_heads(checkpoint, size) is None]
        fix = f"set that to {' or '.join(fitting)}"
        if checkpoint is not pair.target:
            fix += ", or use `placement: disaggregated`"
        yield f"{checkpoint.key}: its {undivided} do not divide by tensor_parallel_size {ranks}; {fix}"


def _undivided_heads(checkpoint: Checkpoint, ranks: int) -> str | None:
    """Describe the heads that cannot be shared among this many ranks, or return None if all can."""
    heads = checkpoint.number("num_attention_heads", "n_head")
    if heads % ranks != 0:
        return f"{heads} heads"
    # With fewer key/value heads than ranks, each head is copied to the same number of ranks.
    kv_heads = checkpoint.text.get("num_key_value_heads") or heads
    if kv_heads % ranks != 0 and ranks % kv_heads != 0:
        return f"{kv_heads} key/value heads"
    return None


def vocabulary_size(pair: Pair) -> Iterator[str]:
    """Check that the drafter's vocabulary is as large as the target's."""
    drafter_size = pair.drafter.number("vocab_size")
    target_size = pair.target.number("vocab_size")
    if drafter_size == target_size:
        return

    # A DSpark drafter, or one that maps its own ids to the target's, may pad its table further.
    maps_its_ids = pair.drafter.setting("draft_vocab_size") not in (None, drafter_size)
    may_pad = pair.config.speculation.method == "dspark" or maps_its_ids
    if may_pad and target_size < drafter_size < target_size + _MOST_PADDING_TOKENS:
        return
    yield (
        f"speculation.model: a vocabulary of {drafter_size:,} tokens does not match the target's "
        f"{target_size:,}; {_SAME_FAMILY}"
    )


def tokenizer(pair: Pair) -> Iterator[str]:
    """Check that each token id means the same to both. A drafter without a tokenizer uses the target's."""
    if not pair.drafter.file("tokenizer.json"):
        return
    drafter_ids = pair.drafter.vocabulary
    target_tokens = {token_id: token for token, token_id in pair.target.vocabulary.items()}
    differing = [
        token
        for token, token_id in drafter_ids.items()
        if token_id in target_tokens and target_tokens[token_id] != token
    ]
    if differing:
        token = differing[0]
        token_id = drafter_ids[token]
        yield (
            f"speculation.model: its tokenizer differs from the target's in {len(differing):,} ids: "
            f"{token_id} is {token!r}, not {target_tokens[token_id]!r}; {_SAME_FAMILY}"
        )


def hidden_size(pair: Pair) -> Iterator[str]:
    """Check that a head was trained on hidden states as wide as the target's."""
    stated = pair.drafter.setting("target_hidden_size", "backbone_hidden_size")
    trained_size = stated or pair.drafter.number("hidden_size")
    target_size = pair.target.number("hidden_size")
    if trained_size != target_size:
        yield (
            f"speculation.model: hidden size {trained_size} does not match the target's {target_size}; "
            f"{OTHER_DRAFTER}"
        )


def layer_ids(pair: Pair) -> Iterator[str]:
    """Check that the target has the layers that a head reads, and that the head takes that many."""
    drafter = pair.drafter
    depth = layer_count(pair.target)
    if drafter.setting("use_aux_hidden_state") is False:  # it reads only the last hidden state
        return

    ids = layers_read(pair)
    targets_ids = range(depth + 1)  # the embedding's output, and then each layer's
    if any(layer_id not in targets_ids for layer_id in ids) or len(set(ids)) < len(ids):
        yield (
            f"speculation.model: layer ids {ids} are not {len(ids)} different ones of the target's {depth} "
            f"layers; {OTHER_DRAFTER}"
        )

    # `fc` fuses those hidden states into one: [drafter's hidden size, len(ids) * width]
    width = drafter.setting("target_hidden_size") or drafter.number("hidden_size")
    fc = drafter.tensors.get("fc.weight") or drafter.tensors.get("encoder.fc.weight")
    if fc is None or drafter.setting("quantization_config"):  # packed weights have other shapes
        return
    fused_width = fc.shape[-1]
    if fused_width != len(ids) * width:
        yield (
            f"speculation.model: it names {len(ids)} layer ids, but fc.weight takes {fused_width / width:g} "
            f"hidden states; {RESTORE_CONFIG}"
        )


def drafter_context(pair: Pair) -> Iterator[str]:
    """Check that a drafter with a short context would not shorten the target's too."""
    limit, rope_type = _context_and_rope_type(pair.drafter)
    asked = pair.config.speculation.options.get("max_model_len")
    if isinstance(asked, int) and asked > limit:
        yield f"speculation.max_model_len: {asked:,} is past the drafter's context of {limit:,}; remove it"
        return
    if limit >= pair.context:
        return

    is_head = pair.config.speculation.method != "draft_model"  # a head takes the target's positions
    can_be_extended = rope_type in _EXTENSIBLE_ROPE_TYPES and (is_head or _is_rotary(pair.drafter))
    cause = f"speculation.model: its context of {limit:,} tokens is less than the target's {pair.context:,}"
    if pair.is_remote or can_be_extended:
        yield Advice(f"{cause}, so longer requests gain little from it; they still complete")
    else:
        yield (
            f"{cause}, and vLLM would cut every request to that; set target.engine_args.max_model_len to "
            f"{limit}, or use `placement: disaggregated`"
        )


def _context_and_rope_type(drafter: Checkpoint) -> tuple[int, str]:
    """Return its context, as lengthened by YaRN if it uses that, and the kind of its rotary positions."""
    context = context_of(drafter)
    rope = drafter.text.get("rope_parameters") or drafter.text.get("rope_scaling") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    original_context = rope.get("original_max_position_embeddings")
    if rope_type == "yarn" and original_context:
        context = max(context, int(original_context * rope.get("factor", 1)))
    return context, rope_type


def _is_rotary(drafter: Checkpoint) -> bool:
    text = drafter.text
    if text.get("rope_parameters") or text.get("rope_scaling") or "rope_theta" in text:
        return True
    return text.get("model_type") in PLAIN_MODEL_TYPES


def borrowed_tensors(pair: Pair) -> Iterator[str]:
    """Check that a remote drafter can load the target's embedding and `lm_head`, unless it has its own."""
    if not pair.is_remote:
        return
    for part in BORROWABLE_PARTS:
        if pair.separate and any(part in name for name in pair.separate.tensors):
            continue
        name = borrowable(part, pair.target.tensors)
        if name is None:
            yield f"model: the drafter borrows its {part}, which is absent; {COLOCATE}"
        elif pair.target.tensors[name].dtype not in UNQUANTISED_DTYPES:
            yield f"model: the drafter borrows its {part}, which is quantised; {COLOCATE}"


# The checks for any head that reads several of the target's layers.
FOR_A_HEAD = (vocabulary_size, tokenizer, hidden_size, layer_ids, drafter_context, borrowed_tensors)
