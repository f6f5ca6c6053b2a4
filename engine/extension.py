"""What Foredraft adds to vLLM's worker class."""

from typing import Any

from vllm.distributed import get_pp_group, get_tp_group

from foredraft.drafters.confidence import trim_by_confidence, use_confidence_head
from foredraft.engine.remote import send_prompts_first
from foredraft.engine.slots import allow_empty_slots, allow_rest, skip_empty_slots
from foredraft.engine.timing import StepTimer
from foredraft.engine.verifier import verify_by_matching


class WorkerExtension:
    def init_worker_extension(self: Any) -> None:
        runner = self.model_runner
        is_remote, on_cpu = hasattr(runner.speculator, "use_drafter"), runner.device.type == "cpu"
        trims = on_cpu and self.vllm_config.additional_config["foredraft"]["confidence"]
        if trims and not is_remote:
            use_confidence_head(runner.speculator)
        if trims:
            trim_by_confidence(runner.speculator)
        if is_remote or trims:
            allow_empty_slots(runner)
            if on_cpu:
                skip_empty_slots(runner)
        if is_remote and self.vllm_config.additional_config["foredraft"]["overlap"]:
            send_prompts_first(runner)
        if runner.speculator is not None:
            verify_by_matching(self.vllm_config)
            allow_rest(runner)
        if get_pp_group().is_last_rank and get_tp_group().rank_in_group == 0:
            StepTimer(runner, self.vllm_config.additional_config["foredraft"]["capture_text"])

    def use_drafter(self: Any, *address: Any) -> bool:
        return bool(self.model_runner.speculator.use_drafter(*address))
