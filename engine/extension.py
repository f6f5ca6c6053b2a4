"""What Foredraft adds to vLLM's worker class."""

from typing import Any

from vllm.distributed import get_pp_group, get_tp_group

from foredraft.engine.timing import StepTimer


class WorkerExtension:
    def init_worker_extension(self: Any) -> None:
        runner = self.model_runner
        if hasattr(runner.speculator, "use_drafter"):
            from foredraft.engine.remote import allow_empty_slots

            allow_empty_slots(runner)
        if get_pp_group().is_last_rank and get_tp_group().rank_in_group == 0:
            StepTimer(runner)

    def use_drafter(self: Any, *address: Any) -> bool:
        return bool(self.model_runner.speculator.use_drafter(*address))
