"""What the Python client raises."""


class ForedraftError(Exception):
    def __init__(self, message: str, status: int | None = None, trace_id: str | None = None) -> None:
        super().__init__(message)
        self.status = status  # what the HTTP API would have answered
        self.trace_id = trace_id


class RequestError(ForedraftError, ValueError):
    """The request is wrong; sending it again will not help."""


class UnavailableError(ForedraftError):
    """The cluster or the application cannot be reached, or a target failed."""


class OverloadedError(UnavailableError):
    """The queue is full. Send the request again in `retry_after` seconds."""

    def __init__(self, message: str, trace_id: str | None = None, retry_after: float = 1) -> None:
        super().__init__(message, 429, trace_id)
        self.retry_after = retry_after
