"""The methods without a model: proposals that are looked up in earlier text, and plain decoding."""

from dataclasses import replace

from foredraft.drafters.methods.method import Method

# Finds a request's last few tokens earlier in that request, and proposes what followed them there.
NGRAM = Method(
    name="ngram",
    vllm_name="ngram",
    takes="tokens",
    checkpoint="refused",
    why_colocated="it has no model to run elsewhere",
)

# The same search, on the GPU.
NGRAM_GPU = replace(NGRAM, name="ngram_gpu", vllm_name="ngram_gpu")

# Searches earlier requests too.
SUFFIX = replace(NGRAM, name="suffix", vllm_name="suffix")

# Proposes nothing. `speculation.model` may stay in the configuration, and is not loaded.
NONE = replace(NGRAM, name="none", vllm_name="none", checkpoint="optional", default_length=0)
