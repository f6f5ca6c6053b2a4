"""The builder's checks of checkpoints that this machine does not have."""

import pytest

import foredraft

pytestmark = pytest.mark.engine


def build_for_a_model_on_the_nodes(**engine_args):
    return foredraft.build(
        {"model": "/on/the/nodes/only", "hardware": "mi300x", "target": {"engine_args": engine_args}}
    )


def test_a_misspelt_option_is_refused_for_a_model_that_only_the_nodes_have():
    with pytest.raises(foredraft.DeployError, match="did you mean 'max_model_len'"):
        build_for_a_model_on_the_nodes(max_modl_len=512)


def test_options_may_name_files_that_only_the_nodes_have():
    application = build_for_a_model_on_the_nodes(
        chat_template="/on/the/nodes/chat.jinja",
        tool_parser_plugin="/on/the/nodes/mine.py",
        tool_call_parser="mine",
        enable_auto_tool_choice=True,
    )
    assert application is not None


def test_a_remote_gemma_assistant_is_refused():
    speculation = {"model": "google/gemma-4-31B-it-assistant"}
    with pytest.raises(foredraft.DeployError, match="KV cache"):
        foredraft.build({"preset": "gemma-4-31b", "placement": "disaggregated", "speculation": speculation})
