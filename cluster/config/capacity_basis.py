"""Tell whether two configurations give a replica the same capacity, which is the unit of a pool's history."""

import json
import zlib

from foredraft.cluster.config.application import Config
from foredraft.cluster.config.live import SCALING_KEYS

# Every other setting counts, so a new one errs towards forgetting a history.
_OF_NO_BEARING: dict[str, bool | set[str]] = {
    "preset": True,  # it has been applied
    "gateway": True,
    "limits": True,
    "tracing": True,
    "slo": {"attainment"},
    "target": {*SCALING_KEYS, "env"},  # the environment holds secrets, which no digest should give away
    "drafter": {*SCALING_KEYS, "env"},
}


def capacity_basis(config: Config) -> int:
    """Return a digest of the settings that bear on how much a replica can serve within the SLO."""
    settings = config.model_dump(mode="json", exclude=_OF_NO_BEARING)
    return zlib.crc32(json.dumps(settings, sort_keys=True).encode())
