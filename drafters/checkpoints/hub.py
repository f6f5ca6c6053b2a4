"""Reading a model's repository on the Hugging Face hub, through the hub's local cache.

The hub's library is imported late, since it reads its environment variables as it is imported.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from foredraft.drafters.checkpoints.errors import BadCheckpointError, HubAwayError, UnreadError
from foredraft.drafters.checkpoints.headers import SINGLE_FILE, StoredTensor

if TYPE_CHECKING:
    from huggingface_hub.utils import SafetensorsFileMetadata

_CONFIG_FILE = "config.json"
_HEADER_TIMEOUT_SECONDS = 20
_TRY_AGAIN = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_GGUF_NAME = re.compile(r"[^/]+/[^/]+:\w+")  # such as org/model:Q4_K_M


@dataclass(frozen=True, kw_only=True)
class HubRepository:
    """One revision of a repository on the hub, with what it takes to reach it."""

    name: str
    revision: str | None
    cache_dir: str | None
    token: str | None = field(repr=False)
    offline: bool  # use only what the local cache holds

    def file(self, path: str) -> Path | None:
        """Return the local copy of a file, downloaded if need be, or None if there is no such file."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError
        from huggingface_hub.utils import validate_repo_id

        if "://" in self.name or Path(self.name).is_file() or _GGUF_NAME.fullmatch(self.name):
            raise UnreadError(f"{self.name} is in a place or format that only vLLM resolves")

        with self._explaining_errors():
            validate_repo_id(self.name)
            cached = try_to_load_from_cache(self.name, path, cache_dir=self.cache_dir, revision=self.revision)
            if isinstance(cached, str):
                return Path(cached)
            if cached is not None:  # the cache remembers that the repository has no such file
                return None

            self._require_network()
            try:
                downloaded = hf_hub_download(
                    self.name, path, revision=self.revision, cache_dir=self.cache_dir, token=self.token
                )
            except EntryNotFoundError as error:
                if _means_no_such_file(error, path):
                    return None
                raise
            return Path(downloaded)

    def require_hub(self) -> None:
        """Ask the hub about the repository, whatever the cache holds, and raise unless it answers."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        self._require_network()
        with self._explaining_errors():
            url = hf_hub_url(self.name, _CONFIG_FILE, revision=self.revision)
            get_hf_file_metadata(url, token=self.token)

    def tensors(self, subfolder: str | None) -> dict[str, StoredTensor]:
        """Return the tensors of the repository, or of a subfolder of it, fetching only the files' headers."""
        self._require_network()
        try:
            headers = self._fetch_headers(subfolder)
        except Exception as error:  # most often, the weights are in another format
            location = f"{self.name}/{subfolder}" if subfolder else self.name
            raise UnreadError(f"the hub gave no tensor list for {location}: {type(error).__name__}") from None

        tensors: dict[str, StoredTensor] = {}
        for file, header in headers.items():
            for name, tensor in header.tensors.items():
                tensors[name] = StoredTensor(file, tensor.dtype, tuple(tensor.shape))
        return tensors

    def _fetch_headers(self, subfolder: str | None) -> dict[str, "SafetensorsFileMetadata"]:
        """Return each safetensors file's header, by the file's name."""
        from huggingface_hub import get_safetensors_metadata, parse_safetensors_file_metadata

        if subfolder:
            header = parse_safetensors_file_metadata(
                self.name,
                f"{subfolder}/{SINGLE_FILE}",
                revision=self.revision,
                token=self.token,
                timeout=_HEADER_TIMEOUT_SECONDS,
            )
            return {SINGLE_FILE: header}
        metadata = get_safetensors_metadata(
            self.name, revision=self.revision, token=self.token, timeout=_HEADER_TIMEOUT_SECONDS
        )
        return metadata.files_metadata

    def _require_network(self) -> None:
        if self.offline:
            raise UnreadError(f"{self.name} is not downloaded")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn whatever the hub's library raises into a `BadCheckpointError` that says what to do."""
        from huggingface_hub.errors import HFValidationError

        try:
            yield
        except UnreadError:
            raise
        except HFValidationError:
            raise BadCheckpointError(
                f"{self.name!r} is neither a folder nor a hub name such as Qwen/Qwen3-8B"
            ) from None
        except Exception as error:  # the hub's HTTP library raises its own kinds
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> BadCheckpointError:
        """Return what to tell the operator of this error, as a `HubAwayError` if it may pass."""
        from huggingface_hub.constants import is_offline_mode

        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            return BadCheckpointError(f"cannot download {self.name!r} to this machine: {error}")
        opening = f"{self.name!r} is not a folder, and"
        status = _http_status(error)
        if status is None and is_offline_mode():
            return BadCheckpointError(f"{opening} it is not downloaded, while HF_HUB_OFFLINE is set")
        if status is None:
            return HubAwayError(f"{opening} the hub is unreachable: {error.__cause__ or error}")
        if status in _TRY_AGAIN or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return HubAwayError(f"{opening} the Hugging Face hub answered {status}")
        return BadCheckpointError(
            f"{opening} the Hugging Face hub answered {status}; "
            "check the spelling, and set HF_TOKEN if it is gated or private"
        )


def _means_no_such_file(error: Exception, path: str) -> bool:
    """Return whether the repository lacks this file, rather than being absent or closed itself.

    The hub says which in a header. A mirror may send a bare 404 for either, and then the repository counts as
    absent only if the file is its config.json, which is read first.
    """
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if isinstance(error, RemoteEntryNotFoundError):
        return True
    return _http_status(error) == HTTPStatus.NOT_FOUND and path != _CONFIG_FILE


def _http_status(error: Exception) -> int | None:
    """Return the status of the hub's answer behind this error, or None if the hub gave no answer."""
    from huggingface_hub.errors import HfHubHTTPError

    for candidate in (error, error.__cause__):
        if isinstance(candidate, HfHubHTTPError):
            return candidate.response.status_code
    return None
