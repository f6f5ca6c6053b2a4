"""Read numbers as spreadsheets write them: with thousands marks, a decimal comma, or a percent sign."""

import re

_COMMA_GROUPS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")  # 1,234 or 1,234.5
_POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?")  # 1.234 or 1.234,5
_ONE_GROUP = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234, where the mark could be either kind
_PLAIN = re.compile(r"(\d{1,18}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")


class NumberError(ValueError):
    """Some text is not a usable number. The message is written to follow the name of its column."""


def parse_number(text: str, *, whole: bool = False, decimal_comma: bool = False) -> float:
    """Return the number in a cell, which may not be negative, or raise `NumberError`.

    With `whole` it must be an integer, so a mark before three digits can only group them. `decimal_comma`
    says that the file may come from a place where a comma is the decimal mark.
    """
    digits = re.sub(r"[\s']", "", text)  # spaces and apostrophes can only be thousands marks
    is_percent = digits.endswith("%")
    digits = digits.removesuffix("%").removeprefix("+")

    if _COMMA_GROUPS.fullmatch(digits) and (whole or "." in digits or not decimal_comma):
        digits = digits.replace(",", "")
    elif _POINT_GROUPS.fullmatch(digits) and (whole or "," in digits):
        digits = digits.replace(".", "")
    elif _ONE_GROUP.fullmatch(digits) and decimal_comma:
        raise NumberError(
            f"{text!r} may have a decimal or a thousands mark; write it without grouping, in a file with "
            "commas between cells"
        )
    digits = digits.replace(",", ".")  # any comma that is left is a decimal mark

    if _PLAIN.fullmatch(digits):
        value = float(digits) / 100 if is_percent else float(digits)
        if value.is_integer() or not whole:
            return value
    expected = "whole number" if whole else "number"
    raise NumberError(f"is {text!r}, not a {expected} from 0 up")
