"""Take up a reply that another target began, as if the request had been preempted here.

Relies on the scheduler prefilling whatever output a waiting request already has, and on the front end
believing the tokens that the engine reports.
"""

from typing import Any

RESUME_KEY = "foredraft_resume"  # in the sampling parameters' `extra_args`


class Resumptions:
    def __init__(self) -> None:
        self.unreported: dict[str, list[int]] = {}  # by request

    def admit(self, request: Any) -> None:
        if tokens := ((request.sampling_params and request.sampling_params.extra_args) or {}).get(RESUME_KEY):
            request.append_output_token_ids(tokens)
            request.prefill_stats = None  # vLLM asserts there that a cache hit ends within the prompt
            self.unreported[request.request_id] = tokens

    def report(self, outputs: dict[int, Any], live: Any) -> None:
        """Put the earlier tokens before a request's first new ones."""
        for output in (output for batch in outputs.values() for output in batch.outputs):
            if output.new_token_ids:
                output.new_token_ids = self.unreported.pop(output.request_id, []) + output.new_token_ids
        self.unreported = {name: tokens for name, tokens in self.unreported.items() if name in live}
