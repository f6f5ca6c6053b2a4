"""What this machine's memory and arithmetic allow, and how near the linear kernel comes."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from foredraft.cli.output.terminal import print_json
from foredraft.kernels.cpu.linear import PackedLinear, empty_weight
from foredraft.kernels.cpu.simd import PANEL, TILE_ROWS, multiply_add
from foredraft.kernels.cpu.threads import claim, launch, worker

WEIGHTS = 1.711e9  # of the default target
_DEPTH, _REPEATS = 128, 200_000


@worker
def _multiply_in_cache(job: Any) -> None:
    """Multiply-adds on float32 that never leaves L1, so that nothing else limits them."""
    sums = job[2] + claim(job) * 4 * TILE_ROWS * PANEL  # a place for each row, or LLVM would skip rows
    for _ in range(_REPEATS):
        a, b = (job[1], 4 * _DEPTH), (job[1], 4 * PANEL, 0)
        multiply_add(False, (TILE_ROWS, 1, _DEPTH), (sums, 4 * PANEL), a, b, False, (job[1], 0))


def _seconds(work: Callable[[], Any], pick: Callable[[list[float]], float] = min) -> float:
    times = []
    for _ in range(7):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return pick(times)


def machine_limits() -> dict[str, Any]:
    """The limits are the best of several tries, and the kernel's times the median."""
    data = empty_weight((_DEPTH, PANEL), torch.float32).zero_()
    sums = torch.zeros(torch.get_num_threads(), TILE_ROWS, PANEL)
    flops = 2 * TILE_ROWS * PANEL * _DEPTH * _REPEATS * torch.get_num_threads()
    flops /= _seconds(partial(launch, _multiply_in_cache, data.data_ptr(), sums.data_ptr()))
    layer = PackedLinear(torch.ones(1 << 17, 2048, dtype=torch.bfloat16))
    streams = (layer.panels.view(torch.float32).sum, partial(layer, torch.ones(1, 2048)))
    bandwidth = layer.panels.nbytes / min(map(_seconds, streams))
    passes = {
        rows: {
            "ms": 1e3
            * _seconds(partial(layer, torch.ones(rows, 2048)), statistics.median)
            * WEIGHTS
            / layer.panels.numel(),
            "least_ms": 2e3 * WEIGHTS * max(1 / bandwidth, rows / flops),
        }
        for rows in (1, 4, 6, 8, 128)
    }
    return {"gigabytes_per_second": bandwidth / 1e9, "gigaflops": flops / 1e9, "target_pass_by_rows": passes}


if __name__ == "__main__":
    print_json(machine_limits())
