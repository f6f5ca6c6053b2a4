"""What can be learnt about a checkpoint, by folder or hub name, without loading it.

The hub's library is imported late, since it reads its environment as it is imported.
"""

import contextlib
import json
import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.memory import ModelSize

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
PICKLE = "pytorch_model.bin"  # as the authors of EAGLE publish their drafters


class UnreadError(Exception):
    """The fact cannot be learnt here, which says nothing against the checkpoint."""


class Stored(NamedTuple):
    file: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Checkpoint:
    """Reading raises `DeployError` if it is absent or damaged, and `UnreadError` if that cannot be told."""

    key: str  # the configuration's, for messages
    name: str
    revision: str | None = None
    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)
    offline: bool = False
    subfolder: str | None = None

    @property
    def location(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    def inside(self, subfolder: str) -> "Checkpoint":
        """The drafter that this target keeps in a subfolder."""
        return replace(self, key="speculation.subfolder", subfolder=subfolder)

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def error(self, message: str) -> DeployError:
        return DeployError(f"{self.key}: {message}")

    def file(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if the checkpoint has none of that name."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        name = f"{self.subfolder}/{name}" if self.subfolder else name
        if self.is_folder:
            return path if (path := Path(self.name, name)).is_file() else None
        with self._asking_the_hub():
            if known := try_to_load_from_cache(self.name, name, self.cache_dir, self.revision):
                return Path(known) if isinstance(known, str) else None
            self._require_download()
            with contextlib.suppress(RemoteEntryNotFoundError):
                options: dict[str, Any] = {"cache_dir": self.cache_dir, "token": self.token}
                return Path(hf_hub_download(self.name, name, revision=self.revision, **options))
        return None

    @cached_property
    def config(self) -> dict[str, Any]:
        if (config := self._json("config.json")) is not None:
            return config
        if self.subfolder or (self.is_folder and not self.file("params.json")):
            raise self.error(f"the folder {self.location!r} holds no config.json")
        raise UnreadError(f"{self.name} has no config.json")

    @property
    def text(self) -> dict[str, Any]:
        """The configuration of its decoder, which multimodal and `speculators` checkpoints nest."""
        nested = (self.config.get(key) for key in ("text_config", "transformer_layer_config", "llm_config"))
        return next(filter(None, nested), self.config)

    @property
    def architecture(self) -> str:
        return str(next(iter(self.config.get("architectures") or ()), "model of no named architecture"))

    @property
    def format_names(self) -> str:
        """Its architecture, and its algorithm if `speculators` wrote it, in lower case."""
        return f"{self.architecture} {self.config.get('speculators_model_type', '')}".lower()

    def setting(self, *keys: str) -> Any:
        """The first of these that is set, wherever a published format keeps it, or None."""
        places = (self.config.get("dflash_config"), self.config.get("eagle_config"), self.config, self.text)
        found = (place.get(key) for key in keys for place in places if place)
        return next((value for value in found if value is not None), None)

    def number(self, *keys: str) -> int:
        if not isinstance(value := next(filter(None, map(self.text.get, keys)), None), int):
            raise UnreadError(f"{self.name} does not state its {keys[0]}")
        return value

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Each ordinary token's id. Added tokens are left out, since fine-tuning renames them."""
        if not (tokenizer := self._json("tokenizer.json")):
            raise UnreadError(f"{self.name} has no tokenizer.json")
        tokens = tokenizer["model"]["vocab"]
        ids = tokens if isinstance(tokens, dict) else {entry[0]: index for index, entry in enumerate(tokens)}
        added = {token["id"] for token in tokenizer.get("added_tokens", ())}
        return {token: index for token, index in ids.items() if index not in added}

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """From the safetensors headers alone."""
        if not (files := self._local_files()) and not self.is_folder:
            return self._hub_tensors()
        if not files:
            if any(path.suffix in (".bin", ".pt", ".pth", ".gguf") for path in Path(self.location).iterdir()):
                raise UnreadError(f"{self.location} is not in the safetensors format")
            raise self.error(
                f"the folder {self.location!r} holds no weights; download its *.safetensors files"
            )
        found = {name: stored for path in files for name, stored in self._header(path)}
        index = self._json(_INDEX) if (files[0].parent / _INDEX).exists() else None
        if absent := sorted((index or {}).get("weight_map", {}).keys() - found.keys()):
            raise self.error(f"its index lists {absent[0]}, which no file holds; download it again")
        return found

    def weights_by_dtype(self, wanted: Callable[[str], bool] = bool) -> Counter[str]:
        """Of the tensors whose names are `wanted`. Empty if its headers cannot be read."""
        counts = Counter[str]()
        with contextlib.suppress(UnreadError, DeployError):
            for name in filter(wanted, self.tensors):
                counts[self.tensors[name].dtype] += math.prod(self.tensors[name].shape)
        return counts

    def weight_bytes(self, wanted: Callable[[str], bool] = bool) -> int:
        """On a GPU, where vLLM loads float32 weights as 16 bits. 0 if unknown."""
        total = 0
        for dtype, count in self.weights_by_dtype(wanted).items():
            bits = 16 if dtype == "F32" else int(match[0]) if (match := re.search(r"\d+", dtype)) else 8
            total += count * bits // 8
        return total

    def size(self) -> ModelSize | None:
        with contextlib.suppress(UnreadError, DeployError, KeyError, TypeError):
            weights = self.weight_bytes()
            if not weights and (pickle := self.local_pickle()):
                weights = pickle.stat().st_size
            return ModelSize.from_config(self.text, weights) if weights else None
        return None

    def local_pickle(self) -> Path | None:
        """Its weights in PyTorch's own format, if they are on this machine."""
        with contextlib.suppress(UnreadError):
            return replace(self, offline=True).file(PICKLE)
        return None

    def read_ahead(self) -> None:
        """Bring the weights into the page cache in the background, while vLLM is being imported."""

        def read() -> None:
            buffer = bytearray(64 << 20)
            with contextlib.suppress(OSError, DeployError, UnreadError):
                for path in self._local_files():
                    with path.open("rb", buffering=0) as file:
                        while file.readinto(buffer):
                            pass

        threading.Thread(target=read, name="foredraft-read-ahead", daemon=True).start()

    def _json(self, name: str) -> dict[str, Any] | None:
        try:
            return {**json.loads(path.read_bytes())} if (path := self.file(name)) else None
        except DeployError:
            raise
        except (OSError, ValueError, TypeError) as error:
            raise self.error(f"cannot read {name} of {self.location!r}: {error}") from None

    def _local_files(self) -> list[Path]:
        """Its safetensors files, or none if the hub has yet to send some."""
        if not (config := self.file("config.json")):
            return []
        folder = config.parent
        if not (folder / _INDEX).exists():
            return sorted(folder.glob("*.safetensors" if self.is_folder else _SINGLE))
        files = [
            folder / name for name in sorted({*(self._json(_INDEX) or {}).get("weight_map", {}).values()})
        ]
        return files if self.is_folder or all(map(Path.exists, files)) else []

    def _header(self, path: Path) -> list[tuple[str, Stored]]:
        try:
            with path.open("rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 100 << 20)))
                room = path.stat().st_size - file.tell()
            header.pop("__metadata__", None)
            if any(entry.get("data_offsets", (0, 0))[1] > room for entry in header.values()):
                raise ValueError
            return [(name, Stored(path.name, e["dtype"], tuple(e["shape"]))) for name, e in header.items()]
        except FileNotFoundError:
            raise self.error(f"{path} is missing; download it") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise self.error(f"{path} is cut short or damaged; download it again") from None

    def _hub_tensors(self) -> dict[str, Stored]:
        from huggingface_hub import get_safetensors_metadata, parse_safetensors_file_metadata

        self._require_download()
        access: dict[str, Any] = {"revision": self.revision, "token": self.token, "timeout": 20}
        try:
            if self.subfolder:
                path = f"{self.subfolder}/{_SINGLE}"
                headers = {_SINGLE: parse_safetensors_file_metadata(self.name, path, **access)}
            else:
                headers = get_safetensors_metadata(self.name, **access).files_metadata
        except Exception as error:  # another format, most often
            raise UnreadError(
                f"the hub gave no tensor list for {self.location}: {type(error).__name__}"
            ) from None
        return {
            name: Stored(file, tensor.dtype, tuple(tensor.shape))
            for file, header in headers.items()
            for name, tensor in header.tensors.items()
        }

    def _require_download(self) -> None:
        if self.offline:
            raise UnreadError(f"{self.name} is not downloaded")

    @contextlib.contextmanager
    def _asking_the_hub(self) -> Iterator[None]:
        from huggingface_hub.errors import HfHubHTTPError, HFValidationError
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        if "://" in self.name or Path(self.name).is_file() or re.fullmatch(r"[^/]+/[^/]+:\w+", self.name):
            raise UnreadError(f"{self.name} is in a place or format that only vLLM resolves")
        try:
            validate_repo_id(self.name)
            yield
        except UnreadError:
            raise
        except HFValidationError:
            raise self.error(
                f"{self.name!r} is neither a folder nor a hub name such as Qwen/Qwen3-8B"
            ) from None
        except Exception as error:  # the hub's HTTP library raises its own kinds
            refusal = next((e for e in (error, error.__cause__) if isinstance(e, HfHubHTTPError)), None)
            if refusal is None:
                raise self.error(
                    f"{self.name!r} is not a folder, and the hub is unreachable: {error}"
                ) from None
            raise self.error(
                f"{self.name!r} is not a folder, and the Hugging Face hub answered "
                f"{refusal.response.status_code}; check the spelling, and set HF_TOKEN if it is gated or "
                "private"
            ) from None
