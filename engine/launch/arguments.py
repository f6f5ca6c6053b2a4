"""Parse options with `vllm serve`'s own parser, so that each means what it means there."""

import dataclasses
import json
from argparse import Action, Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, get_args

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import init_parser_plugin, make_arg_parser, validate_parsed_serve_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from foredraft.cluster.errors import DeployError, suggest


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DeployError(f"engine_args: {message}")


def parse_arguments(options: Mapping[str, Any]) -> Namespace:
    parser = make_arg_parser(_Parser())
    actions = {flag[2:].replace("-", "_"): action for flag, action in parser._option_string_actions.items()}
    words: list[str] = []
    for key, value in options.items():
        name = key.partition(".")[0]
        if name not in actions:
            raise DeployError(f"engine_args: unknown option {name!r}; {suggest(name, actions)}")
        if value is None:
            continue
        _check_spelling(key, value, actions[name])
        if actions[name].nargs == 0:
            if value not in (True, False):
                raise DeployError(f"engine_args: {name} is true or false, not {value!r}")
            if value or f"no_{name}" in actions:
                words.append(f"--{name}" if value else f"--no-{name}")
        else:
            values = value if isinstance(value, list) and actions[name].nargs in ("+", "*") else [value]
            words += [f"--{key}", *(item if isinstance(item, str) else json.dumps(item) for item in values)]
    arguments: Namespace = parser.parse_args(words)
    validate_parsed_serve_args(arguments)
    _check_plugins(arguments)
    init_parser_plugin(arguments)
    _check_registered_names(arguments)
    return arguments


def _check_spelling(key: str, value: Any, action: Action) -> None:
    """vLLM would refuse these too, but without the nearest name."""
    if (
        action.choices
        and action.type in (None, str)
        and isinstance(value, str)
        and value not in action.choices
    ):
        _refuse(key, value, [str(choice) for choice in action.choices])
    name, *inner = key.split(".")
    for part in reversed(inner):
        value = {part: value}
    annotations = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
    for path, unknown, valid in _unknown_keys(name, value, annotations.get(name)):
        raise DeployError(f"engine_args: unknown option '{path}.{unknown}'; {suggest(unknown, valid)}")


def _unknown_keys(path: str, value: Any, annotation: Any) -> Iterator[tuple[str, str, list[str]]]:
    """The keys of a section, such as `compilation_config`, that its dataclass lacks."""
    sections = [kind for kind in (annotation, *get_args(annotation)) if dataclasses.is_dataclass(kind)]
    if not sections or not isinstance(value, Mapping):
        return
    annotations = {field.name: field.type for field in dataclasses.fields(sections[0])}
    for key, inner in value.items():
        if key in annotations:
            yield from _unknown_keys(f"{path}.{key}", inner, annotations[key])
        else:
            yield path, key, list(annotations)


def _check_plugins(arguments: Namespace) -> None:
    """vLLM only logs a plugin file that is missing, and then refuses the name of its parser."""
    for option in ("tool_parser_plugin", "reasoning_parser_plugin"):
        plugin = getattr(arguments, option) or ""
        if plugin.endswith(".py") and not Path(plugin).is_file():
            raise DeployError(f"engine_args: {option} {plugin} does not exist")


def _check_registered_names(arguments: Namespace) -> None:
    """vLLM looks some of these up only after it has loaded the model."""
    backend = arguments.attention_backend
    if isinstance(backend, str) and backend.upper() not in ("AUTO", *AttentionBackendEnum.__members__):
        _refuse("attention_backend", backend.upper(), list(AttentionBackendEnum.__members__))
    reasoning_parsers = ReasoningParserManager.list_registered()
    if arguments.reasoning_parser and arguments.reasoning_parser not in reasoning_parsers:
        _refuse("reasoning_parser", arguments.reasoning_parser, reasoning_parsers)
    tool_parsers = ToolParserManager.list_registered()
    if arguments.enable_auto_tool_choice and arguments.tool_call_parser not in tool_parsers:
        _refuse("tool_call_parser", arguments.tool_call_parser, tool_parsers)


def _refuse(key: str, value: str, valid: list[str]) -> NoReturn:
    raise DeployError(f"engine_args: {key} cannot be {value!r}; {suggest(value, valid)}")
