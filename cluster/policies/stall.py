"""Whether a target's engine is well, stalled or hung, and which of its requests should go elsewhere.

An engine *owes* a step from the moment that its target has work, and the time for which it does is its
*silence*. Halfway to `limits.stall_s` it is sent a *probe*, a request for one token. So an engine that merely
has nothing to run, such as one whose requests wait for their grammars, takes a step and owes none.

After `stall_s` of silence a target is *stalled*. That costs little, since its next step ends it. It is *hung*
once it should be replaced, which costs minutes. That waits for as long as one long step, such as a prefill
or a first compilation, may explain the silence.
"""

from dataclasses import dataclass
from enum import Enum, auto

# These are multiples of `stall_s`.
_PROBE_AFTER = 0.5
_HALT_THAT_IS_CERTAIN = 0.25  # a shorter one may be a debugger's
_HUNG_IF_HALTED = 2
_HUNG_IF_QUIET = 5
_HUNG_IF_WORKING = 30

_LEAST_SECONDS_IF_WORKING = 1800  # a small `stall_s` makes no compiler faster
_LOOKS_PER_STALL = 8
_LONGEST_LOOK_SECONDS = 1.0


class Activity(Enum):
    """What a silent engine is seen to do."""

    HALTED = auto()  # no step is under way: a process is stopped, or the step loop turns and starts none
    QUIET = auto()  # it may be waiting for a device, or for a lock that it will never get
    WORKING = auto()  # it is computing or compiling


class Health(Enum):
    """The state of a target."""

    WELL = auto()
    STALLED = auto()  # it takes no requests until it steps again
    HUNG = auto()  # it must be replaced


@dataclass(frozen=True)
class Diagnosis:
    """A target's health, and the reason for it."""

    health: Health
    reason: str = ""


@dataclass(frozen=True)
class Look:
    """What has been seen of a target since the last look at it."""

    seconds: float
    has_work: bool
    stepped: frozenset[int] = frozenset()  # the data-parallel engines that have taken a step
    activity: Activity = Activity.QUIET


@dataclass(frozen=True)
class Silence:
    """For how long a target's engines have owed a step, and what they were seen to do meanwhile."""

    by_engine: tuple[float | None, ...]  # None for an engine that owes none
    quiet_seconds: float = 0  # since the last sign of work
    halted_seconds: float = 0  # rises while it is seen to be halted, and falls while it is not

    @property
    def seconds(self) -> float:
        """The longest silence of any engine."""
        return _longest(self.by_engine)


@dataclass(frozen=True)
class WaitingRequest:
    """A request that a stalled target holds."""

    seconds_here: float
    was_moved: bool  # here, from a target that it lost
    has_first_token: bool


def look_seconds(stall_s: float) -> float:
    """Return how often a target should be looked at."""
    return min(stall_s / _LOOKS_PER_STALL, _LONGEST_LOOK_SECONDS)


def after_look(silence: Silence, look: Look, stall_s: float) -> Silence:
    """Return the silence as it stands after one more look.

    A debt outlasts the work that caused it, or clients that give up early would hide a frozen engine.
    """
    # A look that comes late means that the replica itself did not run, and so could not have seen a step.
    elapsed = min(look.seconds, 2 * look_seconds(stall_s))
    by_engine: list[float | None] = []
    for engine, seconds in enumerate(silence.by_engine):
        if seconds is not None and engine not in look.stepped:
            by_engine.append(seconds + elapsed)
        else:
            by_engine.append(0 if look.has_work else None)

    quiet_seconds = 0 if look.activity is Activity.WORKING else silence.quiet_seconds + elapsed
    if look.activity is Activity.HALTED:
        halted_seconds = min(silence.halted_seconds + elapsed, 2 * _HALT_THAT_IS_CERTAIN * stall_s)
    else:
        halted_seconds = max(silence.halted_seconds - elapsed, 0)
    longest = _longest(tuple(by_engine))
    if longest < _PROBE_AFTER * stall_s:
        halted_seconds = 0
    return Silence(tuple(by_engine), min(quiet_seconds, longest), halted_seconds)


def suspects(silence: Silence, stall_s: float) -> list[int]:
    """Return the engines that should be probed. While there are any, their activity should be watched."""
    limit = _PROBE_AFTER * stall_s
    return [engine for engine, seconds in enumerate(silence.by_engine) if (seconds or 0) >= limit]


def judge(silence: Silence, stall_s: float) -> Diagnosis:
    """Return a target's health. One silent engine of several is enough to stall it."""
    if silence.seconds < stall_s:
        return Diagnosis(Health.WELL)
    no_step = f"the engine has had work and taken no step for {silence.seconds:.0f} s"
    if _is_halted(silence, stall_s):
        is_hung = silence.seconds >= _HUNG_IF_HALTED * stall_s
        reason = f"{no_step}, and none is under way"
    elif _is_working(silence, stall_s):
        is_hung = False
        reason = f"{no_step}, though it is computing or compiling"
    else:
        is_hung = silence.quiet_seconds >= _HUNG_IF_QUIET * stall_s
        reason = f"{no_step}, and has shown no sign of work for {silence.quiet_seconds:.0f} s"
    if silence.seconds >= max(_HUNG_IF_WORKING * stall_s, _LEAST_SECONDS_IF_WORKING):
        is_hung = True
    return Diagnosis(Health.HUNG if is_hung else Health.STALLED, reason)


def may_stay(request: WaitingRequest, silence: Silence, stall_s: float) -> bool:
    """Return whether a stalled target should keep a request, which otherwise continues elsewhere.

    A request that needs a long step would need it on the next target too, and gets few attempts.
    """
    if _is_halted(silence, stall_s):
        return False
    may_be_the_long_step = not request.has_first_token and request.seconds_here >= silence.seconds
    return request.was_moved or (may_be_the_long_step and _is_working(silence, stall_s))


def _is_halted(silence: Silence, stall_s: float) -> bool:
    return silence.halted_seconds >= _HALT_THAT_IS_CERTAIN * stall_s


def _is_working(silence: Silence, stall_s: float) -> bool:
    return silence.quiet_seconds < stall_s


def _longest(by_engine: tuple[float | None, ...]) -> float:
    return max(seconds or 0 for seconds in by_engine)
