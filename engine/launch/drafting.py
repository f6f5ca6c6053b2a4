"""Load a configuration's drafter, for the Drafter deployment."""

from typing import TYPE_CHECKING

from foredraft.drafters.checkpoints.pair import Pair

if TYPE_CHECKING:
    from foredraft.drafters.hosting.hosted import HostedSpeculator


def load_drafter(pair: Pair, on_cpu: bool) -> "HostedSpeculator":
    """Load the drafter of `pair`, and warm it up.

    The imports are late and in this order, so that nothing precedes vLLM's changes to the environment.
    """
    from foredraft.engine.launch.configuration import configure_drafter

    vllm_config = configure_drafter(pair, on_cpu)

    from foredraft.drafters.hosting.hosted import HostedSpeculator

    model = HostedSpeculator(vllm_config)
    model.warm_up()
    return model
