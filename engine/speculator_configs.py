"""The speculative methods that Foredraft registers, as vLLM's configuration sees them.

vLLM finds each class by its name in this module. The remote form of a method has the method's name, such as
`eagle3`, and is made when it is first asked for, so that vLLM imports only the method in use.

Relies on vLLM's private table `_CONFIG_BY_METHOD`, which names each method's own configuration class.
"""

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.speculator_config import _CONFIG_BY_METHOD, SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig

from foredraft.drafters.methods import METHODS
from foredraft.drafters.methods.method import Method


class LongContextDraftModel(StandaloneARSpeculatorConfig):
    """A draft model that drafts on past its own context, where vLLM would shorten the target's to match."""

    shares_target_positions = True


class _RemoteDrafter:
    """What differs when the drafter is remote.

    The target holds no draft weights and no draft KV cache, and nothing limits its context or its prefix
    cache.
    """

    speculator_class = "foredraft.engine.worker.remote.RemoteSpeculator"
    draft_kv_depends_on_lookahead = False
    uses_separate_workspace_lane = False
    one_token_draft_decodes = False
    num_lookahead_tokens = 0
    max_model_len = None

    def max_num_draft_seqs(self, max_num_batched_tokens: int) -> None:
        return None


def _remote_config(method: Method) -> type:
    """Make the configuration class of `method` with a remote drafter."""
    if method.takes == "tokens":
        # Such a drafter needs nothing of the engine, as ngram needs nothing.
        return type(method.name, (_RemoteDrafter, SpeculatorConfig), {"base_method": "ngram"})
    # The method's own configuration stays, since it picks the hidden states that the drafter takes.
    colocated_config = resolve_obj_by_qualname(_CONFIG_BY_METHOD[method.vllm_name])
    return type(method.name, (_RemoteDrafter, colocated_config), {})


def __getattr__(name: str) -> type:
    """Make the remote form of the method `name`, and keep it as an attribute of this module."""
    if name not in METHODS:
        raise AttributeError(name)
    config: type = globals().setdefault(name, _remote_config(METHODS[name]))
    return config
