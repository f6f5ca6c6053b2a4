"""How often a stream sends a message to the gateway.

Each message costs Ray a millisecond or two. Many streams that sent every event by itself would overload the
gateway, and on a CPU even one takes its time from the model. So a stream gathers events between messages.
"""

from foredraft.cluster.config import Limits

# Over all the streams of one gateway, unless `limits.stream_messages_per_second` is set.
_GPU_MESSAGES_PER_SECOND = 600
_CPU_MESSAGES_PER_SECOND = 8
_LONGEST_PAUSE_SECONDS = 0.5


def pause_for(streams: float, limits: Limits, on_cpu: bool) -> float:
    """Return the seconds for which a stream gathers events, when the gateway carries this many streams."""
    if on_cpu and not limits.stream_messages_per_second:
        seconds = streams / _CPU_MESSAGES_PER_SECOND
    else:
        messages_per_second = limits.stream_messages_per_second or _GPU_MESSAGES_PER_SECOND
        seconds = (streams - 1) / messages_per_second  # a lone stream never waits
    return min(seconds, _LONGEST_PAUSE_SECONDS)
