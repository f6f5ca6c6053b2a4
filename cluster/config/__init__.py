"""The arguments of `foredraft:build`. docs/configuration.md describes each key.

Start at `application.py`, whose `Config` holds one model for each section.
"""

from foredraft.cluster.config.application import (
    DEFAULT_DRAFTER,
    DEFAULT_REVISIONS,
    DEFAULT_TARGET,
    Config,
    parse_config,
)
from foredraft.cluster.config.learning import Learning
from foredraft.cluster.config.pools import DrafterPool, HardwareName, Pool, TargetPool
from foredraft.cluster.config.serving import Limits, Slo, Tracing
from foredraft.cluster.config.speculation import Speculation

__all__ = [
    "DEFAULT_DRAFTER",
    "DEFAULT_REVISIONS",
    "DEFAULT_TARGET",
    "Config",
    "DrafterPool",
    "HardwareName",
    "Learning",
    "Limits",
    "Pool",
    "Slo",
    "Speculation",
    "TargetPool",
    "Tracing",
    "parse_config",
]
