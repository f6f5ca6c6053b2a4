"""Download a checkpoint from the hub before vLLM asks for it.

A download that breaks inside vLLM costs a whole start, and Serve allows only a few. Here it can be taken up
again any number of times. vLLM then finds the files in the hub's cache, and fetches any others itself.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from foredraft.drafters.checkpoints.checkpoint import Checkpoint, UnreadError
from foredraft.drafters.checkpoints.headers import SINGLE_FILE

_SMALL_FILES = ("generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja")
_MARK_OF_MISTRAL_FORMAT = "params.json"  # such a repository holds its weights twice, and vLLM chooses
_DOWNLOADS_AT_ONCE = 8


def download(checkpoint: Checkpoint) -> None:
    """Fetch a checkpoint's tokenizer and safetensors files. Raises `PassingError` if the hub is away.

    If the weights are already here the hub is not asked, so a node with a full cache does not wait for it.
    """
    from huggingface_hub.constants import is_offline_mode

    if checkpoint.is_folder or is_offline_mode():
        return
    with contextlib.suppress(UnreadError):  # it is in a place or format that only vLLM resolves
        if not checkpoint.has_local_weights():
            _fetch_files(checkpoint)


def _fetch_files(checkpoint: Checkpoint) -> None:
    for name in _SMALL_FILES:
        checkpoint.file(name)
    if checkpoint.file(_MARK_OF_MISTRAL_FORMAT):
        return

    weight_files = sorted(set(checkpoint.weight_map().values())) or [SINGLE_FILE]
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as executor:
        list(executor.map(checkpoint.file, weight_files))
