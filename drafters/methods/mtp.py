"""Native MTP: the target's own head drafts token by token from its last hidden state."""

import re
from collections.abc import Iterator

from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.pair import Pair, layer_count
from foredraft.drafters.methods import checks
from foredraft.drafters.methods.method import Method

_OTHER_METHOD = "use eagle3, dflash or dspark with a drafter trained for it, or suffix"


def modules(checkpoint: Checkpoint) -> int:
    keys = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
    return int(checkpoint.setting(*keys) or 0)


def is_head(name: str, checkpoint: Checkpoint) -> bool:
    """A head is stored under a name of its own, or as layers past the target's last."""
    layer = re.search(r"^(?:model\.|language_model\.)*layers\.(\d+)\.", name)
    return bool(re.search("mtp|nextn", name) or (layer and int(layer[1]) >= layer_count(checkpoint)))


def mtp_head(pair: Pair) -> Iterator[str]:
    owner = pair.drafter
    absent = f"{owner.key}: {owner.name} has no MTP head"
    try:
        head = [name for name in owner.tensors if is_head(name, owner)]
    except UnreadError:
        if modules(owner) or "mtp" in str(owner.config).lower():
            raise
        head = []
    if not head and modules(owner):
        yield f"{absent} among its tensors, as after some quantisation; use the original, or {_OTHER_METHOD}"
    elif not head:
        yield f"{absent}; {_OTHER_METHOD}"
    elif any("markov_head" in name for name in head):
        yield f"{absent}, but DSpark's stages in its place; set `method: dspark`"
    elif layer := next(filter(None, (re.match(r"(.*)\.self_attn\.", name) for name in head)), None):
        yield from checks.report_missing(owner, checks.missing_layer_parts(owner, [layer[1]]))


def proposal_length(pair: Pair) -> Iterator[str]:
    count, length = max(modules(pair.drafter), 1), pair.asked_length
    if length > count and length % count:
        yield f"speculation.num_speculative_tokens: past its {count} MTP modules, use a multiple of {count}"
    if pair.is_remote and min(count, length) > 1:
        yield (
            "speculation.num_speculative_tokens: only the first MTP module runs remotely; use 1, or "
            f"{checks.COLOCATE}"
        )


def hidden_size(pair: Pair) -> Iterator[str]:
    if pair.separate:
        yield from checks.hidden_size(pair)
    if pair.is_remote and (pair.target.setting("hc_mult", "hc_count") or 1) > 1:
        yield f"placement: this MTP head reads several residual streams of the target; {checks.COLOCATE}"


def _longest(pair: Pair) -> int | None:
    if (count := modules(pair.drafter)) > 1:
        return 1 if pair.is_remote else count
    return None


MTP = Method(
    name="mtp",
    vllm_name="mtp",
    takes="last hidden state",
    checkpoint="optional",
    longest=_longest,
    checks=(mtp_head, proposal_length, hidden_size, checks.borrowed_tensors),
)
