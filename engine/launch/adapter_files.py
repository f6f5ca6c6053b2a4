"""Check the files of a target's LoRA adapters. vLLM would open them only once the model has loaded.

Even then it serves two kinds of fault: it pads the matrices of an adapter that was trained for a narrower
model, and it leaves out those of the embedding and the output head unless it is asked for them.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import get_args

from vllm.config.lora import LoRAConfig, MaxLoRARanks
from vllm.lora.peft_helper import PEFTHelper

from foredraft.cluster.config.model_names import adapters
from foredraft.cluster.errors import DeployError, PassingError
from foredraft.drafters.checkpoints.adapters import open_adapter
from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.errors import BadCheckpointError
from foredraft.drafters.checkpoints.headers import StoredTensor, read_header
from foredraft.drafters.checkpoints.pair import Pair

_SETTINGS_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
_OTHER_WEIGHTS_FILES = ("adapter_model.bin", "adapter_model.pt")

# As PEFT names the matrices of a linear layer. A is [rank, in_features], and B is [out_features, rank].
_LINEAR_MATRIX = re.compile(r"base_model\.model\.(?P<layer>.+)\.lora_(?P<matrix>[AB])\.weight")
_EMBEDDING_OR_HEAD = re.compile(r"\.lora_embedding_[AB]$|\.lm_head\.lora_[AB]\.")


class AdapterError(DeployError):
    """Some adapters cannot be served as they were trained. The message has a line for each."""


def check_adapter_files(pair: Pair, lora: LoRAConfig) -> None:
    """Raise `AdapterError` unless the files of every adapter suit the target and its options."""
    problems: list[str] = []
    for adapter in adapters(pair.config):
        files = open_adapter(pair, adapter)
        try:
            _check_settings(files, lora)
            if files.is_folder:
                _check_weights(files, lora, pair.target)
        except (UnreadError, PassingError):  # the hub may not be asked, or is away, so vLLM will judge
            continue
        except DeployError as error:
            problems.append(str(error))
    if problems:
        raise AdapterError("\n".join(problems))


def changes_embedding_or_head(files: Checkpoint) -> bool:
    """Return whether an adapter's folder is here, and has matrices for the embedding or the output head."""
    path = files.file(_WEIGHTS_FILE) if files.is_folder else None
    return path is not None and any(map(_EMBEDDING_OR_HEAD.search, read_header(path)))


def _check_settings(files: Checkpoint, lora: LoRAConfig) -> None:
    settings = _read_settings(files)
    rank = max([settings.r, *settings.rank_pattern.values()])
    if rank > lora.max_lora_rank:
        enough = [allowed for allowed in get_args(MaxLoRARanks) if allowed >= rank]
        fix = f"set `max_lora_rank: {min(enough)}`" if enough else "merge it into the model"
        raise files.error(f"its rank of {rank} is over max_lora_rank, which is {lora.max_lora_rank}; {fix}")
    try:
        settings.validate_legal(lora)
    except ValueError as error:
        raise files.error(f"vLLM cannot serve it: {error}") from None


def _read_settings(files: Checkpoint) -> PEFTHelper:
    if not files.is_folder and files.name.startswith(("/", ".", "~")):
        raise files.error(f"the folder {files.name!r} does not exist; correct its path")
    path = files.file(_SETTINGS_FILE)
    if path is None:
        raise files.error(f"{files.name!r} holds no {_SETTINGS_FILE}; name the folder that PEFT saved")
    try:
        return PEFTHelper.from_dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise files.error(f"cannot read {_SETTINGS_FILE} of {files.name!r}: {error}") from None


def _check_weights(files: Checkpoint, lora: LoRAConfig, target: Checkpoint) -> None:
    if any(map(files.file, _OTHER_WEIGHTS_FILES)) and not files.file(_WEIGHTS_FILE):
        return
    try:
        matrices = read_header(Path(files.name, _WEIGHTS_FILE))
    except BadCheckpointError as error:
        raise files.error(str(error)) from None

    is_asked_for = lora.enable_embedding_modules or lora.target_modules is not None
    if not is_asked_for and changes_embedding_or_head(files):
        raise files.error(
            "it changes the embedding or the output head, which vLLM would leave out; "
            "set `enable_lora_embedding_modules: true`"
        )
    misfit = next(_misfits(matrices, target), None)
    if misfit is not None:
        raise files.error(f"{misfit}; use an adapter trained for this target")


def _misfits(matrices: Mapping[str, StoredTensor], target: Checkpoint) -> Iterator[str]:
    """Describe each matrix whose size is not that of the target's layer of the same name."""
    is_quantised = target.setting("quantization_config") or target.file("hf_quant_config.json")
    if is_quantised:  # its tensors may be packed into other shapes
        return
    for name, matrix in matrices.items():
        match = _LINEAR_MATRIX.fullmatch(name)
        if match is None or len(matrix.shape) != 2:
            continue
        weight = target.tensors.get(f"{match['layer']}.weight")
        size = matrix.shape[1] if match["matrix"] == "A" else matrix.shape[0]
        # Some architectures store a weight transposed, so either of its sizes will do.
        if weight is not None and size not in weight.shape:
            yield f"its size of {size} for {match['layer']} does not fit the target's {list(weight.shape)}"
