"""The order in which a pool's replicas are replaced.

Serve has two ways. With a surge it starts new replicas first, and stops an old one only when a new one runs,
which on a full cluster is never. Without one it stops a share of the old replicas first, and stops no more
until their replacements run. So the choice needs to know the room, and to be revised if the rollout sticks.
"""

from dataclasses import dataclass

_MOST_SURGE_PERCENT = 25  # of a pool, loading beside it at one time
_USUAL_STOP_SHARE = 0.2  # Serve's default


@dataclass(frozen=True)
class Rollout:
    """How Serve replaces a pool's replicas. It rounds a surge up to one replica, and a share likewise."""

    surge_percent: int = 0  # of the pool's size, started beyond it
    stop_share: float = _USUAL_STOP_SHARE  # of the pool's size, out of service at one time

    @property
    def starts_new_first(self) -> bool:
        return self.surge_percent > 0


@dataclass(frozen=True)
class Room:
    """How many of a pool's new replicas the cluster could place."""

    beside_old: int
    beside_one_old: int  # if all the old replicas but one were stopped
    without_old: int

    @property
    def grows_if_old_stop(self) -> bool:
        return self.without_old > self.beside_old


@dataclass(frozen=True)
class RolloutProgress:
    """The replicas of a pool, by how far a change has come."""

    wanted: int
    current: int = 0  # serving, as the latest config has them
    outdated: int = 0  # serving, as an earlier config had them
    loading: int = 0  # starting on a node
    unplaced: int = 0  # waiting for a node
    stopping: int = 0

    @property
    def serving(self) -> int:
        return self.current + self.outdated

    @property
    def is_blocked(self) -> bool:
        """Whether replicas wait for a node, and nothing is under way that could change that."""
        return self.unplaced > 0 and not self.loading and not self.stopping


def choose_rollout(replicas: int, serving: int, room: Room) -> Rollout:
    """Return the rollout that costs the least service, from `serving` old replicas to `replicas` new ones."""
    shrinking_makes_room = replicas < serving and room.beside_one_old > 0
    if room.beside_old == 0 and room.grows_if_old_stop and not shrinking_makes_room:
        return Rollout()
    # Where not even stopping makes room, the old replicas serve on until a node joins.
    fitting_percent = 100 * room.beside_old // max(replicas, 1)
    return Rollout(surge_percent=min(max(fitting_percent, 1), _MOST_SURGE_PERCENT))


def unblock(progress: RolloutProgress, room: Room) -> Rollout | None:
    """Return a rollout that stops one more old replica of a blocked pool, or None if that cannot help.

    One is not always enough, since a new replica may need more GPUs than an old one had.
    """
    if not progress.outdated or room.without_old == 0:
        return None
    out_of_service = max(progress.wanted - progress.serving, 0)
    half = 0.5  # so that Serve's rounding down cannot lose a replica
    return Rollout(stop_share=min((out_of_service + 1 + half) / max(progress.wanted, 1), 1))
