"""The methods without a model: plain decoding, and drafts looked up in earlier text."""

from dataclasses import replace

from foredraft.drafters.methods.method import Method

NGRAM = Method(
    name="ngram",
    vllm_name="ngram",
    takes="tokens",
    checkpoint="refused",
    why_colocated="it has no model to run elsewhere",
)
NGRAM_GPU = replace(NGRAM, name="ngram_gpu", vllm_name="ngram_gpu")
SUFFIX = replace(NGRAM, name="suffix", vllm_name="suffix")
NONE = replace(NGRAM, name="none", vllm_name="none", checkpoint="optional", default_length=0)
