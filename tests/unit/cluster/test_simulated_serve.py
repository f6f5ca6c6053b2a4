"""The simulator's model of Serve's autoscaling, against Ray's own code."""

import math
import random
from types import SimpleNamespace

from foredraft.cluster.simulation.serve import Delays, RequestCount


def test_the_simulators_default_policy_and_delays_are_rays():
    from ray.serve.autoscaling_policy import _apply_delay_logic, default_autoscaling_policy
    from ray.serve.config import AutoscalingConfig

    config = AutoscalingConfig(
        target_ongoing_requests=7, upscale_delay_s=4, downscale_delay_s=10, max_replicas=99
    )
    delays = Delays(up=4, down=10)
    rng = random.Random(0)
    rays_state = {}
    replicas = 5
    sizes_seen = set()
    for now in range(2000):
        ongoing = int(60 + 50 * math.sin(now / 40)) + rng.randrange(9)
        stand_in_context = SimpleNamespace(
            current_num_replicas=replicas, config=config, total_num_requests=ongoing
        )
        rays_fraction, _ = default_autoscaling_policy(stand_in_context)
        desired = math.ceil(round(rays_fraction, 9))
        # Ray's policy is given an average, so a new one of ours, with nothing to look back on, must agree.
        assert RequestCount(target_ongoing_requests=7).desired(ongoing, now) == desired

        rays_replicas, rays_state = _apply_delay_logic(desired, replicas, config, rays_state, now)
        replicas = delays.apply(desired, replicas, now)
        assert replicas == rays_replicas
        sizes_seen.add(replicas)
    assert len(sizes_seen) > 8
