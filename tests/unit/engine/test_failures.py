"""What a replica makes of an engine's failure. The messages are vLLM's and PyTorch's."""

import importlib.util
import logging
from pathlib import Path

import pytest

from foredraft.cluster.errors import DeployError
from foredraft.engine.causes import Outlook, cause_of
from foredraft.engine.failures import FILE_VARIABLE, diagnose, record_first_cause

SEE_ABOVE = "Engine core initialization failed. See root cause above. Failed core proc(s): "


@pytest.mark.parametrize(
    ("error", "outlook"),
    [
        (ValueError("Free memory on device cuda:0 (9/192 GiB) on startup is less than"), Outlook.PASSING),
        (AssertionError("Error in memory profiling. Initial free memory 9 GiB"), Outlook.PASSING),
        (RuntimeError("The server socket has failed to listen, name: EADDRINUSE"), Outlook.PASSING),
        (RuntimeError("HIP error: unspecified launch failure"), Outlook.PASSING),
        (RuntimeError("HIP out of memory. Tried to allocate 2.00 GiB"), Outlook.OUT_OF_GPU_MEMORY),
        (ValueError("No available memory for the cache blocks."), Outlook.LASTING),
        (RuntimeError("The size of tensor a (64) must match the size of tensor b (32)"), Outlook.LASTING),
        (DeployError("engine_args: unknown option 'max_modl_len'"), Outlook.LASTING),
    ],
)
def test_only_what_cannot_pass_is_lasting(error, outlook):
    assert cause_of(error).outlook is outlook


@pytest.fixture
def executor_log(tmp_path, monkeypatch):
    monkeypatch.setenv(FILE_VARIABLE, str(tmp_path / "failure"))
    record_first_cause()
    return logging.getLogger("vllm.v1.executor.multiproc_executor")


@pytest.mark.parametrize(
    ("listing", "text"),
    [
        ("{'EngineCore_DP0': -9, 'EngineCore_DP1': 1}", "EngineCore_DP0 was killed, most likely for lack"),
        ("{'EngineCore': -11}", "EngineCore ended on signal 11 (Segmentation fault)"),
        ("{'VLLM_DP_Coordinator': 1}", "VLLM_DP_Coordinator ended with code 1"),
        ("{}", "crashed or was killed"),
    ],
)
def test_a_process_that_logged_nothing_is_known_by_its_exit_code(executor_log, listing, text):
    cause = diagnose(RuntimeError(SEE_ABOVE + listing))
    assert text in cause.text
    assert cause.outlook is Outlook.PASSING


def test_a_rank_that_is_killed_after_loading_outweighs_what_follows(executor_log):
    executor_log.error("Worker proc %s died unexpectedly (exit code: %s), shutting down.", "VllmWorker-1", -9)
    executor_log.error("WorkerProc hit an exception.", exc_info=ValueError("cancelled"))
    cause = diagnose(RuntimeError(SEE_ABOVE + "{'EngineCore': 1}"))
    assert cause.text == "its process VllmWorker-1 was killed, most likely for lack of memory"


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("v1/engine/utils.py", "Failed core proc(s): "),
        ("v1/executor/multiproc_executor.py", "Worker proc %s died unexpectedly (exit code: %s)"),
        ("v1/executor/multiproc_executor.py", "WorkerProc initialization failed"),
        ("v1/worker/utils.py", "Free memory on device"),
        ("v1/worker/gpu_worker.py", "Error in memory profiling"),
        ("v1/worker/cpu_worker.py", "Available memory on node"),
    ],
)
def test_vllm_still_uses_the_words_that_are_looked_for(file, words):
    package = Path(importlib.util.find_spec("vllm").origin).parent
    assert words in (package / file).read_text()
