"""Tell whether two replicas of a pool have the same capacity, which is the unit of the pool's history.

A replica that a change leaves running keeps its old values of the settings that concern other pools, while
one that starts later has the new values. The two must agree, so such settings do not count.
"""

import json
import zlib

from foredraft.cluster.config import Config
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.deployments.changing.differences import settings_by_restart


def capacity_basis(config: Config, spec: DeploymentSpec) -> int:
    """Return a digest of the settings that bear on how much a replica of this pool can serve."""
    settings = settings_by_restart(config)
    if spec.is_drafter:
        restarting = settings.drafters
        objectives = [config.drafter.utilisation]
    else:
        restarting = settings.targets
        objectives = [config.slo.ttft_ms, config.slo.tpot_ms]
    # An environment holds secrets, which no digest should give away.
    loaded = {setting.key: setting.new for setting in restarting if ".env." not in setting.key}
    text = json.dumps([spec.hardware.name, loaded, objectives], sort_keys=True)
    return zlib.crc32(text.encode())
