"""Block tables and staged writes, which vLLM addresses through tables of raw pointers."""

import ctypes
from typing import Any

import numpy as np

from foredraft.engine.cpu.step.registry import RUNNER, replaces_kernel


def _row(table: Any, stride: Any, index: Any) -> Any:
    """Row `index` of the int32 table at the address `table`."""
    width = int(stride)
    return np.asarray((ctypes.c_int32 * width).from_address(int(table) + 4 * width * int(index)))


@replaces_kernel(f"{RUNNER}.buffer_utils._apply_write_kernel")
def apply_writes(grid: tuple[int, int], *arguments: Any, MULTI_GROUP: bool, **constants: Any) -> None:
    output, stride, rows, columns, contents, ends, groups = arguments
    start = 0
    for write, end in enumerate(ends[: grid[0]].tolist()):
        if MULTI_GROUP:
            row = _row(output[groups[write]], stride[groups[write]], rows[write])
        else:
            row = output.reshape(-1)[int(rows[write]) * stride :]
        row[columns[write] :][: end - start] = contents[start:end]
        start = end


@replaces_kernel(f"{RUNNER}.block_table._gather_block_tables_kernel")
def gather_tables(
    grid: tuple[int, int], *arguments: Any, MASK_SLIDING_WINDOW: bool, **constants: Any
) -> None:
    slots, sources, outputs, strides, used, _, requests, computed, reach, block_sizes = arguments
    for group, row in np.ndindex(grid):
        output = _row(outputs[group], strides[group], row)
        if row >= requests:
            output[:] = 0
            continue
        slot = slots[row]
        count = used[group, slot]
        output[:count] = _row(sources[group], strides[group], slot)[:count]
        if MASK_SLIDING_WINDOW and reach[group] > 0:
            output[:count][: max(computed[slot] - reach[group], 0) // block_sizes[group]] = 0


@replaces_kernel(f"{RUNNER}.block_table._compute_slot_mappings_kernel")
def map_slots(grid: tuple[int, int], *arguments: Any, CP_SIZE: int, PAD_ID: int, **constants: Any) -> Any:
    if CP_SIZE != 1:
        return NotImplemented
    _, slots, starts, positions, tables, strides, block_sizes, enabled, _, output, _, _ = arguments
    output[:] = PAD_ID
    for group, row in np.ndindex(grid[0], grid[1] - 1):
        if enabled[group] and slots[row] >= 0:
            tokens, size = slice(starts[row], starts[row + 1]), int(block_sizes[group])
            blocks, offsets = np.divmod(positions[tokens], size)
            output[group, tokens] = _row(tables[group], strides[group], slots[row])[blocks] * size + offsets
    return None
