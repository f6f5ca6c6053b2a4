"""What a request's span says of the SLO, in its attribute `foredraft.slo`."""

from enum import StrEnum


class SloVerdict(StrEnum):
    """Whether a request met the SLO. All but the first count against attainment."""

    MET = "met"
    MISSED_TTFT = "missed_ttft"
    MISSED_TPOT = "missed_tpot"
    MISSED_BOTH = "missed_both"
    FAILED = "failed"  # with an error of the server's, or refused for a full queue
