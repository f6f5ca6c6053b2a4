"""The `speculation` section: vLLM's `--speculative-config`. `drafters/methods/` has the methods."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, field_validator, model_validator

from foredraft.cluster.config.section import Section, one_of, option_name

_OURS = ("none", "ngram", "suffix", "draft_model", "mtp", "gemma4_mtp", "eagle3", "dflash", "dspark")
METHOD_NAMES = (*_OURS, "eagle", "dfly", "ngram_gpu")  # the last go to vLLM as they are
_NOT_SERVED = {
    "medusa": "this vLLM no longer has it",
    "mlp_speculator": "this vLLM no longer has it",
    "extract_hidden_states": "it proposes no tokens",
}
_MARKS = {
    "dspark": "dspark",
    "dflash": "dflash",
    "eagle3": "eagle3",
    "eagle-3": "eagle3",
    "eagle-": "eagle",
    "assistant": "gemma4_mtp",
}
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

    method: Annotated[str, one_of(METHOD_NAMES)]
    model: str | None = None
    num_speculative_tokens: int | Literal["auto"] = "auto"

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Without `method`, go by the drafter's name, as vLLM does."""
        name = str(data.get("model") or data.get("subfolder") or "").lower().rstrip("/").rpartition("/")[2]
        guess = next((method for mark, method in _MARKS.items() if mark in name), "draft_model")
        data = {"method": guess if name else "suffix"} | data
        if re.fullmatch(r"(?!gemma)\w+[-_ ]mtp", str(data["method"]).lower()):  # native_mtp, deepseek_mtp
            data["method"] = "mtp"
        if reason := _NOT_SERVED.get(option_name(data["method"]).lower()):
            raise ValueError(
                f"method {data['method']} cannot be served, since {reason}; use suffix, which needs no "
                "drafter, or draft_model, eagle3, dflash or dspark with one"
            )
        return data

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
        verifier = self.options.get("rejection_sample_method", "standard")
        if verifier not in _LOSSLESS_VERIFIERS:
            raise ValueError(
                f"rejection_sample_method {verifier!r} changes the target's output; use standard or block"
            )
        if self.model and self.options.get("subfolder"):
            raise ValueError("subfolder is a folder of the target, so it cannot go with `model`; remove one")
        if self.subfolder and self.method.startswith(("ngram", "suffix")):
            raise ValueError(f"method {self.method} takes no `subfolder`; remove it")
        return self

    @property
    def options(self) -> dict[str, Any]:
        """The keys that go to vLLM as they are."""
        return self.model_extra or {}

    @property
    def verifies_adaptively(self) -> bool:
        """Whether proposals are shortened, request by request, by how sure the drafter is."""
        return str(self.options.get("enable_adaptive_verification")).lower() == "true"

    @property
    def subfolder(self) -> str | None:
        """Where in the target's checkpoint the drafter is, if the configuration says so."""
        folder = self.options.get("subfolder")
        return str(folder) if folder and self.method != "none" else None

    @property
    def checkpoint(self) -> str | None:
        """The drafter's weights, if any are loaded."""
        return None if self.method == "none" else self.model
