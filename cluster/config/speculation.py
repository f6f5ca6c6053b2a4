"""The `speculation` section, which is vLLM's `--speculative-config`. `drafters/methods/` has the methods."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, field_validator, model_validator

from foredraft.cluster.config.section import Section, one_of, option_name

_OUR_METHODS = ("none", "ngram", "suffix", "draft_model", "mtp", "gemma4_mtp", "eagle3", "dflash", "dspark")
_PASSED_ON_METHODS = ("eagle", "dfly", "ngram_gpu")  # These go to vLLM as they are.
METHOD_NAMES = (*_OUR_METHODS, *_PASSED_ON_METHODS)

# The methods that a user may know from vLLM but that cannot be served, each with the reason.
_REFUSED_METHODS = {
    "medusa": "this vLLM no longer has it",
    "mlp_speculator": "this vLLM no longer has it",
    "extract_hidden_states": "it proposes no tokens",
}
# The method that a fragment of a drafter's name implies. The first that matches wins.
_METHOD_BY_NAME_FRAGMENT = {
    "dspark": "dspark",
    "dflash": "dflash",
    "eagle3": "eagle3",
    "eagle-3": "eagle3",
    "eagle-": "eagle",
    "assistant": "gemma4_mtp",
}
# Names such as `native_mtp` and `deepseek_mtp` all mean `mtp`. Gemma's is a method of its own.
_MTP_ALIAS = re.compile(r"(?!gemma)\w+[-_ ]mtp")
_LOSSLESS_VERIFIERS = ("standard", "block")
_WORDS_FOR_ON = ("auto", "true", "on", "yes")
_WORDS_FOR_OFF = ("false", "off", "no", "none")

NO_QUANTIZATION = "none"
CPU_QUANTIZATION = "int8"

# The other keys of vLLM's section. They are listed here so that a misspelt one is refused without vLLM.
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
    """The `speculation` section: how drafts are made, by which drafter, and how many in a round."""

    model_config = ConfigDict(extra="allow")
    passed_on = frozenset(_VLLM_KEYS.split())

    method: Annotated[str, one_of(METHOD_NAMES)]
    model: str | None = None  # the drafter, for the methods that have one
    num_speculative_tokens: int | Literal["auto"] = "auto"  # the proposal length
    lookup: Literal["auto", False] = "auto"  # whether to copy from the context where that beats the drafter

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Unpickle the section, which in a running application of an earlier release has no `lookup`."""
        super().__setstate__(state)
        self.__dict__.setdefault("lookup", "auto")

    @property
    def options(self) -> dict[str, Any]:
        """The keys that go to vLLM as they are."""
        return self.model_extra or {}

    @property
    def verifies_adaptively(self) -> bool:
        """Whether the configuration insists on a length for each request, even under a fixed cap."""
        return self.is_on("enable_adaptive_verification")

    @property
    def quantization(self) -> str | None:
        """The format that is asked for the drafter's weights: `none` to leave them, or None if nothing is."""
        if "quantization" not in self.options:
            return None
        given = str(self.options["quantization"]).strip().lower()
        return NO_QUANTIZATION if given in ("", *_WORDS_FOR_OFF) else given

    def is_on(self, option: str) -> bool:
        """Whether one of vLLM's switches is set to true."""
        return str(self.options.get(option)).lower() == "true"

    @property
    def subfolder(self) -> str | None:
        """The drafter's folder inside the target's checkpoint, if the configuration names one."""
        folder = self.options.get("subfolder")
        if not folder or self.method == "none":
            return None
        return str(folder)

    @property
    def checkpoint(self) -> str | None:
        """The name or path of the drafter's weights, if any are loaded."""
        return None if self.method == "none" else self.model

    @classmethod
    def with_defaults(cls, data: dict[str, object]) -> dict[str, object]:
        """Settle the method. Where none is given, the drafter's name decides, as it does in vLLM."""
        drafter = str(data.get("model") or data.get("subfolder") or "")
        data = {"method": _infer_method(drafter), **data}
        if _MTP_ALIAS.fullmatch(str(data["method"]).lower()):
            data["method"] = "mtp"
        reason = _REFUSED_METHODS.get(option_name(data["method"]).lower())
        if reason:
            raise ValueError(
                f"method {data['method']} cannot be served, since {reason}; use suffix, which needs no "
                "drafter, or draft_model, eagle3, dflash or dspark with one"
            )
        return data

    @field_validator("num_speculative_tokens", mode="before")
    @classmethod
    def _read_length(cls, value: object) -> int | str:
        text = str(value).strip().lower()
        if text == "auto":
            return text
        if text.isdecimal() and int(text) > 0:
            return int(text)
        raise ValueError(
            f"expected auto or a number from 1 up, not {value!r}; `method: none` turns drafting off"
        )

    @field_validator("lookup", mode="before")
    @classmethod
    def _read_lookup(cls, value: object) -> str | bool:
        text = str(value).strip().lower()
        if value is None or text in _WORDS_FOR_ON:
            return "auto"
        if text in _WORDS_FOR_OFF:
            return False
        raise ValueError(f"expected auto or false, not {value!r}")

    @model_validator(mode="after")
    def _check_options(self) -> Self:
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


def _infer_method(drafter: str) -> str:
    """Return the method that the last part of a drafter's name or path implies, or `suffix` for none."""
    _, _, name = drafter.lower().rstrip("/").rpartition("/")
    if not name:
        return "suffix"
    for fragment, method in _METHOD_BY_NAME_FRAGMENT.items():
        if fragment in name:
            return method
    return "draft_model"
