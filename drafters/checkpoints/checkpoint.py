"""What can be learnt about a checkpoint, by folder or hub name, without loading it.

That is its config.json, its tokenizer's vocabulary, and the names, types and shapes of its tensors.
`hub.py` fetches files from the Hugging Face hub, and `headers.py` reads those that hold weights.
"""

import contextlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from foredraft.cluster.errors import DeployError, PassingError
from foredraft.cluster.placement.memory import ModelSize
from foredraft.drafters.checkpoints.errors import BadCheckpointError, HubAwayError, UnreadError
from foredraft.drafters.checkpoints.headers import (
    INDEX_FILE,
    SINGLE_FILE,
    StoredTensor,
    loaded_bytes,
    read_header,
)
from foredraft.drafters.checkpoints.hub import HubRepository

__all__ = ["PICKLE", "Checkpoint", "UnreadError"]

PICKLE = "pytorch_model.bin"  # weights in PyTorch's own format, as the authors of EAGLE publish theirs

_OTHER_WEIGHT_SUFFIXES = (".bin", ".pt", ".pth", ".gguf")
_DECODER_SECTIONS = ("text_config", "transformer_layer_config", "llm_config")
_READ_AHEAD_CHUNK_BYTES = 64 << 20


def _any_tensor(name: str) -> bool:
    return True


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, in a folder or on the hub. Each is read when it is first needed.

    Reading raises `DeployError` if the checkpoint is absent or damaged, `PassingError` if the hub is away,
    and `UnreadError` if this machine cannot tell.
    """

    key: str  # the configuration's key that names it, such as `speculation.model`, for messages
    name: str  # a folder, or a name on the hub
    revision: str | None = None
    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)
    offline: bool = False  # download nothing
    subfolder: str | None = None

    # Where it is

    @property
    def location(self) -> str:
        """Its name, with its subfolder if it has one."""
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def inside(self, subfolder: str) -> "Checkpoint":
        """Return the drafter that this target keeps in a subfolder."""
        return replace(self, key="speculation.subfolder", subfolder=subfolder)

    def error(self, message: str) -> DeployError:
        """Return an error that blames the configuration's key for this checkpoint."""
        return DeployError(f"{self.key}: {message}")

    def file(self, name: str) -> Path | None:
        """Return one of its files, downloaded if need be, or None if it has none of that name."""
        relative_path = f"{self.subfolder}/{name}" if self.subfolder else name
        if self.is_folder:
            path = Path(self.name, relative_path)
            return path if path.is_file() else None
        try:
            with self._blaming_the_key():
                return self._repository.file(relative_path)
        except PassingError:
            # Weights are downloaded last. The cache need not know which files a repository lacks.
            if self._has_cached_weights():
                return None
            raise

    def require_hub(self) -> None:
        """Raise `PassingError` if the checkpoint is on the hub and that is away, whatever the cache holds."""
        if not self.is_folder:
            with self._blaming_the_key():
                self._repository.require_hub()

    # Its configuration and its tokenizer

    @cached_property
    def config(self) -> dict[str, Any]:
        """Its config.json. Each architecture and training library has keys and types of its own there."""
        config = self._read_json("config.json")
        if config is not None:
            return config
        # Mistral's format has a params.json in its place, which only vLLM reads.
        if self.subfolder or (self.is_folder and not self.file("params.json")):
            raise self.error(f"the folder {self.location!r} holds no config.json")
        raise UnreadError(f"{self.name} has no config.json")

    @property
    def text(self) -> dict[str, Any]:
        """The configuration of its text decoder, which multimodal and `speculators` checkpoints nest."""
        for section in _DECODER_SECTIONS:
            nested: dict[str, Any] | None = self.config.get(section)
            if nested:
                return nested
        return self.config

    @property
    def architecture(self) -> str:
        """The name of its model class, for messages and for telling the methods apart."""
        architectures = self.config.get("architectures")
        if not architectures:
            return "model of no named architecture"
        return str(architectures[0])

    @property
    def format_names(self) -> str:
        """Its architecture, and its algorithm if `speculators` wrote it, in lower case."""
        algorithm = self.config.get("speculators_model_type", "")
        return f"{self.architecture} {algorithm}".lower()

    def setting(self, *keys: str) -> Any:
        """Return the value of the first of these keys that is set, or None.

        Each key is looked for in every section where a published format keeps such settings.
        """
        sections = (self.config.get("dflash_config"), self.config.get("eagle_config"), self.config, self.text)
        for key in keys:
            for section in sections:
                if section and section.get(key) is not None:
                    return section[key]
        return None

    def number(self, *keys: str) -> int:
        """Return a dimension of its decoder, from the first of these keys that is set and is not 0."""
        values = [self.text[key] for key in keys if self.text.get(key)]
        if values and isinstance(values[0], int):
            return values[0]
        raise UnreadError(f"{self.name} does not state its {keys[0]}")

    @cached_property
    def quantisation(self) -> dict[str, Any]:
        """How it was quantised, which ModelOpt may keep in a file of its own. It is empty if it was not."""
        with contextlib.suppress(UnreadError, DeployError):
            return self.setting("quantization_config") or self._read_json("hf_quant_config.json") or {}
        return {}

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Each ordinary token's id. Added tokens are left out, since fine-tuning renames them."""
        tokenizer = self._read_json("tokenizer.json")
        if not tokenizer:
            raise UnreadError(f"{self.name} has no tokenizer.json")
        ids = tokenizer["model"]["vocab"]
        if not isinstance(ids, dict):  # a Unigram model lists each token with its score, in the order of ids
            ids = {token: token_id for token_id, (token, _score) in enumerate(ids)}
        added_ids = {token["id"] for token in tokenizer.get("added_tokens", ())}
        return {token: token_id for token, token_id in ids.items() if token_id not in added_ids}

    # Its weights

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Its tensors by name, from the safetensors headers alone."""
        files = self._local_weight_files()
        if files:
            return self._read_headers(files)
        if not self.is_folder:
            return self._repository.tensors(self.subfolder)
        if any(path.suffix in _OTHER_WEIGHT_SUFFIXES for path in Path(self.location).iterdir()):
            raise UnreadError(f"{self.location} is not in the safetensors format")
        raise self.error(f"the folder {self.location!r} holds no weights; download its *.safetensors files")

    def weight_map(self) -> dict[str, str]:
        """Return the file that holds each tensor, according to its index. It is empty without an index."""
        index = self._read_json(INDEX_FILE) or {}
        return dict(index.get("weight_map", {}))

    def has_local_weights(self) -> bool:
        """Return whether its weights are on this machine: all of its safetensors files, or another format."""
        config_file = self.file("config.json")
        if config_file is None:
            return False
        folder = config_file.parent
        has_other_format = any(path.suffix in _OTHER_WEIGHT_SUFFIXES for path in folder.iterdir())
        has_mistrals_format = any(folder.glob("consolidated*.safetensors"))
        return has_other_format or has_mistrals_format or bool(self._local_weight_files())

    def weights_by_dtype(self, wanted: Callable[[str], bool] = _any_tensor) -> Counter[str]:
        """Count the elements of each type, in the tensors whose names are `wanted`.

        The count is empty if the headers cannot be read.
        """
        elements: Counter[str] = Counter()
        with contextlib.suppress(UnreadError, DeployError):
            for name, tensor in self.tensors.items():
                if wanted(name):
                    elements[tensor.dtype] += tensor.elements
        return elements

    def weight_bytes(self, wanted: Callable[[str], bool] = _any_tensor, float_bytes: int = 2) -> int:
        """Return the GPU memory that the `wanted` tensors take, or 0 if the headers cannot be read."""
        elements = self.weights_by_dtype(wanted)
        return sum(loaded_bytes(dtype, count, float_bytes) for dtype, count in elements.items())

    def pickle_bytes(self, float_bytes: int = 2) -> int:
        """Return the same for its pickle, which is taken to hold 16-bit floats, or 0 if none is here."""
        path = self.local_pickle()
        return path.stat().st_size * float_bytes // 2 if path else 0

    def size(self, float_bytes: int = 2) -> ModelSize | None:
        """Return what planning needs to know of its memory, or None if that cannot be learnt."""
        try:
            weight_bytes = self.weight_bytes(float_bytes=float_bytes) or self.pickle_bytes(float_bytes)
            if not weight_bytes:
                return None
            return ModelSize.from_config(self.text, weight_bytes)
        except (UnreadError, DeployError, KeyError, TypeError):  # the last two: an unfamiliar config.json
            return None

    def local_pickle(self) -> Path | None:
        """Return its weights in PyTorch's own format, if they are already on this machine."""
        try:
            return replace(self, offline=True).file(PICKLE)
        except UnreadError:
            return None

    def read_ahead(self) -> None:
        """Bring the weights into the page cache in the background, while vLLM is being imported."""
        threading.Thread(target=self._fill_page_cache, name="foredraft-read-ahead", daemon=True).start()

    # Reading its files

    @property
    def _repository(self) -> HubRepository:
        return HubRepository(
            name=self.name,
            revision=self.revision,
            cache_dir=self.cache_dir,
            token=self.token,
            offline=self.offline,
        )

    @contextlib.contextmanager
    def _blaming_the_key(self) -> Iterator[None]:
        try:
            yield
        except HubAwayError as error:
            raise PassingError(f"{self.key}: {error}") from None
        except BadCheckpointError as error:
            raise self.error(str(error)) from None

    def _has_cached_weights(self) -> bool:
        try:
            return replace(self, offline=True).has_local_weights()
        except UnreadError:
            return False

    def _read_json(self, name: str) -> dict[str, Any] | None:
        """Return the object in one of its JSON files, or None if it has no such file."""
        try:
            path = self.file(name)
            if path is None:
                return None
            return {**json.loads(path.read_bytes())}  # a TypeError, unless the file holds an object
        except DeployError:  # which is a ValueError too
            raise
        except (OSError, ValueError, TypeError) as error:
            raise self.error(f"cannot read {name} of {self.location!r}: {error}") from None

    def _local_weight_files(self) -> list[Path]:
        """Return its safetensors files, or none at all if some have yet to be downloaded from the hub."""
        config_file = self.file("config.json")
        if config_file is None:
            return []
        folder = config_file.parent
        if not (folder / INDEX_FILE).exists():
            pattern = "*.safetensors" if self.is_folder else SINGLE_FILE
            return sorted(folder.glob(pattern))

        names = set(self.weight_map().values())
        files = [folder / name for name in sorted(names)]
        if self.is_folder or all(path.exists() for path in files):
            return files
        return []

    def _read_headers(self, files: list[Path]) -> dict[str, StoredTensor]:
        """Return the tensors in these files, which must include all that its index lists."""
        tensors: dict[str, StoredTensor] = {}
        with self._blaming_the_key():
            for path in files:
                tensors |= read_header(path)

        folder = files[0].parent
        if (folder / INDEX_FILE).exists():
            absent = self.weight_map().keys() - tensors.keys()
            if absent:
                raise self.error(f"its index lists {min(absent)}, which no file holds; download it again")
        return tensors

    def _fill_page_cache(self) -> None:
        chunk = bytearray(_READ_AHEAD_CHUNK_BYTES)
        with contextlib.suppress(OSError, DeployError, UnreadError):
            for path in self._local_weight_files():
                with path.open("rb", buffering=0) as file:
                    while file.readinto(chunk):
                        pass
