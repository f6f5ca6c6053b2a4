"""Which drafter each target uses."""

from collections import Counter
from collections.abc import Mapping


def assign_drafters(
    targets: Mapping[str, str], drafters: Mapping[str, str], current: Mapping[str, str]
) -> dict[str, str]:
    """A drafter for each target, given the node of each replica and the drafter that each target has now.

    Loads differ by at most one. Within that, a target gets a drafter on its own node, and else keeps the
    one it has, since moving costs a prefill of all its requests. Every target computes this from the same
    facts and so reaches the same answer, with no coordinator.
    """
    if not drafters:
        return {}
    share, extra = divmod(len(targets), len(drafters))
    load, chosen = Counter[str](), dict[str, str]()

    def has_room(drafter: str) -> bool:
        return load[drafter] < share or (
            load[drafter] == share and sum(n > share for n in load.values()) < extra
        )

    for must_be_local, must_stay in ((True, True), (True, False), (False, True), (False, False)):
        for target in sorted(targets.keys() - chosen.keys()):
            options = [
                drafter
                for drafter in (drafters.keys() & {current.get(target, "")} if must_stay else drafters)
                if (drafters[drafter] == targets[target] or not must_be_local) and has_room(drafter)
            ]
            if options:
                chosen[target] = min(options, key=lambda drafter: (load[drafter], drafter))
                load[chosen[target]] += 1
    return chosen
