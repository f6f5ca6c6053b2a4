"""What every section of the configuration shares: forgiving spelling, and strict names."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from foredraft.cluster.errors import suggest


def as_mapping(value: Any) -> Any:
    """A section as a dict, whether it was left empty or given as a JSON string."""
    if isinstance(value, str):
        try:
            return json.loads(value)
        except json.JSONDecodeError:
            raise ValueError(f"expected keys and values, or a JSON object, not {value!r}") from None
    return {} if value is None else value


def option_name(key: Any) -> str:
    """`--max-model-len` as `max_model_len`. What follows a dot belongs to a subsection."""
    head, dot, rest = str(key).strip().lstrip("-").partition(".")
    return head.replace("-", "_") + dot + rest


def human_number(value: Any) -> int:
    """As vLLM reads it: `2g` is 2e9 and `2G` is 2 GiB. Anything else gives 0, and vLLM's parser judges it."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt]?)", str(value), re.IGNORECASE):
        number, unit = match.groups()
        return int(float(number) * (1024 if unit.isupper() else 1000) ** " kmgt".index(unit.lower() or " "))
    return 0


def one_of(names: Iterable[str]) -> BeforeValidator:
    """Accept a name in any case and with any punctuation, such as `EAGLE-3`."""
    by_letters = {name.replace("_", ""): name for name in names}

    def resolve(value: Any) -> str:
        if name := by_letters.get(re.sub(r"[\W_]", "", str(value).lower())):
            return name
        raise ValueError(f"unknown value {value!r}; {suggest(str(value).lower(), by_letters.values())}")

    return BeforeValidator(resolve)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)
    passed_on: ClassVar[frozenset[str]] = frozenset()  # keys that are valid without being fields

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: Any) -> Any:
        given = as_mapping(given)
        if not isinstance(given, Mapping):
            return given
        data: dict[str, Any] = {}
        valid = cls.model_fields.keys() | cls.passed_on
        for key, value in sorted(given.items(), key=lambda item: "." in str(item[0])):
            name, _, inner = option_name(key).partition(".")
            if name not in valid:
                raise ValueError(f"unknown key {key!r}; {suggest(name, valid)}")
            if inner:  # `target.min_replicas=2`, as written on a command line
                value = {**as_mapping(data.get(name)), inner: value}
            elif name in data:
                raise ValueError(f"{name!r} is given twice")
            data[name] = value
        return cls.with_defaults(data)

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Fill in the defaults that depend on other keys."""
        return data


def describe(error: ValidationError) -> str:
    """One line a problem, each starting with its field."""
    lines = []
    for problem in error.errors():
        field = ".".join(part for part in problem["loc"] if isinstance(part, str))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] not in ("value_error", "missing") and not field.endswith("env"):
            message = f"{message[0].lower()}{message[1:]}, not {problem['input']!r}"
        lines.append(f"{field}: {message}" if field else message)
    return "\n".join(lines)
