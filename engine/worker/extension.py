"""What a Target replica adds to vLLM's worker class, whichever that is."""

from typing import TYPE_CHECKING, cast

from foredraft.drafters.hosting.subclassing import rebuild_runner
from foredraft.engine.worker.remote import RemoteSpeculator
from foredraft.engine.worker.runner import TargetRunner
from foredraft.engine.worker.versions import change_version

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


class WorkerExtension:
    """A base that vLLM adds to its worker class. The replica calls its methods through `collective_rpc`."""

    model_runner: TargetRunner

    def init_worker_extension(self) -> None:
        """Replace vLLM's model runner with ours. vLLM calls this before it loads the model."""
        rebuild_runner(cast("Worker", self), TargetRunner)

    def capture_text(self, is_on: bool) -> None:
        """Start or stop reporting the proposed tokens, for traces that hold text."""
        timer = self.model_runner.timer
        if timer is not None:
            timer.capture_text = is_on

    def use_version(self, file: str | None, key: int, present_file: str | None) -> str | None:
        """Change the drafter's weights. See `versions.py`."""
        return change_version(cast("Worker", self), file, key, present_file)

    def use_drafter(self, host: str, port: int, replica: str, node: str) -> bool:
        """Draft with the Drafter replica at `host` and `port`. Return whether it is answering yet."""
        speculator = self.model_runner.speculator
        assert isinstance(speculator, RemoteSpeculator)
        return speculator.use_drafter(host, port, replica, node)
