"""The models behind one endpoint: which of them a request means, and the list that `/v1/models` gives."""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, TypeVar

from foredraft.cluster.config import Config
from foredraft.cluster.config.model_names import adapters, base_names
from foredraft.deployments.messages import RefusalError

_MOST_QUOTED_CHARACTERS = 128
# With either of these, a target answers to names that its config does not have.
_ANY_NAME_VARIABLES = ("VLLM_SKIP_MODEL_NAME_VALIDATION", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
_CREATED = int(time.time())
_PERMISSION = {  # vLLM gives every model the same one
    "id": "modelperm-foredraft",
    "object": "model_permission",
    "created": _CREATED,
    "allow_create_engine": False,
    "allow_sampling": True,
    "allow_logprobs": True,
    "allow_search_indices": False,
    "allow_view": True,
    "allow_fine_tuning": False,
    "organization": "*",
    "group": None,
    "is_blocking": False,
}


class Listed(Protocol):
    """What the catalogue needs of a `ServedModel`."""

    app: str

    @property
    def config(self) -> Config: ...
    @property
    def names(self) -> list[str]: ...
    @property
    def names_in_service(self) -> Collection[str]: ...
    @property
    def max_model_len(self) -> int | None: ...


Model = TypeVar("Model", bound=Listed)


def choose_model(
    request: Mapping[str, object], models: Sequence[Model], absent: Sequence[str], is_unsure: bool = False
) -> Model:
    """Return the first model that has the request's `model` among its names, or raise `RefusalError`.

    `absent` names the applications that should be behind the endpoint, and are not running. With `is_unsure`,
    one of them may have the model after all, so the client is told to try again.
    """
    name = request.get("model")
    is_only_one = len(models) == 1 and not absent
    if is_only_one and (not name or not isinstance(name, str) or _takes_any_name(models[0].config)):
        return models[0]  # whose target says what is wrong with a name that is no text
    for model in models:
        if name in model.names:
            return model

    not_running = f" These applications are not running: {', '.join(absent)}." if absent else ""
    if not models:
        raise RefusalError(503, f"No model is being served yet.{not_running}", retry_seconds=5)
    if is_unsure and name:
        raise RefusalError(503, "The gateway has yet to learn of some models.", retry_seconds=1)
    names = dict.fromkeys(each for model in models for each in model.names)
    choices = f"The models are: {', '.join(names)}.{not_running}"
    if not name or not isinstance(name, str):
        raise RefusalError(
            400, f"`model` must name a model, since there are several. {choices}", param="model"
        )
    quoted = name[:_MOST_QUOTED_CHARACTERS]
    raise RefusalError(404, f"The model `{quoted}` does not exist. {choices}", param="model")


def list_models(models: Sequence[Listed]) -> dict[str, object]:
    """Return the answer of `/v1/models`, in the shape that vLLM gives it."""
    cards: dict[str, dict[str, object]] = {}
    for model in models:
        configured = _configured_cards(model)
        # During a rollout, the config is ahead of the targets.
        for name in model.names_in_service or configured:
            cards.setdefault(name, configured.get(name) or _card(name, name, None, model.max_model_len))
    return {"object": "list", "data": list(cards.values())}


def _configured_cards(model: Listed) -> dict[str, dict[str, object]]:
    names = base_names(model.config)
    cards = {name: _card(name, model.config.model, None, model.max_model_len) for name in names}
    for adapter in adapters(model.config):
        cards[adapter.name] = _card(adapter.name, adapter.path, adapter.base_model_name or names[0], None)
    return cards


def _card(name: str, root: str, parent: str | None, max_model_len: int | None) -> dict[str, object]:
    return {
        "id": name,
        "object": "model",
        "created": _CREATED,
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": max_model_len,
        "permission": [_PERMISSION],
    }


def _takes_any_name(config: Config) -> bool:
    values = [config.target.env.get(name) or os.environ.get(name, "") for name in _ANY_NAME_VARIABLES]
    return any(value.strip().lower() in ("1", "true") for value in values)
