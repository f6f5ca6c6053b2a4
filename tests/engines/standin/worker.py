"""The CPU worker, starting as vLLM's GPU worker does and reporting what it did."""

import contextlib
from functools import wraps

import torch
from vllm.distributed import GroupCoordinator
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker import gpu_worker

from foredraft.engine.cpu.worker import CpuWorker
from foredraft.engine.marks import marks_of
from foredraft.engine.worker import timing
from foredraft.kernels.gpu import transfer
from tests.engines.standin import graphs, memory, syncs
from tests.engines.standin.platform import gpu_configuration

# Each compiles a kernel or opens a communicator the first time that it meets a kind of argument.
SLOW_AT_FIRST = ((transfer, "pack"), (transfer, "unpack"), (GroupCoordinator, "broadcast"))


def _kind(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype)
    if isinstance(value, list | tuple):
        return [(*tensor.shape[1:], _kind(tensor)) for tensor in value]
    return value if isinstance(value, int | torch.dtype) else None


class StandInWorker(CpuWorker):
    """A CPU worker with the memory profiling, warm-up and graphs of a GPU's."""

    fuses_draft_steps = True  # into one graph, as TRITON_ATTN lets vLLM do
    determine_available_memory = gpu_worker.Worker.determine_available_memory

    def __init__(self, *args, **kwargs):
        self._for_good = contextlib.ExitStack()
        self._for_good.enter_context(gpu_configuration())
        memory.install()
        graphs.install(self.fuses_draft_steps)
        syncs.install()
        timing.HostClock = lambda: timing.DeviceClock(torch.device("cpu"))
        # These compile and tune the GPU's own kernels, and watch its compiler.
        gpu_worker.kernel_warmup = lambda worker: None
        self._maybe_activate_jit_monitor = lambda: None
        self._warm_up_requests = set()
        self._first_uses = []
        self._steps = []
        self._is_watching = False
        for owner, name in SLOW_AT_FIRST:
            setattr(owner, name, self._noting_first_use(getattr(owner, name)))
        super().__init__(*args, **kwargs)

    def init_device(self):
        super().init_device()
        gpu_worker.init_workspace_manager(self.device, 1, gpu_worker._num_workspace_lanes(self.vllm_config))
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.init_free_memory = self.init_snapshot.free_memory
        self.requested_memory = gpu_worker.request_memory(self.init_snapshot, self.cache_config)

    def compile_or_warm_up_model(self):
        result = gpu_worker.Worker.compile_or_warm_up_model(self)
        verification = self.model_runner.adaptive_verification
        if verification is not None:
            # vLLM has just timed a few steps, and would keep the machine's noise in them for good.
            rows = [(count, 10 + 0.15 * count) for count in range(1, 65)]  # made-up milliseconds
            verification.set_cost_curves(draft_curve=[(1, 1.0)], verify_curve=rows)
        return result

    def execute_model(self, scheduled):
        marks = marks_of(scheduled)
        if marks is None:
            self._warm_up_requests.update(request.req_id for request in scheduled.scheduled_new_reqs)
        elif self._is_watching:
            syncs.waits = []
            self._steps.append((marks.skips_drafter, syncs.waits))
        with self._watch():
            return super().execute_model(scheduled)

    def sample_tokens(self, grammar):
        with self._watch():
            return super().sample_tokens(grammar)

    def watch_steps(self):
        """For each step since the last call: whether the drafter skipped it, and its waits."""
        steps = self._steps
        self._steps = []
        self._is_watching = True
        return steps

    def report(self):
        return {
            "warm_up_requests": sorted(self._warm_up_requests),
            "measured_its_cache": self.model_runner.extensible_kv_cache is not None,
            "captured": dict(graphs.captured),
            "replayed": dict(graphs.replayed),
            "first_uses": self._first_uses,
        }

    def _watch(self):
        return syncs.Watch() if self._is_watching else contextlib.nullcontext()

    def _noting_first_use(self, function):
        @wraps(function)
        def call(*args, **kwargs):
            use = f"{function.__name__}{[_kind(value) for value in args]}"
            if use not in self._first_uses:
                self._first_uses.append(use)
            return function(*args, **kwargs)

        return call


class UnfusedWorker(StandInWorker):
    """As with ROCM_ATTN, the default, where each step of a proposal replays a graph of its own."""

    fuses_draft_steps = False
