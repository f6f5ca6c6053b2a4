"""The `speculation` section: vLLM's `--speculative-config`, with a default length for each method."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, field_validator, model_validator

from foredraft.cluster.section import Section, one_of

DEFAULT_LENGTHS = {
    "none": 0,
    "ngram": 4,
    "suffix": 4,
    "draft_model": 4,
    "mtp": 3,
    "eagle3": 3,
    "dflash": 7,
    "dspark": 7,
}
_NEED_A_CHECKPOINT = ("draft_model", "eagle3", "dflash", "dspark")
_LOSSLESS_VERIFIERS = ("standard", "block")

_VLLM_KEYS = """
    attention_backend code_revision draft_decode_context_parallel_size draft_enable_eplb
    draft_lm_head_quantization draft_load_config draft_sample_method draft_tensor_parallel_size
    dspark_draft_topk enable_adaptive_verification enforce_eager index_share_for_mtp_iteration kv_cache_dtype
    max_model_len moe_backend num_speculative_tokens_per_batch_size parallel_drafting prefill_context_kv_only
    prompt_lookup_max prompt_lookup_min quantization rejection_sample_method revision speculator_options
    subfolder suffix_decoding_corpus_tokens suffix_decoding_max_cached_requests
    suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth suffix_decoding_min_token_prob
    use_local_argmax_reduction xpress_topc
"""


class Speculation(Section):
    model_config = ConfigDict(extra="allow")
    passed_on = frozenset(_VLLM_KEYS.split())

    method: Annotated[str, one_of(DEFAULT_LENGTHS)]
    model: str | None = None
    num_speculative_tokens: int | Literal["auto"] = "auto"

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {"method": "draft_model" if data.get("model") else "suffix"} | data

    @field_validator("num_speculative_tokens", mode="before")
    @classmethod
    def _read_length(cls, value: Any) -> int | str:
        text = str(value).strip().lower()
        if text != "auto" and not (text.isdecimal() and int(text) > 0):
            raise ValueError(
                f"expected auto or a number from 1 up, not {value!r}; `method: none` turns drafting off"
            )
        return text if text == "auto" else int(text)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method in _NEED_A_CHECKPOINT and not self.model:
            raise ValueError(f"method {self.method} needs `model`, the drafter's hub name or folder")
        if self.method in ("ngram", "suffix") and self.model:
            raise ValueError(f"method {self.method} takes no `model`; remove it, or use draft_model")
        verifier = self.options.get("rejection_sample_method", "standard")
        if verifier not in _LOSSLESS_VERIFIERS:
            raise ValueError(
                f"rejection_sample_method {verifier!r} changes the target's output; use standard or block"
            )
        return self

    @property
    def options(self) -> dict[str, Any]:
        """The keys that go to vLLM as they are."""
        return self.model_extra or {}

    @property
    def length(self) -> int:
        """The longest proposal; 0 means plain decoding."""
        chosen = self.num_speculative_tokens
        return DEFAULT_LENGTHS[self.method] if chosen == "auto" or self.method == "none" else chosen

    @property
    def checkpoint(self) -> str | None:
        """The drafter's weights, if any are loaded."""
        return None if self.method == "none" else self.model
