"""The simulator's model of Serve's autoscaling, against Ray's own code."""

import math
import random
from types import SimpleNamespace

from foredraft.cluster.simulation.serve import Delays, RequestCount, damped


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


def test_only_a_pool_of_one_goes_to_zero_as_in_ray():
    from ray.serve.autoscaling_policy import _apply_delay_logic
    from ray.serve.config import AutoscalingConfig

    config = AutoscalingConfig(min_replicas=0, max_replicas=9, downscale_delay_s=0)
    for wanted in (3, 1):
        assert Delays(up=0, down=0).apply(0, wanted, now=0) == _apply_delay_logic(0, wanted, config, {}, 0)[0]


def test_the_simulators_damping_is_rays():
    from ray.serve.autoscaling_policy import _apply_scaling_factors
    from ray.serve.config import AutoscalingConfig

    for factor in (0.3, 1):
        config = AutoscalingConfig(upscaling_factor=factor, downscaling_factor=factor)
        for running in range(12):
            for desired in (0, 0.4, 3, 6.5, 7.2, 40):
                assert damped(desired, running, factor) == _apply_scaling_factors(desired, running, config)
