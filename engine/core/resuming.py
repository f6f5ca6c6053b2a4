"""Take up a reply that another target began, as if the request had been preempted here.

Relies on the scheduler prefilling whatever output a waiting request already has, and on the front end
believing the tokens that the engine reports.
"""

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.request import Request

RESUME_KEY = "foredraft_resume"  # in the sampling parameters' `extra_args`: the tokens of the reply so far


class Resumptions:
    """The resumed requests whose earlier tokens the front end has not been told of yet."""

    def __init__(self) -> None:
        self.unreported: dict[str, list[int]] = {}  # the earlier tokens of each request

    def admit(self, request: "Request") -> None:
        """If `request` resumes a reply, give it that reply's tokens as its output so far."""
        if request.sampling_params is None or not request.sampling_params.extra_args:
            return
        earlier_tokens = request.sampling_params.extra_args.get(RESUME_KEY)
        if not earlier_tokens:
            return
        request.append_output_token_ids(earlier_tokens)
        request.prefill_stats = None  # vLLM asserts there that a cache hit ends within the prompt
        self.unreported[request.request_id] = earlier_tokens

    def report(self, batches: Iterable["EngineCoreOutputs"], live_requests: Container[str]) -> None:
        """Put each request's earlier tokens before its first new ones, and forget requests that ended."""
        for batch in batches:
            for output in batch.outputs:
                if output.new_token_ids:
                    earlier_tokens = self.unreported.pop(output.request_id, [])
                    output.new_token_ids = earlier_tokens + output.new_token_ids
        self.unreported = {
            request_id: tokens
            for request_id, tokens in self.unreported.items()
            if request_id in live_requests
        }
