"""The base class of every section of the configuration, and the readers of values that they share.

A configuration comes from YAML or from a command line, where everything is text. So spelling is forgiven
(`--max-model-len`, `EAGLE-3`, `"4096"`), but a name that means nothing is refused with the nearest valid one.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from foredraft.cluster.errors import suggest

_NUMBER_WITH_UNIT = re.compile(r"(\d+(?:\.\d+)?)([kmgt]?)", re.IGNORECASE)
_UNIT_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_PUNCTUATION = re.compile(r"[\W_]")


class Section(BaseModel):
    """A part of the configuration. It cannot be changed, and it refuses the keys that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)
    passed_on: ClassVar[frozenset[str]] = frozenset()  # keys that are valid without being fields

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: object) -> object:
        """Spell each key as its field is spelt, and fold `target.min_replicas=2` into its subsection."""
        given = as_mapping(given)
        if not isinstance(given, Mapping):
            return given
        valid = cls.model_fields.keys() | cls.passed_on
        # Dotted keys go last, so that they add to a subsection that was also given whole.
        keys = sorted(given, key=lambda key: "." in str(key))
        data: dict[str, object] = {}
        for key in keys:
            name, _, inner_name = option_name(key).partition(".")
            if name not in valid:
                raise ValueError(f"unknown key {key!r}; {suggest(name, valid)}")
            if inner_name:
                subsection = as_mapping(data.get(name))
                if not isinstance(subsection, Mapping):
                    raise ValueError(f"{key!r} cannot be set, since {name!r} is given as a single value")
                data[name] = {**subsection, inner_name: given[key]}
            elif name in data:
                raise ValueError(f"{name!r} is given twice")
            else:
                data[name] = given[key]
        return cls.with_defaults(data)

    @classmethod
    def with_defaults(cls, data: dict[str, object]) -> dict[str, object]:
        """Fill in the defaults that depend on other keys. The values in `data` are not yet validated."""
        return data


def as_mapping(value: object) -> Any:
    """Return a section as a dict, if it was left empty or given as a JSON string.

    Any other value comes back as it is, for the caller's validation to judge.
    """
    if value is None:
        return {}
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError:
        raise ValueError(f"expected keys and values, or a JSON object, not {value!r}") from None


def from_text(value: object) -> object:
    """Return what a text such as `false` or `4096` says, or else the value as it is."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    try:
        return json.loads(value)
    except ValueError:
        return value


def option_name(key: object) -> str:
    """Return `--max-model-len` as `max_model_len`. What follows a dot is a subsection's, and is kept."""
    head, dot, rest = str(key).strip().lstrip("-").partition(".")
    return head.replace("-", "_") + dot + rest


def human_number(value: object) -> int:
    """Read a number with a unit as vLLM does: `2g` is 2e9, and `2G` is 2 GiB.

    Anything else gives 0, and is left for vLLM's parser to judge.
    """
    match = _NUMBER_WITH_UNIT.fullmatch(str(value))
    if match is None:
        return 0
    number, unit = match.groups()
    base = 1024 if unit.isupper() else 1000
    return int(float(number) * base ** _UNIT_POWERS[unit.lower()])


def one_of(names: Iterable[str]) -> BeforeValidator:
    """Return a validator that accepts these names in any case and with any punctuation, as in `EAGLE-3`."""
    by_letters = {name.replace("_", ""): name for name in names}

    def resolve(value: object) -> str:
        text = str(value).lower()
        letters = _PUNCTUATION.sub("", text)
        if letters not in by_letters:
            raise ValueError(f"unknown value {value!r}; {suggest(text, by_letters.values())}")
        return by_letters[letters]

    return BeforeValidator(resolve)


def describe(error: ValidationError) -> str:
    """Return a validation error as one line for each problem, which starts with the problem's field."""
    lines = []
    for problem in error.errors():
        field = ".".join(part for part in problem["loc"] if isinstance(part, str))
        message = problem["msg"].removeprefix("Value error, ")
        # Our own messages already name the value, a missing field has none, and `env` may hold secrets.
        should_add_value = problem["type"] not in ("value_error", "missing") and not field.endswith("env")
        if should_add_value:
            message = f"{message[0].lower()}{message[1:]}, not {problem['input']!r}"
        lines.append(f"{field}: {message}" if field else message)
    return "\n".join(lines)
