"""The blank drafter, with which an application that learns from nothing starts its engines.

An engine's graphs fix its drafter's shape, so that shape must be known before anything has been learnt. It
follows from the target's config.json alone, and every node works it out for itself. The blank is a real
checkpoint in the format of `speculators`, whose weights are next to all 0. It is never asked for a draft.
"""

import hashlib
import json
import math
import os
import struct
import tempfile
from pathlib import Path

from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.headers import SINGLE_FILE

TRAINED_LENGTH = 3  # the drafts of a proposal that training unrolls

_SPECULATORS_VERSION = "0.9.0"
_LEAST_TARGET_LAYERS = 2
# With this many tokens for each of its hidden values, the drafter's head costs about as much as its layer.
_DRAFT_TOKENS_PER_WIDTH = 8
_MOST_DRAFT_TOKENS = 32_768
_USUAL_HEAD_SIZES = (32, 64, 96, 128, 256)
_BYTES_OF = {"BF16": 2, "I64": 8, "BOOL": 1}
_HEADER_ALIGNMENT = 8
_BFLOAT16_ONE = b"\x80\x3f"

_Shapes = dict[str, tuple[str, list[int]]]  # each tensor's type and shape, by its name


def blank_drafter(target: Checkpoint, draft_vocab_size: int | None) -> Checkpoint | None:
    """Return the blank drafter for a target, or None if the target's config.json cannot be read here."""
    try:
        require_a_shape(target)
    except (UnreadError, DeployError):  # the review meets the same error, and reports it
        return None
    layer = _decoder_layer(target)
    layer_ids = _layers_to_read(target.number("num_hidden_layers", "n_layer"))
    by_size = min(_DRAFT_TOKENS_PER_WIDTH * target.number("hidden_size"), _MOST_DRAFT_TOKENS)
    draft_tokens = min(draft_vocab_size or by_size, target.number("vocab_size"))
    config = speculators_config(target, layer, layer_ids, draft_tokens) | {"fc_norm": True}
    text = json.dumps(config, indent=2, sort_keys=True)

    # The name is the same at every start, since it is part of the key of vLLM's compile cache.
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    blank = Checkpoint(key="learning", name=str(cache / "foredraft" / f"blank-eagle3-{digest}"))
    if not blank.is_folder:
        shapes = _shapes(target, len(layer_ids), draft_tokens)
        try:
            _write(Path(blank.name), text, shapes)
        except OSError as error:
            raise blank.error(f"cannot write {blank.name}: {error.strerror}; set XDG_CACHE_HOME") from None
    return blank


def require_a_shape(target: Checkpoint) -> None:
    """Raise as reading the target's config.json does, or `DeployError` if no shape follows from it."""
    _ = target.config
    try:
        _decoder_layer(target)
        depth = target.number("num_hidden_layers", "n_layer")
    except UnreadError as error:
        raise target.error(
            f"no drafter can be made from nothing, since {error}; name one to start from"
        ) from None
    if depth < _LEAST_TARGET_LAYERS:
        raise target.error("it has one layer, and EAGLE-3 reads three hidden states")


def speculators_config(
    target: Checkpoint, layer: dict[str, object], layer_ids: list[int], draft_tokens: int
) -> dict[str, object]:
    """Return the config.json of an EAGLE-3 drafter with this decoder `layer`, as `speculators` writes it."""
    proposals = {"proposal_type": "greedy", "speculative_tokens": TRAINED_LENGTH}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": _SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposals],
            "verifier": {"architectures": [target.architecture], "name_or_path": target.name},
        },
        "dtype": "bfloat16",
        "draft_vocab_size": draft_tokens,
        "eagle_aux_hidden_state_layer_ids": layer_ids,
        "norm_before_residual": True,
        "transformer_layer_config": layer,
    }


def _layers_to_read(depth: int) -> list[int]:
    """Return a low, a middle and a high layer: vLLM's own choice, if the target is deep enough for that."""
    low, middle, high = 2, depth // 2, depth - 3
    if low < middle < high:
        return [low, middle, high]
    return [1, middle, depth - 1] if middle > 1 else [0, 1, depth]


def _attention_shape(target: Checkpoint) -> tuple[int, int, int]:
    """Return the heads, the key/value heads and the head size: the target's, if a Llama layer can have them.

    The drafter's layer then takes as much of the KV cache as one of the target's, and splits as evenly.
    """
    width = target.number("hidden_size")
    heads = target.number("num_attention_heads", "n_head")
    head_size = target.text.get("head_dim") or width // heads
    if head_size in _USUAL_HEAD_SIZES and width % heads == 0 and "kv_lora_rank" not in target.text:
        return heads, target.text.get("num_key_value_heads") or heads, head_size
    heads = math.gcd(width, 32)
    return heads, math.gcd(heads, 8), 128


def _feed_forward_width(target: Checkpoint) -> int:
    """Return the target's own, unless that is the width of one of its experts."""
    width = target.number("hidden_size")
    stated = target.text.get("intermediate_size")
    return stated if isinstance(stated, int) and stated >= 2 * width else 3 * width


def _decoder_layer(target: Checkpoint) -> dict[str, object]:
    """Return the configuration of the drafter's one layer, which is Llama's whatever the target is."""
    heads, kv_heads, head_size = _attention_shape(target)
    rope = target.text.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or target.text.get("rope_theta") or 10_000
    return {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.number("hidden_size"),
        "intermediate_size": _feed_forward_width(target),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "vocab_size": target.number("vocab_size"),
        "max_position_embeddings": target.number("max_position_embeddings", "n_positions"),
        "rope_parameters": {"rope_type": "default", "rope_theta": float(theta)},
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _shapes(target: Checkpoint, layers_read: int, draft_tokens: int) -> _Shapes:
    """Return the drafter's tensors. It borrows the target's embedding, and its head unless that is pruned."""
    width = target.number("hidden_size")
    vocab = target.number("vocab_size")
    inner = _feed_forward_width(target)
    heads, kv_heads, head_size = _attention_shape(target)
    weights = {
        "fc": [width, layers_read * width],
        "layers.0.self_attn.q_proj": [heads * head_size, 2 * width],
        "layers.0.self_attn.k_proj": [kv_heads * head_size, 2 * width],
        "layers.0.self_attn.v_proj": [kv_heads * head_size, 2 * width],
        "layers.0.self_attn.o_proj": [width, heads * head_size],
        "layers.0.mlp.gate_proj": [inner, width],
        "layers.0.mlp.up_proj": [inner, width],
        "layers.0.mlp.down_proj": [width, inner],
        "layers.0.input_layernorm": [width],
        "layers.0.hidden_norm": [width],
        "layers.0.post_attention_layernorm": [width],
        "norm": [width],
    }
    weights |= {f"fc_norm.{index}": [width] for index in range(layers_read)}
    shapes: _Shapes = {f"{name}.weight": ("BF16", shape) for name, shape in weights.items()}
    if draft_tokens == vocab:
        return shapes
    head: _Shapes = {"lm_head.weight": ("BF16", [draft_tokens, width])}
    return {"d2t": ("I64", [draft_tokens])} | shapes | head | {"t2d": ("BOOL", [vocab])}


def _write(folder: Path, config: str, shapes: _Shapes) -> None:
    """Write a checkpoint of zeros. They are holes in the file, which take neither time nor room.

    Each matrix has a single 1, since quantising it would otherwise give it a scale of 0.
    """
    header = {}
    matrix_offsets = []
    end = 0
    for name, (dtype, shape) in shapes.items():
        size = math.prod(shape) * _BYTES_OF[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        if len(shape) == 2:
            matrix_offsets.append(end)
        end += size
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % _HEADER_ALIGNMENT)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "blank")
        partial.mkdir()
        (partial / "config.json").write_text(config)
        with (partial / SINGLE_FILE).open("wb") as file:
            file.write(struct.pack("<Q", len(encoded)) + encoded)
            start = file.tell()
            file.truncate(start + end)
            for offset in matrix_offsets:
                file.seek(start + offset)
                file.write(_BFLOAT16_ONE)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # or else another replica on this node was quicker
                raise
