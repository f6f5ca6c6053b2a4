"""Parse options with `vllm serve`'s own parser, so that each means what it means there."""

import json
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, NoReturn

from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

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
    return arguments
