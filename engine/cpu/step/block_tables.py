"""The block tables, which say where each request's tokens lie in the KV cache.

Each group of layers that share a kind of cache has its own table, int32 [slots, blocks]. vLLM passes them as
an array of addresses and an array of row strides.
"""

import ctypes

import numpy as np

from foredraft.engine.cpu.step.registry import RUNNER, Fallback, Grid, Ints, replaces_kernel

_ENTRY_BYTES = 4


def _table_row(addresses: Ints, strides: Ints, group: int, row: int) -> Ints:
    """A writable view of one row of a group's table."""
    width = int(strides[group])
    address = int(addresses[group]) + _ENTRY_BYTES * width * int(row)
    return np.asarray((ctypes.c_int32 * width).from_address(address))


@replaces_kernel(f"{RUNNER}.buffer_utils._apply_write_kernel")
def apply_writes(
    grid: Grid,  # (writes, chunks)
    output: Ints,  # one tensor, or with MULTI_GROUP the tables' addresses [groups]
    output_stride: Ints | int,  # its row stride, or with MULTI_GROUP theirs [groups]
    write_indices: Ints,  # [writes]: the row of each write
    write_starts: Ints,  # [writes]: its first column
    write_contents: Ints,  # the values of all the writes, end to end
    write_cu_lens: Ints,  # [writes]: where each one's values end
    write_group_ids: Ints | None,  # [writes], only with MULTI_GROUP
    *,
    MULTI_GROUP: bool,
    **other_constants: object,
) -> None:
    """Carry out the writes that vLLM has staged, into the block tables or any other state."""
    writes = grid[0]
    start = 0
    for write, end in enumerate(write_cu_lens[:writes].tolist()):
        if MULTI_GROUP:
            assert write_group_ids is not None
            assert isinstance(output_stride, np.ndarray)
            row = _table_row(output, output_stride, write_group_ids[write], write_indices[write])
        else:
            assert not isinstance(output_stride, np.ndarray)
            row = output.reshape(-1)[int(write_indices[write]) * output_stride :]
        destination = row[write_starts[write] :]
        destination[: end - start] = write_contents[start:end]
        start = end


@replaces_kernel(f"{RUNNER}.block_table._gather_block_tables_kernel")
def gather_tables(
    grid: Grid,  # (groups, rows with padding)
    idx_mapping: Ints,  # [requests]
    src_block_tables: Ints,  # [groups]: the addresses of the tables by slot
    dst_block_tables: Ints,  # [groups]: the addresses of the tables by row, which are written
    block_table_strides: Ints,  # [groups]
    num_blocks: Ints,  # [groups, slots]
    num_blocks_stride: int,
    num_reqs: int,
    num_computed_tokens: Ints,  # [slots]
    sliding_window_reach: Ints,  # [groups]: in tokens, and 0 for no window
    block_sizes: Ints,  # [groups]
    *,
    MASK_SLIDING_WINDOW: bool,
    **other_constants: object,
) -> None:
    """Copy each request's blocks to its row in the batch, less those that its window has left behind."""
    for group, row in np.ndindex(grid):
        gathered = _table_row(dst_block_tables, block_table_strides, group, row)
        if row >= num_reqs:
            gathered[:] = 0
            continue
        slot = int(idx_mapping[row])
        count = int(num_blocks[group, slot])
        gathered[:count] = _table_row(src_block_tables, block_table_strides, group, slot)[:count]
        if MASK_SLIDING_WINDOW and sliding_window_reach[group] > 0:
            first_visible_token = max(int(num_computed_tokens[slot] - sliding_window_reach[group]), 0)
            blocks_behind = min(first_visible_token // int(block_sizes[group]), count)
            gathered[:blocks_behind] = 0


@replaces_kernel(f"{RUNNER}.block_table._compute_slot_mappings_kernel")
def map_cache_slots(
    grid: Grid,  # (groups, requests + 1): the last program only pads
    max_num_tokens: int,
    idx_mapping: Ints,  # [requests]
    query_start_loc: Ints,  # [requests + 1]
    positions: Ints,  # [tokens]
    block_tables: Ints,  # [groups]: addresses
    block_table_strides: Ints,  # [groups]
    block_sizes: Ints,  # [groups]
    slot_mapping_enabled: Ints,  # [groups]
    dcp_sharded: Ints,  # [groups]
    slot_mappings: Ints,  # [groups, tokens], written
    slot_mappings_stride: int,
    cp_rank: int,
    *,
    CP_SIZE: int,
    PAD_ID: int,
    **other_constants: object,
) -> Fallback | None:
    """Write the cache slot of each token in the batch."""
    if CP_SIZE != 1:  # context parallelism
        return Fallback.TO_VLLM
    groups = grid[0]
    requests = grid[1] - 1
    slot_mappings[:] = PAD_ID
    for group, row in np.ndindex(groups, requests):
        slot = int(idx_mapping[row])
        if not slot_mapping_enabled[group] or slot < 0:
            continue
        tokens = slice(query_start_loc[row], query_start_loc[row + 1])
        block_size = int(block_sizes[group])
        block_indices, offsets = np.divmod(positions[tokens], block_size)
        blocks = _table_row(block_tables, block_table_strides, group, slot)[block_indices]
        slot_mappings[group, tokens] = blocks * block_size + offsets
    return None
