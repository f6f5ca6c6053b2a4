"""What a Target replica adds to vLLM's worker class, whichever that is."""

from typing import Any

from foredraft.drafters.hosting.subclassing import rebuild_runner
from foredraft.engine.worker.runner import TargetRunner


class WorkerExtension:
    def init_worker_extension(self: Any) -> None:
        rebuild_runner(self, TargetRunner)

    def use_drafter(self: Any, *address: Any) -> bool:
        return bool(self.model_runner.speculator.use_drafter(*address))
