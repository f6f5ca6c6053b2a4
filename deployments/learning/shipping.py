"""Send a target's examples to the trainer. What that cannot take is dropped."""

import asyncio

from ray.serve.handle import DeploymentHandle

from foredraft.deployments.background import FailureLog
from foredraft.deployments.learning.calling import call
from foredraft.deployments.target.learning import TargetLearning

_POLL_SECONDS = 1
_ANSWER_SECONDS = 10


async def keep_shipping(learning: TargetLearning, trainer: DeploymentHandle[object], basis: str) -> None:
    """Ship until cancelled. After a refusal nothing is sampled, until the trainer takes an empty shipment."""
    log = FailureLog("Sending examples to the trainer")
    trainer = trainer.options()
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        examples = learning.take_examples()
        if not examples and learning.is_wanted:
            continue
        is_taken = False
        with log.guard():
            is_taken = bool(await call(trainer, "take", basis, examples, seconds=_ANSWER_SECONDS))
        learning.is_wanted = is_taken
        if not is_taken:
            learning.note_dropped(len(examples))
