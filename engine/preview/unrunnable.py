"""Find the models that vLLM configures without complaint, and that would then fail as they load."""

from collections.abc import Iterator
from typing import get_args

from vllm.config import ModelConfig, VllmConfig
from vllm.config.speculative import MTPModelTypes
from vllm.model_executor.models.interfaces import supports_eagle3

from foredraft.cluster.config.model_names import adapters
from foredraft.drafters.checkpoints.adapters import open_adapter
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.methods import method_of
from foredraft.drafters.methods.checks import COLOCATE
from foredraft.engine.launch.adapter_files import changes_embedding_or_head
from foredraft.engine.preview import Question
from foredraft.engine.preview.refusals import vllm_refusals


def unrunnable_models(question: Question, config: VllmConfig) -> Iterator[str]:
    """Yield a sentence for each reason why a model of this deployment would not run."""
    method = method_of(question.pair)
    models: list[ModelConfig] = []

    if not question.spec.is_drafter:
        models.append(config.model_config)
        if method.takes == "layers":
            yield from _hidden_inner_layers(question, config.model_config)
        if config.lora_config is not None:
            yield from _unadaptable_embeddings(question, config.model_config)

    if question.pair.separate and question.runs_the_drafter:
        assert config.speculative_config is not None
        drafter = config.speculative_config.draft_model_config
        models.append(drafter)
        if method.takes == "tokens":
            yield from _unfit_draft_model(drafter, question.pair.is_remote)

    if question.spec.on_cpu:
        for model in models:
            feature = _feature_beyond_the_cpu(model)
            if feature:
                yield f"hardware: cpu cannot run {feature}; serve this model on a GPU"


def _hidden_inner_layers(question: Question, target: ModelConfig) -> Iterator[str]:
    """Report a target whose class in vLLM does not give out the hidden states that the drafter reads."""
    pair = question.pair
    if pair.drafter.setting("use_aux_hidden_state") is False:
        return
    try:
        with vllm_refusals(question):
            model_class, class_name = target.registry.resolve_model_cls(target.architectures, target)
            gives_them_out = supports_eagle3(model_class)
    except UnreadError:  # this machine cannot import the class
        return
    if not gives_them_out:
        yield (
            f"speculation.method: {method_of(pair).name} reads the target's inner layers, which "
            f"vLLM's {class_name} does not give out; use draft_model, ngram or suffix"
        )


def _unadaptable_embeddings(question: Question, target: ModelConfig) -> Iterator[str]:
    """Report adapters that change the embedding or the output head, if the target's class lets none do so."""
    pair = question.pair
    every_adapter = [open_adapter(pair, adapter) for adapter in adapters(pair.config)]
    changing = list(filter(changes_embedding_or_head, every_adapter))
    if not changing or target.is_multimodal_model:  # whose decoder is of another class
        return
    try:
        with vllm_refusals(question):
            model_class, class_name = target.registry.resolve_model_cls(target.architectures, target)
    except UnreadError:  # this machine cannot import the class
        return
    if getattr(model_class, "embedding_modules", None):
        return
    for files in changing:
        yield (
            f"{files.key}: it changes the embedding or the output head, which vLLM's {class_name} does not "
            "allow; merge it into the model, or train it without those"
        )


def _unfit_draft_model(drafter: ModelConfig, is_remote: bool) -> Iterator[str]:
    if drafter.hf_config.model_type in get_args(MTPModelTypes):
        yield (
            f"speculation.model: as a draft_model, vLLM would run only its MTP head, "
            f"{drafter.architecture}; use a model without one, or `method: mtp`"
        )
    elif is_remote and _is_recurrent(drafter):
        yield f"speculation.model: a recurrent drafter cannot roll back remotely; {COLOCATE}"


def _feature_beyond_the_cpu(model: ModelConfig) -> str | None:
    """Name the first thing in this model that Foredraft's CPU platform cannot run, or return None."""
    if model.quantization:
        return "a quantised checkpoint"
    if model.is_moe:
        return "a mixture of experts"
    if _is_recurrent(model):
        return "recurrent layers"
    if model.use_mla:
        return "latent attention"
    return None


def _is_recurrent(model: ModelConfig) -> bool:
    return model.is_hybrid or model.is_attention_free
