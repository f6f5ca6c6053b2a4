"""The checks that need vLLM itself. Importing this module imports vLLM and prepares it for them.

It relies on two of vLLM's private names: its model registry inspects a class through `_run_in_subprocess`,
and `_LOAD_FORMAT_TO_MODEL_LOADER` has every valid `load_format`.
"""

from collections.abc import Iterator

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER, get_model_loader
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.attention.selector import get_attn_backend

from foredraft.cluster.errors import DeployError, suggest
from foredraft.cluster.placement.graphs import MOST_ALL_REDUCES, MOST_FULL_GRAPHS, GraphCount
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review
from foredraft.drafters.methods import method_of
from foredraft.drafters.methods.method import Advice
from foredraft.engine.launch.adapter_files import AdapterError
from foredraft.engine.launch.arguments import parse_arguments
from foredraft.engine.launch.configuration import configure_drafter, configure_target
from foredraft.engine.launch.fitting import describe_proposals
from foredraft.engine.launch.graphs import count_graphs
from foredraft.engine.launch.options import engine_args
from foredraft.engine.plugins import register_methods
from foredraft.engine.preview import Preview, Question
from foredraft.engine.preview.loading import dry_load
from foredraft.engine.preview.refusals import vllm_refusals
from foredraft.engine.preview.unrunnable import unrunnable_models

load_general_plugins()
register_methods()
# vLLM imports itself again to inspect a class, so as not to start a GPU. This process can see none.
registry._run_in_subprocess = lambda fn: fn()


def answer(question: Question) -> Preview:
    """Put one deployment to vLLM: parse its options, build its configuration, and try that on its models."""
    findings = Review()
    findings.run(question.pair, _Checks(question).engine_options)
    if findings.problems or not question.is_readable:
        return Preview(findings)

    if not question.has_tokenizer:  # vLLM tokenizes the marks of reasoning as it builds its configuration
        question = question.without("reasoning_parser")
    pair = question.pair
    checks = _Checks(question)
    findings.run(pair, checks.vllm_configuration)
    if checks.config is None:
        return Preview(findings)

    if not question.spec.is_drafter and _narrows_attention_backends(checks.config):
        findings.run(pair, checks.attention_backend)
    method = method_of(pair)
    has_separate_head = method.checkpoint == "needed" and method.takes != "tokens"
    if question.runs_the_drafter and has_separate_head:
        findings.run(pair, checks.drafter_weights)
    proposals = None if question.spec.is_drafter else describe_proposals(pair, checks.config)
    return Preview(findings, checks.graphs, proposals)


class _Checks:
    """The checks of one deployment. `vllm_configuration` builds the `config` that those after it use.

    vLLM refuses by raising, and `Review` takes generators, so some of these end by yielding nothing.
    """

    def __init__(self, question: Question) -> None:
        self._question = question
        self._spec = question.spec
        self.config: VllmConfig | None = None
        self.graphs: GraphCount | None = None

    def engine_options(self, pair: Pair) -> Iterator[str]:
        """Check that vLLM's argument parser takes the deployment's `engine_args`."""
        with vllm_refusals(self._question):
            parse_arguments(engine_args(pair.config, self._spec.pool))
        yield from ()

    def vllm_configuration(self, pair: Pair) -> Iterator[str]:
        """Check that vLLM builds the configuration that a replica would, and that it can then be run."""
        try:
            with vllm_refusals(self._question):
                config = _build_configuration(self._question)
        except AdapterError as error:
            yield from str(error).splitlines()
            return
        graphs = count_graphs(config, self._spec.is_drafter)
        self.config = config
        self.graphs = graphs

        yield from unrunnable_models(self._question, config)
        if not graphs.fits:
            yield Advice(
                f"{self._spec.name}: it would capture {graphs.full:,} full graphs with "
                f"{graphs.all_reduces:,} all-reduces, where {MOST_FULL_GRAPHS} and {MOST_ALL_REDUCES:,} "
                "are safe; list fewer sizes in engine_args.compilation_config, or fix the proposal length"
            )

    def attention_backend(self, pair: Pair) -> Iterator[str]:
        """Check that vLLM finds an attention backend for an ordinary layer of the target.

        It chooses one for each layer only as it builds the model, so the configuration alone does not tell.
        """
        assert self.config is not None
        model = self.config.model_config
        assert not isinstance(model.dtype, str)  # vLLM has resolved names such as "auto" by now
        with vllm_refusals(self._question), set_current_vllm_config(self.config):
            get_attn_backend(
                head_size=model.get_head_size(),
                dtype=model.dtype,
                kv_cache_dtype=self.config.cache_config.cache_dtype,
                use_mla=model.use_mla,
                use_sparse=hasattr(model.hf_text_config, "index_topk"),
            )
        yield from ()

    def drafter_weights(self, pair: Pair) -> Iterator[str]:
        """Check that vLLM's own loader would use each of the drafter's tensors, and set each parameter."""
        assert self.config is not None
        with vllm_refusals(self._question, prefix=f"{pair.drafter.key}: vLLM cannot load it"):
            yield from dry_load(self.config, pair.drafter)


def _build_configuration(question: Question) -> VllmConfig:
    """Build vLLM's configuration as a replica does, and then the loader and any tokenizer that it names."""
    pair = question.pair
    spec = question.spec
    if spec.is_drafter:
        config = configure_drafter(pair, spec.on_cpu)
    else:
        _arguments, config = configure_target(pair, spec.on_cpu)

    load_format = config.load_config.load_format
    if load_format not in _LOAD_FORMAT_TO_MODEL_LOADER:
        nearest = suggest(load_format, _LOAD_FORMAT_TO_MODEL_LOADER)
        raise DeployError(f"engine_args: load_format cannot be {load_format!r}; {nearest}")
    get_model_loader(config.load_config)

    options = pair.config.target.engine_args
    names_a_tokenizer = "tokenizer" in options or "tokenizer_mode" in options
    if names_a_tokenizer and not spec.is_drafter:
        cached_tokenizer_from_config(config.model_config)
    return config


def _narrows_attention_backends(config: VllmConfig) -> bool:
    """Return whether the operator set anything that an attention backend may not support."""
    if config.attention_config.backend is not None:
        return True
    if config.model_config.use_mla:  # such models may bring a backend of their own
        return False
    cache = config.cache_config
    return cache.cache_dtype != "auto" or cache.user_specified_block_size
