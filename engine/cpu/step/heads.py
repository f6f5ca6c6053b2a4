"""Building the inputs of drafters that read the target's hidden states."""

from typing import Any

import numpy as np

from foredraft.engine.cpu.step.registry import RUNNER, replaces_kernel

_STEPWISE = f"{RUNNER}.spec_decode.target_dependent_ar.speculator"


@replaces_kernel(f"{_STEPWISE}._prepare_prefill_inputs_kernel")
def first_step(grid: tuple[int], *arguments: Any, **constants: Any) -> None:
    """Pair each kept hidden state with the token after it."""
    last_rows, step, out_ids, out_positions, out_starts, out_lengths, ids, positions = arguments[:8]
    slots, last, upcoming, sampled, rejected, starts, lengths, _ = arguments[8:]
    (requests,) = grid
    for row, slot in enumerate(slots[:requests]):
        start, end = starts[row], starts[row + 1] - rejected[row]
        out_ids[start : end - 1] = ids[start + 1 : end]
        out_ids[end - 1] = (last if sampled[row] else upcoming).flat[slot]
        out_positions[start:end], last_rows[row] = positions[start:end], end - 1
    out_starts[:requests], out_starts[requests:] = starts[:requests], starts[requests]
    out_lengths[:requests] = lengths[:requests]
    out_lengths[requests:] = last_rows[requests:] = step[...] = 0


@replaces_kernel(f"{_STEPWISE}._prepare_decode_inputs_kernel")
def second_step(grid: tuple[int], *arguments: Any, ADVANCE_DRAFT_POSITIONS: bool, **constants: Any) -> None:
    drafts, _, lengths, rejected, ids, positions, sources, starts, out_lengths, limit, _ = arguments
    count = grid[0] - 1
    starts[:] = np.minimum(np.arange(len(starts)), count)
    ids[:count], out_lengths[:count], out_lengths[count:] = drafts, lengths[:count] - rejected[:count], 0
    sources[:count] += 1
    if ADVANCE_DRAFT_POSITIONS:
        _advance(positions[:count], out_lengths[:count], limit)


@replaces_kernel(f"{_STEPWISE}._update_draft_inputs_kernel")
def next_step(grid: tuple[int], *arguments: Any, ADVANCE_DRAFT_POSITIONS: bool, **constants: Any) -> None:
    out, _, next_states, _, ids, positions, sources, lengths, drafts, step, states, _, _, limit, steps = (
        arguments
    )
    (count,) = grid
    out[:count, step] = drafts[:count]
    if step < steps - 1:
        ids[:count], next_states[:count] = drafts[:count], states[:count]
        sources[:count] += 1
        if ADVANCE_DRAFT_POSITIONS:
            _advance(positions[:count], lengths[:count], limit)


def _advance(positions: Any, lengths: Any, limit: Any) -> None:
    positions[:], lengths[:] = np.minimum(positions + 1, limit - 1), np.minimum(lengths + 1, limit)


@replaces_kernel(f"{RUNNER}.spec_decode.dflash.speculator._prepare_dflash_inputs_kernel")
def block_inputs(
    grid: Any, *arguments: Any, SAMPLE_FROM_ANCHOR: bool, PAD_SLOT_ID: int, CP_SIZE: int, **constants: Any
) -> Any:
    """The cache cells of the kept hidden states, then a block of the target's token and masks."""
    if CP_SIZE != 1:
        return NotImplemented
    ids, places, is_padding, out_starts, lengths, cells, context_places, context_cells = arguments[:8]
    sample_rows, sample_places, sample_slots, out_temperature, out_seeds = arguments[8:13]
    positions, starts, slots, last, upcoming, sampled, rejected, temperature, seeds, table = arguments[13:23]
    _, mask, block_size, block_stride, width, steps, _, _, limit, _, requests = arguments[23:]

    def cells_of(row: int, where: Any) -> Any:
        blocks = table[row, np.minimum(where // block_size, table.shape[1] - 1)].astype(np.int64)
        return np.where(blocks != 0, blocks * block_stride + where % block_size, PAD_SLOT_ID)

    for row, slot in enumerate(slots[:requests]):
        start, end, block = starts[row], starts[row + 1], slice(row * width, (row + 1) * width)
        kept, samples = slice(start, end - rejected[row]), slice(row * steps, (row + 1) * steps)
        context_places[start:end], context_cells[start:end] = 0, PAD_SLOT_ID
        context_places[kept], context_cells[kept] = positions[kept], cells_of(row, positions[kept])
        where = positions[kept.stop - 1] + 1 + np.arange(width)
        ids[block], places[block], cells[block] = mask, np.minimum(where, limit - 1), cells_of(row, where)
        ids[block.start] = (last if sampled[row] else upcoming).flat[slot]
        sample_rows[samples] = np.arange(block.stop - steps, block.stop)
        sample_places[samples], sample_slots[samples] = where[-steps:] + SAMPLE_FROM_ANCHOR, slot
        out_starts[row], lengths[row] = block.start, min(where[-1] + 1, limit)
        out_temperature[slot], out_seeds[slot] = temperature[slot], seeds[slot]
    rows, drafts = requests * width, requests * steps
    out_starts[requests:], is_padding[:rows], is_padding[rows:], cells[rows:] = rows, False, True, PAD_SLOT_ID
    lengths[requests:] = ids[rows:] = places[rows:] = sample_rows[drafts:] = sample_places[drafts:] = 0
    sample_slots[drafts:] = -1
    return None
