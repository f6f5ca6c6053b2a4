"""Native multi-token prediction (MTP): the target's own head drafts from its last hidden state.

The head is trained with the target, and stored in its checkpoint. It has one or more *modules*, each of which
is a decoder layer that proposes one token. For a longer proposal, vLLM runs the modules again.
"""

import re
from collections.abc import Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.pair import Pair, layer_count
from foredraft.drafters.methods import checks, tensors
from foredraft.drafters.methods.method import Method

_OTHER_METHOD = "use eagle3, dflash or dspark with a drafter trained for it, or suffix"

_MODULE_COUNT_KEYS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_layers",
    "num_mtp_modules",
)
_TENSOR_OF_A_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.(?P<index>\d+)\.")
_TENSOR_OF_ATTENTION = re.compile(r"(?P<layer>.*)\.self_attn\.")


def module_count(checkpoint: Checkpoint) -> int:
    """Return how many MTP modules its configuration states, which is 0 if it states none."""
    return int(checkpoint.setting(*_MODULE_COUNT_KEYS) or 0)


def is_head(name: str, checkpoint: Checkpoint) -> bool:
    """Return whether the tensor of this name belongs to the checkpoint's MTP head.

    A head is stored under a name of its own, or as layers past the target's last.
    """
    if "mtp" in name or "nextn" in name:
        return True
    layer = _TENSOR_OF_A_LAYER.match(name)
    return layer is not None and int(layer["index"]) >= layer_count(checkpoint)


def mtp_head(pair: Pair) -> Iterator[str]:
    """Check that the checkpoint holds an MTP head, and that the head's first layer is complete."""
    checkpoint = pair.drafter
    head_names = _head_tensor_names(checkpoint)
    no_head = f"{checkpoint.key}: {checkpoint.name} has no MTP head"
    if not head_names and module_count(checkpoint):
        yield f"{no_head} among its tensors, as after some quantisation; use the original, or {_OTHER_METHOD}"
    elif not head_names:
        yield f"{no_head}; {_OTHER_METHOD}"
    elif any("markov_head" in name for name in head_names):
        yield f"{no_head}, but DSpark's stages in its place; set `method: dspark`"
    else:
        yield from _missing_from_first_layer(checkpoint, head_names)


def _head_tensor_names(checkpoint: Checkpoint) -> list[str]:
    try:
        return [name for name in checkpoint.tensors if is_head(name, checkpoint)]
    except UnreadError:
        # Without its tensors, it is known to have no head only if its configuration never mentions one.
        if module_count(checkpoint) or "mtp" in str(checkpoint.config).lower():
            raise
        return []


def _missing_from_first_layer(checkpoint: Checkpoint, head_names: list[str]) -> Iterator[str]:
    for name in head_names:
        attention = _TENSOR_OF_ATTENTION.match(name)
        if attention:
            absent = tensors.missing_layer_parts(checkpoint, [attention["layer"]])
            yield from tensors.report_missing(checkpoint, absent)
            return


def proposal_length(pair: Pair) -> Iterator[str]:
    """Check that the head's modules can make a proposal of the configured length."""
    modules = max(module_count(pair.drafter), 1)
    length = pair.asked_length
    if length > modules and length % modules != 0:
        yield (
            f"speculation.num_speculative_tokens: past its {modules} MTP modules, use a multiple of {modules}"
        )
    if pair.is_remote and modules > 1 and length > 1:
        yield (
            "speculation.num_speculative_tokens: only the first MTP module runs remotely; use 1, or "
            f"{checks.COLOCATE}"
        )


def hidden_size(pair: Pair) -> Iterator[str]:
    """Check that the head can be given the hidden state that it was trained on."""
    if pair.separate:
        yield from checks.hidden_size(pair)
    if pair.is_remote:
        residual_streams = pair.target.setting("hc_mult", "hc_count") or 1
        if residual_streams > 1:
            yield f"placement: this MTP head reads several residual streams of the target; {checks.COLOCATE}"


def _longest(pair: Pair) -> int | None:
    """Return the limit of a head of several modules: each runs once, and remotely only the first does."""
    modules = module_count(pair.drafter)
    if modules <= 1:
        return None
    return 1 if pair.is_remote else modules


MTP = Method(
    name="mtp",
    vllm_name="mtp",
    takes="last hidden state",
    checkpoint="optional",
    longest=_longest,
    checks=(mtp_head, proposal_length, hidden_size, checks.borrowed_tensors),
)
