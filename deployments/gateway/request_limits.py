"""The limits on a request's shape that the gateway checks, so that no target spends time on it."""

from collections.abc import Mapping

from foredraft.cluster.config import Limits
from foredraft.deployments.messages import RefusalError


def check_request(request: Mapping[str, object], limits: Limits) -> None:
    """Raise `RefusalError` if the request's JSON fields are past a limit."""
    messages = request.get("messages")
    if isinstance(messages, list) and len(messages) > limits.max_messages:
        raise RefusalError(
            400, f"The request has {len(messages)} messages; the limit is {limits.max_messages}."
        )
