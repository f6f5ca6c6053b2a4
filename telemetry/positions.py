"""Acceptance by position in a proposal."""

from collections.abc import Mapping

MAX_POSITIONS = 256  # a file may claim any proposal length, so no more positions than this are counted


def count_by_position(rounds: Mapping[tuple[int, int], int]) -> tuple[list[int], list[int]]:
    """Return, for each position, how many rounds proposed a draft there, and how many accepted it.

    `rounds` counts rounds by (proposed, accepted).
    """
    longest = min(max([proposed for proposed, _ in rounds], default=0), MAX_POSITIONS)
    proposing = [0] * longest
    accepting = [0] * longest
    for (proposed, accepted), count in rounds.items():
        for position in range(min(proposed, longest)):
            proposing[position] += count
            if position < accepted:
                accepting[position] += count
    return proposing, accepting
