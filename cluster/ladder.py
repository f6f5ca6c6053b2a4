"""The sizes that a proposal may have, on which a target's replica and its engine must agree."""

_LADDER = (0, 1, 2, 3, 4, 5, 6, 7, 11, 15)  # Each costs a GPU a set of graphs, and long ones differ little.

# The longest proposals under `auto`. A GPU needs graphs for each width, and a CPU gains from fewer passes.
WIDE = 15
WIDEST = 23


def ladder(longest: int) -> tuple[int, ...]:
    """Return the proposal lengths among which `auto` chooses, from 0 to `longest`."""
    shorter = [length for length in _LADDER if length < longest]
    return (*shorter, longest)


def proposal_widths(slots: int, longest_draft: int) -> tuple[int, ...]:
    """Return the widths whose times are learnt, where a proposal has more `slots` than a drafter fills."""
    return tuple(sorted({*ladder(slots), longest_draft}))
