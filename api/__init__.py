"""Speculative decoding on vLLM, across a Ray Serve cluster.

Names load on first use, because every vLLM process that finds our plugins imports this package.
"""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from foredraft.old_paths import OldPathFinder

if TYPE_CHECKING:
    from ray.serve import Application

    from foredraft.batch import BatchInterrupt, BatchProgress
    from foredraft.client import AsyncClient, Client
    from foredraft.cluster.config import Config
    from foredraft.cluster.errors import DeployError
    from foredraft.errors import (
        ForedraftError,
        OverloadedError,
        RequestError,
        TimedOutError,
        UnavailableError,
    )
    from foredraft.results import (
        Acceptance,
        Chunk,
        Generation,
        TokenLogprob,
        ToolCall,
        ToolCallDelta,
        TopLogprob,
    )

__all__ = [
    "Acceptance",
    "AsyncClient",
    "BatchInterrupt",
    "BatchProgress",
    "Chunk",
    "Client",
    "Config",
    "DeployError",
    "ForedraftError",
    "Generation",
    "OverloadedError",
    "RequestError",
    "TimedOutError",
    "TokenLogprob",
    "ToolCall",
    "ToolCallDelta",
    "TopLogprob",
    "UnavailableError",
    "build",
    "gateway",
]

_MODULE_OF_NAME = {
    "Acceptance": "foredraft.results",
    "AsyncClient": "foredraft.client",
    "BatchInterrupt": "foredraft.batch",
    "BatchProgress": "foredraft.batch",
    "Chunk": "foredraft.results",
    "Client": "foredraft.client",
    "Config": "foredraft.cluster.config",
    "DeployError": "foredraft.cluster.errors",
    "ForedraftError": "foredraft.errors",
    "Generation": "foredraft.results",
    "OverloadedError": "foredraft.errors",
    "RequestError": "foredraft.errors",
    "TimedOutError": "foredraft.errors",
    "TokenLogprob": "foredraft.results",
    "ToolCall": "foredraft.results",
    "ToolCallDelta": "foredraft.results",
    "TopLogprob": "foredraft.results",
    "UnavailableError": "foredraft.errors",
}

sys.meta_path.insert(0, OldPathFinder())


def build(args: "Mapping[str, object] | Config | None" = None) -> "Application":
    """Return the Serve application for these arguments. Without any, it serves the default pair."""
    from foredraft.cluster.config import parse_config
    from foredraft.cluster.errors import DeployError
    from foredraft.deployments.startup.builder import build_app
    from foredraft.deployments.startup.refusal import BuildError

    try:
        return build_app(parse_config(args))
    except DeployError as error:
        raise BuildError(error.message) from None


def gateway(args: Mapping[str, object] | None = None) -> "Application":
    """Return a door: the Serve application that serves the `applications` in `args` from one endpoint."""
    from foredraft.cluster.config.door import parse_door_config
    from foredraft.cluster.errors import DeployError
    from foredraft.deployments.startup.builder import build_door
    from foredraft.deployments.startup.refusal import BuildError

    try:
        return build_door(parse_door_config(args))
    except DeployError as error:
        raise BuildError(error.message) from None


def __getattr__(name: str) -> object:
    """Import a public name when it is first used."""
    if name == "app":  # `serve build` takes an application, never a function that makes one
        return build()
    if name in _MODULE_OF_NAME:
        module = import_module(_MODULE_OF_NAME[name])
        return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
