"""What Foredraft's scheduler tells the workers about each step.

The marks ride on vLLM's `SchedulerOutput` as one extra attribute. This relies on vLLM pickling that object
whole on its way to the workers, and on handing the same object back to the scheduler with the step's result.
"""

from typing import TYPE_CHECKING, NamedTuple

import msgspec

from foredraft.cluster.prices import Prices

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

_ATTRIBUTE = "foredraft_marks"


class TokenRange(NamedTuple):
    """Some of a request's tokens, by their positions."""

    start: int
    end: int


class StepMarks(msgspec.Struct, frozen=True, gc=False):
    """The scheduler's decisions about one step. Every rank gets a pickled copy, so keep it small."""

    number: int  # by which the scheduler's report of the step is joined with the worker's
    width: int  # the most tokens in the proposals that this step makes, and the next one verifies
    draft_length: int  # the most of them that the drafter makes
    prices: Prices | None  # by which the host trims them, if it does
    skips_drafter: bool  # whether the drafter is left out of this step
    prefill_tokens: int
    waiting_requests: int
    unsynced: frozenset[str]  # the requests being verified of which the drafter has missed tokens
    # For each new request, a number. Requests share cached blocks on a remote drafter only if it is equal.
    cache_scopes: dict[str, int]
    catch_up: dict[
        str, TokenRange
    ] = {}  # by request, the missed tokens that a colocated draft model reads first


def attach_marks(scheduler_output: "SchedulerOutput", marks: StepMarks) -> None:
    """Send `marks` along with a step."""
    setattr(scheduler_output, _ATTRIBUTE, marks)


def marks_of(scheduler_output: "SchedulerOutput") -> StepMarks | None:
    """The marks of a step.

    There are none on a step without tokens, nor on the warm-up steps that vLLM makes up to profile, to
    compile or to size its cache.
    """
    return getattr(scheduler_output, _ATTRIBUTE, None)
