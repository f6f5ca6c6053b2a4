"""Which drafter each target uses."""

from collections import Counter
from collections.abc import Iterable, Mapping


def assign_drafters(
    targets: Mapping[str, str], drafters: Mapping[str, str], current: Mapping[str, str]
) -> dict[str, str]:
    """Return a drafter for each target.

    `targets` and `drafters` give the node of each replica, and `current` the drafter that each target has.

    The drafters' numbers of targets differ by at most one. Within that, a target gets a drafter on its own
    node, and otherwise keeps the one that it has, since moving costs a prefill of all its requests. Every
    target computes this from the same facts and so reaches the same answer, with no coordinator.
    """
    if not drafters:
        return {}
    assignment = _EvenAssignment(len(targets), len(drafters))

    def present_drafter(target: str) -> list[str]:
        drafter = current.get(target, "")
        return [drafter] if drafter in drafters else []

    def on_same_node(target: str, options: Iterable[str]) -> list[str]:
        return [drafter for drafter in options if drafters[drafter] == targets[target]]

    # Each pass serves the targets that the passes before it could not.
    for target in assignment.unassigned(targets):
        assignment.try_assign(target, on_same_node(target, present_drafter(target)))
    for target in assignment.unassigned(targets):
        assignment.try_assign(target, on_same_node(target, drafters))
    for target in assignment.unassigned(targets):
        assignment.try_assign(target, present_drafter(target))
    for target in assignment.unassigned(targets):
        assignment.try_assign(target, drafters)
    return assignment.drafter_of


class _EvenAssignment:
    """An assignment in the making, which lets no drafter take more than its share of the targets."""

    def __init__(self, targets: int, drafters: int) -> None:
        self.drafter_of: dict[str, str] = {}
        self._load: Counter[str] = Counter()
        # Every drafter takes `share` targets, and `extras_left` more drafters may take one beyond that.
        self._share, self._extras_left = divmod(targets, drafters)

    def unassigned(self, targets: Iterable[str]) -> list[str]:
        """Return the targets that have no drafter yet, in an order that every caller agrees on."""
        return sorted(target for target in targets if target not in self.drafter_of)

    def try_assign(self, target: str, options: Iterable[str]) -> None:
        """Give a target the least loaded of these drafters, if any has room."""
        with_room = [drafter for drafter in options if self._has_room(drafter)]
        if not with_room:
            return
        chosen = min(with_room, key=lambda drafter: (self._load[drafter], drafter))
        self.drafter_of[target] = chosen
        self._load[chosen] += 1
        if self._load[chosen] > self._share:
            self._extras_left -= 1

    def _has_room(self, drafter: str) -> bool:
        most = self._share + 1 if self._extras_left else self._share
        return self._load[drafter] < most
