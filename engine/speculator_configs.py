"""The speculative methods that Foredraft registers, as vLLM's configuration sees them."""

from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.speculator_config import _CONFIG_BY_METHOD
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig

from foredraft.drafters.methods import METHODS


class LongContextDraftModel(StandaloneARSpeculatorConfig):
    """Drafts on past the drafter's own context, where vLLM would shorten the target's to match."""

    shares_target_positions = True


class _Remote:
    """No draft weights, no draft KV cache, and no limit on the target's context or its prefix cache."""

    speculator_class = "foredraft.engine.worker.remote.RemoteSpeculator"
    draft_kv_depends_on_lookahead = uses_separate_workspace_lane = one_token_draft_decodes = False
    num_lookahead_tokens = 0
    max_model_len = None

    def max_num_draft_seqs(self, max_num_batched_tokens: int) -> None:
        return None


def __getattr__(name: str) -> Any:
    """Each method's remote form. It keeps the method's own configuration, which picks the hidden states."""
    if name not in METHODS:
        raise AttributeError(name)
    method = METHODS[name]
    if method.takes == "tokens":  # then it needs nothing of the engine, as ngram does
        from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

        remote = type(name, (_Remote, SpeculatorConfig), {"base_method": "ngram"})
    else:
        remote = type(name, (_Remote, resolve_obj_by_qualname(_CONFIG_BY_METHOD[method.vllm_name])), {})
    return globals().setdefault(name, remote)
