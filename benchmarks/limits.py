"""What this machine's memory and arithmetic allow, and how near the CPU's linear kernel comes to that.

The machine's limits are the best of several tries, and the kernel's times are the median.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from foredraft.cli.output.terminal import print_json
from foredraft.kernels.cpu.linear import PackedLinear, empty_weight
from foredraft.kernels.cpu.simd import PANEL, TILE_ROWS, multiply_add
from foredraft.kernels.cpu.threads import claim, launch, worker

TARGET_WEIGHTS = 1.711e9  # of the default target
BYTES_PER_WEIGHT = 2  # bfloat16
FLOPS_PER_MULTIPLY_ADD = 2
FLOAT32_BYTES = 4
TRIES = 7

# A layer of 512 MiB, which no cache holds.
LAYER_OUTPUTS = 1 << 17
LAYER_INPUTS = 2048
ROW_COUNTS = (1, 4, 6, 8, 128)

# A product that is small enough for the L1 cache, and how often each thread repeats it.
DEPTH = 128
REPEATS = 200_000


@worker
def _multiply_in_cache(job) -> None:
    """Multiply and add float32 values that never leave L1, so that nothing but arithmetic limits the rate."""
    data = job[1]
    # Each thread and each row has its own place for its sums, or LLVM would skip rows.
    sums = job[2] + claim(job) * FLOAT32_BYTES * TILE_ROWS * PANEL
    shape = (TILE_ROWS, 1, DEPTH)
    result = (sums, FLOAT32_BYTES * PANEL)
    left = (data, FLOAT32_BYTES * DEPTH)
    right = (data, FLOAT32_BYTES * PANEL, 0)
    for _ in range(REPEATS):
        multiply_add(False, shape, result, left, right, False, (data, 0))


def time_tries(work: Callable[[], object]) -> list[float]:
    """Return the seconds that each of several calls took."""
    seconds = []
    for _ in range(TRIES):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return seconds


def peak_flops() -> float:
    """Return the floating-point operations a second of all threads together."""
    threads = torch.get_num_threads()
    data = empty_weight((DEPTH, PANEL), torch.float32).zero_()
    sums = torch.zeros(threads, TILE_ROWS, PANEL)
    seconds = min(time_tries(partial(launch, _multiply_in_cache, data.data_ptr(), sums.data_ptr())))
    multiply_adds = TILE_ROWS * PANEL * DEPTH * REPEATS * threads
    return FLOPS_PER_MULTIPLY_ADD * multiply_adds / seconds


def peak_bandwidth(layer: PackedLinear) -> float:
    """Return the bytes a second at which the layer can be read, by PyTorch's sum or by our own kernel."""
    sum_seconds = min(time_tries(layer.panels.view(torch.float32).sum))
    kernel_seconds = min(time_tries(partial(layer, torch.ones(1, LAYER_INPUTS))))
    return layer.panels.nbytes / min(sum_seconds, kernel_seconds)


def machine_limits() -> dict:
    """Return the limits, and the measured and least possible times of a pass over the target's weights."""
    flops = peak_flops()
    layer = PackedLinear(torch.ones(LAYER_OUTPUTS, LAYER_INPUTS, dtype=torch.bfloat16))
    bandwidth = peak_bandwidth(layer)
    layers_in_target = TARGET_WEIGHTS / layer.panels.numel()
    reading_seconds = TARGET_WEIGHTS * BYTES_PER_WEIGHT / bandwidth

    passes = {}
    for rows in ROW_COUNTS:
        layer_seconds = statistics.median(time_tries(partial(layer, torch.ones(rows, LAYER_INPUTS))))
        arithmetic_seconds = TARGET_WEIGHTS * FLOPS_PER_MULTIPLY_ADD * rows / flops
        passes[rows] = {
            "ms": 1e3 * layer_seconds * layers_in_target,
            "least_ms": 1e3 * max(reading_seconds, arithmetic_seconds),
        }
    return {"gigabytes_per_second": bandwidth / 1e9, "gigaflops": flops / 1e9, "target_pass_by_rows": passes}


if __name__ == "__main__":
    print_json(machine_limits())
