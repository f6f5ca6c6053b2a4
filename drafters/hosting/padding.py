"""Keep a draft model from embedding an empty slot in the rows that pad its graphs.

Relies on vLLM's speculator marking a proposal of length 0 in its own buffer of drafts, and on a later pass
copying that buffer's first column for every row of the graph, in use or not.
"""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator


class SafelyPaddedSpeculator(StandaloneARSpeculator):
    """A draft model's speculator that never embeds token -1, which on a GPU would end the process."""

    def _prepare_decode_inputs(self, *args: Any, **kwargs: Any) -> None:
        self.draft_tokens[:, 0].clamp_(min=0)
        super()._prepare_decode_inputs(*args, **kwargs)
