"""What the Python client raises."""


class ForedraftError(Exception):
    """The base of the client's errors. `trace_id` is that of the request, if it got as far as having one."""

    def __init__(self, message: str, status: int | None = None, trace_id: str | None = None) -> None:
        super().__init__(message)
        self.status = status  # what the HTTP API would have answered
        self.trace_id = trace_id


class RequestError(ForedraftError, ValueError):
    """An error in the request itself. Sending it again will not help."""


class UnavailableError(ForedraftError):
    """A failure to reach the cluster or the application, or the failure of a target."""


class OverloadedError(UnavailableError):
    """A refusal because the queue is full. Send the request again in `retry_after` seconds."""

    def __init__(self, message: str, trace_id: str | None = None, retry_after: float = 1) -> None:
        super().__init__(message, 429, trace_id)
        self.retry_after = retry_after


class TimedOutError(UnavailableError, TimeoutError):
    """A wait that lasted longer than `timeout` allows. The request has been cancelled."""
