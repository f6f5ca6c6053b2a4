"""The names that a replica and its engine's processes must agree on."""

from foredraft.drafters.methods.method import Method

# A draft model that goes on drafting in requests that are longer than its own context.
LONG_CONTEXT_METHOD = "foredraft_long_context_draft_model"

# Values of vLLM's `load_format`.
BORROWING_LOADER = "foredraft_borrowed"
CPU_LOADER = "foredraft_cpu"

# The secret that admits a target to a drafter. It is no engine option, since vLLM logs those.
SECRET_VARIABLE = "FOREDRAFT_DRAFTER_SECRET"


def remote_method(method: Method) -> str:
    """The name under which vLLM knows `method` when its drafts come from a Drafter replica."""
    return f"foredraft_remote_{method.vllm_name}"
