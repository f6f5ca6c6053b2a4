"""The `gateway` section: how many gateways run."""

from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from foredraft.cluster.config.section import Section


class Gateways(Section):
    """How the gateways scale. `cluster/placement/gateways.py` fills in a missing bound."""

    min_replicas: PositiveInt | None = None
    max_replicas: PositiveInt | None = None
    target_requests: PositiveInt = 32  # in progress in a mean gateway, beyond which more are added
    upscale_delay_s: NonNegativeFloat = 5
    downscale_delay_s: NonNegativeFloat = 300

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min_replicas and self.max_replicas and self.max_replicas < self.min_replicas:
            raise ValueError(f"max_replicas {self.max_replicas} is below min_replicas {self.min_replicas}")
        return self
