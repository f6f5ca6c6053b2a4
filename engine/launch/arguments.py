"""Parse options with `vllm serve`'s own parser, so that each means what it means there.

The options are written out as a command line for it. The checks around that give an earlier or a clearer
error than vLLM would.
"""

import dataclasses
import json
from argparse import Action, Namespace, _AppendAction
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn, get_args

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import init_parser_plugin, make_arg_parser, validate_parsed_serve_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from foredraft.cluster.errors import DeployError, suggest


class _Parser(FlexibleArgumentParser):
    """vLLM's parser, raising its errors where it would end the process."""

    def error(self, message: str) -> NoReturn:
        raise DeployError(f"engine_args: {message}")


def parse_arguments(options: Mapping[str, object], **defaults: object) -> Namespace:
    """Parse `options` as `vllm serve` would, or raise a `DeployError` that names the one at fault.

    A key may be dotted, as in `compilation_config.cudagraph_mode`. A value of None leaves vLLM's default,
    or the one in `defaults`.
    """
    parser = make_arg_parser(_Parser())  # type: ignore[no-untyped-call]
    parser.set_defaults(**defaults)
    arguments: Namespace = parser.parse_args(_command_line(options, parser))
    validate_parsed_serve_args(arguments)
    _check_plugin_files(arguments)
    init_parser_plugin(arguments)
    _check_registered_names(arguments)
    return arguments


def _command_line(options: Mapping[str, object], parser: FlexibleArgumentParser) -> list[str]:
    """The words that would give `parser` these options."""
    actions = {flag[2:].replace("-", "_"): action for flag, action in parser._option_string_actions.items()}
    words: list[str] = []
    for key, value in options.items():
        name, _, _ = key.partition(".")
        if name not in actions:
            raise DeployError(f"engine_args: unknown option {name!r}; {suggest(name, actions)}")
        if value is None:
            continue
        action = actions[name]
        _check_choice(key, value, action)
        _check_inner_keys(key, value)
        if action.nargs == 0:
            words += _switch_words(name, value, has_negative=f"no_{name}" in actions)
        elif isinstance(action, _AppendAction) and isinstance(value, list):  # it is given once for each
            for item in value:
                words += _value_words(key, item, takes_several=False)
        else:
            words += _value_words(key, value, takes_several=action.nargs in ("+", "*"))
    return words


def _switch_words(name: str, value: object, has_negative: bool) -> list[str]:
    """The words for an option that is on or off. One that has no `--no-` form is off unless it is given."""
    if value not in (True, False):
        raise DeployError(f"engine_args: {name} is true or false, not {value!r}")
    if value:
        return [f"--{name}"]
    return [f"--no-{name}"] if has_negative else []


def _value_words(key: str, value: object, takes_several: bool) -> list[str]:
    """The words for an option that takes values. Each is written as JSON, unless it is a string."""
    values = value if takes_several and isinstance(value, list) else [value]
    words = [f"--{key}"]
    for item in values:
        words.append(item if isinstance(item, str) else json.dumps(item))
    return words


def _check_choice(key: str, value: object, action: Action) -> None:
    """Refuse a word that is not among the option's choices. vLLM would too, but without the nearest one."""
    if not action.choices or action.type not in (None, str):
        return
    if isinstance(value, str) and value not in action.choices:
        _refuse(key, value, [str(choice) for choice in action.choices])


def _check_inner_keys(key: str, value: object) -> None:
    """Refuse an unknown key inside a section. vLLM would too, but without the nearest one."""
    name, *inner_keys = key.split(".")
    for inner_key in reversed(inner_keys):
        value = {inner_key: value}
    annotations = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
    _check_section(name, value, annotations.get(name))


def _check_section(path: str, value: object, annotation: object) -> None:
    """If `annotation` names a dataclass, as that of `compilation_config` does, refuse keys that it lacks."""
    sections = [kind for kind in (annotation, *get_args(annotation)) if dataclasses.is_dataclass(kind)]
    if not sections or not isinstance(value, Mapping):
        return
    annotations = {field.name: field.type for field in dataclasses.fields(sections[0])}
    for key, inner_value in value.items():
        if key not in annotations:
            raise DeployError(
                f"engine_args: unknown option '{path}.{key}'; {suggest(key, list(annotations))}"
            )
        _check_section(f"{path}.{key}", inner_value, annotations[key])


def _check_plugin_files(arguments: Namespace) -> None:
    """Refuse a plugin file that is missing. vLLM only logs that, and then refuses the name of its parser."""
    for option in ("tool_parser_plugin", "reasoning_parser_plugin"):
        plugin = getattr(arguments, option) or ""
        if plugin.endswith(".py") and not Path(plugin).is_file():
            raise DeployError(f"engine_args: {option} {plugin} does not exist")


def _check_registered_names(arguments: Namespace) -> None:
    """Refuse an unknown backend or parser. vLLM looks some of these up only after it has loaded the model."""
    backend = arguments.attention_backend
    backends = list(AttentionBackendEnum.__members__)
    if isinstance(backend, str) and backend.upper() not in ("AUTO", *backends):
        _refuse("attention_backend", backend.upper(), backends)

    reasoning_parsers = ReasoningParserManager.list_registered()
    if arguments.reasoning_parser and arguments.reasoning_parser not in reasoning_parsers:
        _refuse("reasoning_parser", arguments.reasoning_parser, reasoning_parsers)

    tool_parsers = ToolParserManager.list_registered()
    if arguments.enable_auto_tool_choice and arguments.tool_call_parser not in tool_parsers:
        _refuse("tool_call_parser", arguments.tool_call_parser, tool_parsers)


def _refuse(key: str, value: str, valid: list[str]) -> NoReturn:
    raise DeployError(f"engine_args: {key} cannot be {value!r}; {suggest(value, valid)}")
