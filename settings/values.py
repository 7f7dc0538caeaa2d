"""Parsers for settings' values, as YAML files and the command line give them.

A parser returns the clean value, or raises ValueError with what it expected.
"""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from fractions import Fraction
from textwrap import indent
from typing import Any

from PIL import ImageColor
from ruamel.yaml import YAMLError

from unite.utils.errors import UserError, unknown
from unite.utils.lengths import parse_pixel_size
from unite.utils.parts import Option
from unite.utils.yaml_files import load_yaml

Parser = Callable[[Any], Any]
MIN_SIDE = 32  # the least side of an image that the networks take, in pixels

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse(parser: Parser, value: Any, key: str, source: str) -> Any:
    """Return `parser(value)`, or raise a UserError that names `source` and `key`."""
    try:
        return parser(value)
    except UserError as error:
        raise UserError(f"{source}: {key}: {error}") from None
    except ValueError as expected:
        raise UserError(f"{source}: {key} must be {expected}, not {value!r}.") from None


def switch(value: Any) -> bool:
    """Parse true or false, which may also be written as yes, no, on or off."""
    if str(value).lower() not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[str(value).lower()]


def text(value: Any) -> str:
    """Parse a single value as text. None becomes the empty string."""
    if isinstance(value, list | tuple | dict | bool):
        raise ValueError("text")
    return "" if value is None else str(value)


def number(least: float = -math.inf, below: float = math.inf, whole: bool = False) -> Parser:
    """Return a parser for finite numbers with `least <= number < below`."""
    expected = "a whole number" if whole else "a number"
    expected += f" from {least}" if least > -math.inf else ""
    expected += f" and below {below}" if below < math.inf else ""

    def parser(value: Any) -> float:
        try:
            result = float(str(value))
        except ValueError:
            raise ValueError(expected) from None
        if not (math.isfinite(result) and least <= result < below) or (whole and result % 1):
            raise ValueError(expected)
        return int(result) if whole else result

    return parser


def integer(least: float = -math.inf, below: float = math.inf) -> Parser:
    """Return a parser for whole numbers with `least <= number < below`."""
    return number(least, below, whole=True)


def band(value: Any) -> str:
    """Parse the name of an input beyond RGB: `depth`, or the number of an image's band."""
    if value != "depth" and not (str(value).isdecimal() and 4 <= int(value) < 1000):
        raise ValueError("`depth` or a band's number from 4")
    return str(value)


def one_of(names: Collection[str]) -> Parser:
    """Return a parser that accepts only `names`."""

    def parser(value: Any) -> str:
        if not isinstance(value, str) or value not in names:
            raise unknown("the value", value, names)
        return value

    return parser


def list_of(item: Parser, length: int | None = None) -> Parser:
    """Return a parser for a list in square or round brackets, whose entries `item` parses.

    With no fixed `length`, a single value counts as a list of one entry.
    """

    def parser(value: Any) -> list[Any]:
        items = _as_list(value, nested=item is not text)
        if length is not None and len(items) != length:
            raise ValueError(f"a list of {length} entries")
        try:
            return [item(entry) for entry in items]
        except UserError:
            raise
        except ValueError as expected:
            raise ValueError(f"a list in which each entry is {expected}") from None

    return parser


def pairs_of(item: Parser) -> Parser:
    """Return a parser for a mapping or a list of pairs. It gives pairs, as JSON and yacs need."""

    def parser(value: Any) -> list[list[Any]]:
        expected = "a mapping such as {255: 1}"
        if isinstance(value, str) and value.strip().startswith("{"):
            value = _load(value.replace(":", ": "), expected)
        pairs = list(value.items()) if isinstance(value, Mapping) else value
        try:
            return sorted(list_of(list_of(item, 2))(pairs))
        except ValueError:
            raise ValueError(expected) from None

    return parser


def of_option(option: Option) -> Parser:
    """Return the parser for a part's option, which follows from the type of its default."""
    is_list = isinstance(option.default, list | tuple)
    example = next(iter(option.default), "") if is_list else option.default

    def within_limits(value: Any) -> float:
        result = number(option.minimum, whole=isinstance(example, int))(value)
        if result > option.maximum:
            raise ValueError(f"at most {option.maximum}")
        return result

    item: Parser = within_limits
    if isinstance(example, bool):
        item = switch
    elif isinstance(example, str):
        item = one_of(option.choices) if option.choices else text
    return list_of(item) if is_list else item


def _load(text: str, expected: str, as_typed: bool = False) -> Any:
    try:
        if as_typed:
            return load_yaml(f"list:\n{indent(text, ' ')}", "the value", text_keys=["list"])["list"]
        return load_yaml(text, "the value")
    except (YAMLError, TypeError):
        raise ValueError(expected) from None


def _as_list(value: Any, nested: bool) -> list[Any]:
    """Return `value` as a list, and parse it first if it is text in brackets.

    YAML reads round brackets as text, so they are made square. Unless `nested`, only the outer ones
    are, since a path may hold brackets.
    """
    if isinstance(value, str) and value.strip().startswith(("(", "[")):
        value = value.strip()
        if nested:
            value = value.replace("(", "[").replace(")", "]")
        elif value[0] + value[-1] == "()":
            value = f"[{value[1:-1]}]"
        value = _load(value, "a list such as [a, b]", as_typed=not nested)
    return list(value) if isinstance(value, list | tuple) else [value]


def side(original_size: int) -> Parser:
    """Return a parser for an image's side. The value `original_size` means the image's size."""

    def parser(value: Any) -> int:
        if (length := int(integer()(value))) < MIN_SIDE and length != original_size:
            raise ValueError(
                f"at least {MIN_SIDE} pixels, or {original_size} for the image's own size"
            )
        return length

    return parser


def patches(value: Any) -> int | list[int]:
    """Parse a number of patches: one count, or [rows, columns]."""
    try:
        return list_of(integer(1), 2)(value) if isinstance(value, list) else integer(1)(value)
    except ValueError:
        raise ValueError("a count from 1, or two as [rows, columns]") from None


def stride(value: Any) -> int:
    """Parse an output stride, which is 8 or 16."""
    if (result := int(integer()(value))) not in (8, 16):
        raise ValueError("8 or 16")
    return result


def colour(value: Any) -> list[int]:
    """Parse a colour into [red, green, blue]."""
    try:
        if isinstance(value, str):
            return list(ImageColor.getrgb(value)[:3])
        return list_of(integer(0, below=256), 3)(value)
    except ValueError:
        raise ValueError("[red, green, blue] in 0..255, or '#rrggbb' in quotes") from None


def unit(value: Any) -> float:
    """Parse a unit of depth into metres."""
    named = {"m": "1", "cm": "0.01", "mm": "0.001"}.get(str(value), str(value))
    try:
        return number(0)(float(Fraction(named)) if "/" in named else named)
    except (ValueError, ZeroDivisionError):
        raise ValueError("m, cm, mm, or a length in metres such as 1/256") from None


def input_scale(value: Any) -> str | float:
    """Parse how images are read: `auto`, `photo`, or a factor."""
    try:
        return value if value in ("auto", "photo") else number(0.001, below=16)(value)
    except ValueError:
        expected = "auto, photo, or a number from 0.001 and below 16"
        raise ValueError(f"{expected} (a size such as 0.5mm goes in PIXEL_SIZE)") from None


def pixel_size(value: Any) -> str:
    """Parse a pixel's size with its unit, and keep it as text."""
    try:
        if written := text(value).strip():
            parse_pixel_size(written)
    except ValueError:
        raise ValueError(
            "a length above 0 with its unit, such as 0.5mm (or nm, um, cm, m, in, ft), a width and "
            "a height such as 0.5x0.25mm, or a scan's 600dpi"
        ) from None
    return written


def camera(value: Any) -> str | list[float]:
    """Parse a camera: the path of its file, or [fx, fy, cx, cy]."""
    if not isinstance(value, list | tuple) and not text(value).lstrip().startswith(("[", "(")):
        return text(value)
    with suppress(ValueError):
        if min((numbers := list_of(number(), 4)(value))[:2]) > 1:
            return numbers
    raise ValueError("a camera's file, or [fx, fy, cx, cy] in pixels")
