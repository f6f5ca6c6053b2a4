"""The tiles have another shape on AVX2, so a machine with AVX-512 runs the CPU kernels' tests twice."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

KERNEL_TESTS = ["test_linear.py", "test_attention.py", "test_pointwise.py", "test_capture.py"]


@pytest.mark.engine
@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests ran the narrow tiles"
)
def test_the_kernels_also_pass_when_compiled_for_avx2(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    files = [Path(__file__).with_name(name) for name in KERNEL_TESTS]
    command = [sys.executable, "-m", "pytest", "-q", *files]
    result = subprocess.run(command, env=os.environ | avx2, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout
