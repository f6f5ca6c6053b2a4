"""The checks that need vLLM itself.

Relies on its registry inspecting a model's class through `_run_in_subprocess`.
"""

import contextlib
from collections.abc import Iterator
from typing import get_args

from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.config.speculative import MTPModelTypes
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER, get_model_loader
from vllm.model_executor.models import registry
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.plugins import load_general_plugins
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.attention.selector import get_attn_backend

from foredraft.cluster.errors import DeployError, suggest
from foredraft.cluster.placement.graphs import MOST_ALL_REDUCES, MOST_FULL_GRAPHS, GraphCount
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import method_of
from foredraft.drafters.methods.checks import COLOCATE
from foredraft.drafters.methods.method import Advice
from foredraft.engine.launch.arguments import parse_arguments
from foredraft.engine.launch.configuration import configure_drafter, configure_target
from foredraft.engine.launch.graphs import count_graphs
from foredraft.engine.launch.options import engine_args
from foredraft.engine.plugins import register_methods
from foredraft.engine.preview import Preview, Question
from foredraft.engine.preview.loading import dry_load
from foredraft.engine.preview.refusals import vllm_refusals

load_general_plugins()
register_methods()
# vLLM imports itself again to inspect a class, so as not to start a GPU. This process can see none.
registry._run_in_subprocess = lambda inspect: inspect()


def _check_loader(config: VllmConfig) -> None:
    name = config.load_config.load_format
    if name not in _LOAD_FORMAT_TO_MODEL_LOADER:
        raise DeployError(
            f"engine_args: load_format cannot be {name!r}; {suggest(name, _LOAD_FORMAT_TO_MODEL_LOADER)}"
        )
    get_model_loader(config.load_config)


def _is_recurrent(model: ModelConfig) -> bool:
    return bool(model.is_hybrid or model.is_attention_free)


def _narrows_backends(config: VllmConfig) -> bool:
    """Whether the operator set anything that an attention backend may not support."""
    if config.attention_config.backend is not None:
        return True
    if config.model_config.use_mla:  # such models may bring a backend of their own
        return False
    return bool(config.cache_config.cache_dtype != "auto" or config.cache_config.user_specified_block_size)


def _beyond_the_cpu(model: ModelConfig) -> str | None:
    features = {
        "a quantised checkpoint": model.quantization,
        "a mixture of experts": model.is_moe,
        "recurrent layers": _is_recurrent(model),
        "latent attention": model.use_mla,
    }
    return next((name for name, has_it in features.items() if has_it), None)


class _Checks:
    """Each method is a check, and uses what those before it built."""

    def __init__(self, question: Question) -> None:
        self._question, self._spec = question, question.spec
        self.config: VllmConfig | None = None
        self.graphs: GraphCount | None = None

    def engine_options(self, pair: Pair) -> Iterator[str]:
        with vllm_refusals(self._question):
            parse_arguments(engine_args(pair.config, self._spec.pool))
        yield from ()

    def vllm_configuration(self, pair: Pair) -> Iterator[str]:
        on_cpu, is_drafter = self._spec.on_cpu, self._spec.is_drafter
        with vllm_refusals(self._question):
            config = configure_drafter(pair, on_cpu) if is_drafter else configure_target(pair, on_cpu)[1]
            _check_loader(config)
            if not is_drafter and {"tokenizer", "tokenizer_mode"} & pair.config.target.engine_args.keys():
                cached_tokenizer_from_config(config.model_config)
        self.config, self.graphs = config, count_graphs(config, is_drafter)
        yield from self._unrunnable(pair, config)
        if not self.graphs.fits:
            yield Advice(
                f"{self._spec.name}: it would capture {self.graphs.full:,} full graphs with "
                f"{self.graphs.all_reduces:,} all-reduces, where {MOST_FULL_GRAPHS} and {MOST_ALL_REDUCES:,} "
                "are safe; list fewer sizes in engine_args.compilation_config, or fix the proposal length"
            )

    def _unrunnable(self, pair: Pair, config: VllmConfig) -> Iterator[str]:
        """Models that vLLM configures without complaint, and that then fail as they load."""
        models = [] if self._spec.is_drafter else [config.model_config]
        if models and method_of(pair).takes == "layers":
            yield from self._hidden_states(pair, config.model_config)
        if pair.separate and self._spec.is_drafter == pair.is_remote:
            draft = config.speculative_config.draft_model_config
            models.append(draft)
            is_language_model = method_of(pair).takes == "tokens"
            if is_language_model and draft.hf_config.model_type in get_args(MTPModelTypes):
                yield (
                    f"speculation.model: as a draft_model, vLLM would run only its MTP head, "
                    f"{draft.architecture}; use a model without one, or `method: mtp`"
                )
            elif is_language_model and pair.is_remote and _is_recurrent(draft):
                yield f"speculation.model: a recurrent drafter cannot roll back remotely; {COLOCATE}"
        for model in models if self._spec.on_cpu else ():
            if feature := _beyond_the_cpu(model):
                yield f"hardware: cpu cannot run {feature}; serve this model on a GPU"

    def _hidden_states(self, pair: Pair, target: ModelConfig) -> Iterator[str]:
        if pair.drafter.setting("use_aux_hidden_state") is False:
            return
        with contextlib.suppress(UnreadError), vllm_refusals(self._question):
            model_class, name = target.registry.resolve_model_cls(target.architectures, target)
            if not supports_eagle3(model_class):
                yield (
                    f"speculation.method: {method_of(pair).name} reads the target's inner layers, which "
                    f"vLLM's {name} does not give out; use draft_model, ngram or suffix"
                )

    def attention_backend(self, pair: Pair) -> Iterator[str]:
        """vLLM chooses it for each layer as it builds the model. This is its choice for an ordinary one."""
        config = self.config
        assert config is not None
        model = config.model_config
        with vllm_refusals(self._question), set_current_vllm_config(config):
            get_attn_backend(
                model.get_head_size(),
                model.dtype,
                config.cache_config.cache_dtype,
                use_mla=model.use_mla,
                use_sparse=hasattr(model.hf_text_config, "index_topk"),
            )
        yield from ()

    def drafter_weights(self, pair: Pair) -> Iterator[str]:
        assert self.config is not None
        with vllm_refusals(self._question, f"{pair.drafter.key}: vLLM cannot load it"):
            yield from dry_load(self.config, pair.drafter)


def answer(question: Question) -> Preview:
    pair, checks, result = question.pair, _Checks(question), Preview()
    if result.findings.run(pair, checks.engine_options).problems or not question.is_readable:
        return result
    if not question.has_tokenizer:  # vLLM tokenizes the marks of reasoning as it builds its configuration
        question = question.without("reasoning_parser")
        pair, checks = question.pair, _Checks(question)
    result.findings.run(pair, checks.vllm_configuration)
    result.graphs = checks.graphs
    if checks.config is None:
        return result
    if not question.spec.is_drafter and _narrows_backends(checks.config):
        result.findings.run(pair, checks.attention_backend)
    loads_drafter = question.spec.is_drafter == pair.is_remote
    method = method_of(pair)
    if loads_drafter and method.checkpoint == "needed" and method.takes != "tokens":
        result.findings.run(pair, checks.drafter_weights)
    return result
