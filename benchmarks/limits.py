"""What this machine's memory and arithmetic allow, and how near the CPU's linear kernel comes to that.

The machine's limits are the best of several tries. Arithmetic is in bfloat16 if the kernels use that here.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from transformers import AutoTokenizer

from benchmarks.spread import spread
from foredraft.cli.inputs.prompts import Conversation
from foredraft.cli.output.terminal import print_json
from foredraft.cluster.config import DEFAULT_REVISIONS, DEFAULT_TARGET
from foredraft.kernels.cpu.linear import PackedLinear, Precision
from foredraft.kernels.cpu.operands import empty_weight
from foredraft.kernels.cpu.simd import BFLOAT16, FLOAT32, HAS_FAST_BFLOAT16, PANEL, TILE_ROWS, multiply_add
from foredraft.kernels.cpu.threads import claim, launch, worker

TARGET_WEIGHTS = 1.711e9  # of the default target
BYTES_PER_WEIGHT = 2  # bfloat16
FLOPS_PER_MULTIPLY_ADD = 2
FLOAT32_BYTES = 4
TRIES = 7
FASTEST_FORM = BFLOAT16 if HAS_FAST_BFLOAT16 else FLOAT32
PRODUCTS_PER_STEP = 2 if HAS_FAST_BFLOAT16 else 1

# A layer of 512 MiB, which no cache holds.
LAYER_OUTPUTS = 1 << 17
LAYER_INPUTS = 2048
ROW_COUNTS = (1, 8, 12, 16, 24, 128)

# A product that is small enough for the L1 cache, and how often each thread repeats it.
DEPTH = 128
REPEATS = 200_000


@worker
def _multiply_in_cache(job) -> None:
    """Multiply and add values that never leave L1, so that nothing but arithmetic limits the rate."""
    data = job[1]
    # Each thread and each row has its own place for its sums, or LLVM would skip rows.
    sums = job[2] + claim(job) * FLOAT32_BYTES * TILE_ROWS * PANEL
    shape = (TILE_ROWS, 1, DEPTH)
    result = (sums, FLOAT32_BYTES * PANEL)
    left = (data, FLOAT32_BYTES * DEPTH)
    right = (data, FLOAT32_BYTES * PANEL, 0)
    for _ in range(REPEATS):
        multiply_add(FASTEST_FORM, shape, result, left, right, False, (data, 0))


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
    multiply_adds = TILE_ROWS * PANEL * DEPTH * PRODUCTS_PER_STEP * REPEATS * threads
    return FLOPS_PER_MULTIPLY_ADD * multiply_adds / seconds


def peak_bandwidth(layer: PackedLinear) -> float:
    """Return the bytes a second at which the layer can be read, by PyTorch's sum or by our own kernel."""
    sum_seconds = min(time_tries(layer.panels.view(torch.float32).sum))
    kernel_seconds = min(time_tries(partial(layer, torch.ones(1, LAYER_INPUTS))))
    return layer.panels.nbytes / min(sum_seconds, kernel_seconds)


@cache
def _tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_TARGET, revision=DEFAULT_REVISIONS[DEFAULT_TARGET])


def token_ids(prompt: Conversation) -> list[int]:
    """Return a prompt as the default target reads it."""
    return _tokenizer().apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]


@dataclass(frozen=True)
class Limits:
    """The most that this machine can read and multiply."""

    bytes_per_second: float
    flops: float

    def pass_seconds(self, rows: float) -> float:
        """Return the least time of a pass of so many rows over the default target's weights."""
        reading = TARGET_WEIGHTS * BYTES_PER_WEIGHT / self.bytes_per_second
        arithmetic = TARGET_WEIGHTS * FLOPS_PER_MULTIPLY_ADD * rows / self.flops
        return max(reading, arithmetic)

    def tokens_per_second(
        self, prompts: list[Conversation], tokens: float, concurrency: int, mean_accepted_length: float
    ) -> float:
        """Return the throughput if only the target's passes took time, and only for tokens that are kept."""
        prefills = sum(self.pass_seconds(len(token_ids(prompt))) for prompt in prompts)
        tokens_per_step = concurrency * mean_accepted_length
        steps = len(prompts) * (tokens - 1) / tokens_per_step
        return len(prompts) * tokens / (prefills + steps * self.pass_seconds(tokens_per_step))

    def as_json(self) -> dict[str, float]:
        return {"gigabytes_per_second": self.bytes_per_second / 1e9, "gigaflops": self.flops / 1e9}


def large_layer() -> PackedLinear:
    return PackedLinear(torch.ones(LAYER_OUTPUTS, LAYER_INPUTS, dtype=torch.bfloat16), Precision.BFLOAT16)


def machine_limits() -> Limits:
    """Measure the limits."""
    return Limits(peak_bandwidth(large_layer()), peak_flops())


def main() -> None:
    """Print the limits, and the measured and least possible times of a pass over the target's weights.

    The limits are measured beside every pass, and the best count. Those of one slow spell would be exceeded.
    """
    layer = large_layer()
    layers_in_target = TARGET_WEIGHTS / (LAYER_OUTPUTS * LAYER_INPUTS)
    bandwidths = []
    flops = []
    tries_by_rows = {}
    for rows in ROW_COUNTS:
        bandwidths.append(peak_bandwidth(layer))
        flops.append(peak_flops())
        tries_by_rows[rows] = time_tries(partial(layer, torch.ones(rows, LAYER_INPUTS)))
    limits = Limits(max(bandwidths), max(flops))

    passes = {}
    for rows, tries in tries_by_rows.items():
        milliseconds = spread([1e3 * seconds * layers_in_target for seconds in tries])
        least_ms = 1e3 * limits.pass_seconds(rows)
        passes[rows] = {
            "ms": milliseconds,
            "least_ms": least_ms,
            "share_of_limit": least_ms / milliseconds["median"],
        }
    print_json({**limits.as_json(), "target_pass_by_rows": passes})


if __name__ == "__main__":
    main()
