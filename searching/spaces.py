"""Translate Determined's hyperparameter ranges and grids into Optuna's distributions."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from unite.settings.values import integer, number, parse
from unite.utils.errors import UserError, unknown

_FIELDS = {
    "const": ("val",),
    "categorical": ("vals",),
    "int": ("minval", "maxval"),
    "double": ("minval", "maxval"),
    "log": ("base", "minval", "maxval"),
}


@dataclass(frozen=True)
class Space:
    """A space is one hyperparameter's range. Optuna holds a choice as JSON, as it may be a list."""

    distribution: BaseDistribution

    @property
    def choices(self) -> list[str]:
        return list(getattr(self.distribution, "choices", ()))

    def value(self, param: Any) -> Any:
        """Convert Optuna's parameter to the setting's value."""
        return json.loads(param) if self.choices else param

    def param(self, value: Any) -> Any:
        """Convert the setting's value to Optuna's parameter."""
        return json.dumps(value) if self.choices else value


def find_spaces(raw: Mapping[str, Any], grid: bool, source: str, at: str = "") -> dict[str, Space]:
    """Return the spaces by dotted key, sorted. With `grid`, each is a choice among its points."""
    spaces: dict[str, Space] = {}
    for name, entry in sorted(raw.items()):
        if isinstance(entry, Mapping) and "type" not in entry:
            spaces |= find_spaces(entry, grid, source, f"{at}{name}.")
        elif isinstance(entry, Mapping) and _checked(entry, at + name, grid, source) != "const":
            spaces[at + name] = Space(_distribution(entry, grid))
    return spaces


def check_ranges(raw: Mapping[str, Any], source: str, at: str = "") -> None:
    """Refuse a range that a master refuses, among hyperparameters that `find_spaces` has read."""
    for name, space in raw.items():
        if not isinstance(space, Mapping):
            continue
        if "type" not in space:
            check_ranges(space, source, f"{at}{name}.")
        elif "minval" in space and space["minval"] == space["maxval"]:
            raise UserError(
                f"{source}: the minval and maxval of {at}{name} are equal. Widen the range, or "
                "give a plain value in its place."
            )
        elif space.get("count") is not None:
            parse(integer(1), space["count"], f"{at}{name}.count", source)


def filled(raw: Mapping[str, Any], values: Mapping[str, Any], at: str = "") -> dict[str, Any]:
    """Return the hyperparameters, with `values` in place of their spaces."""
    sections = {k: filled(v, values, f"{at}{k}.") for k, v in raw.items() if isinstance(v, Mapping)}
    return {key: values.get(at + key, sections.get(key, value)) for key, value in raw.items()}


def _checked(space: Mapping[str, Any], key: str, grid: bool, source: str) -> str:
    """Check a space's fields, and return its type."""
    if not isinstance(kind := space["type"], str) or kind not in _FIELDS:
        raise UserError(f"{source}: {unknown(f'for {key}, the type', kind, _FIELDS)}")
    ranged = "minval" in _FIELDS[kind]
    needed = {"type", *_FIELDS[kind]}
    if ranged and grid:
        needed.add("count")
    if not needed <= space.keys() <= needed | ({"count"} if ranged else set()):
        fields = ", ".join(sorted(needed - {"type"}))
        raise UserError(f"{source}: {key} is {dict(space)}. Here, give a {kind} just {fields}.")
    if kind == "categorical" and not (isinstance(space["vals"], list) and space["vals"]):
        raise UserError(f"{source}: the vals of {key} must be a list of one value or more.")
    if ranged:
        bound = integer() if kind == "int" else number()
        low, high = (parse(bound, space[end], f"{key}.{end}", source) for end in _FIELDS["int"])
        parse(integer(1), space.get("count") if grid else 1, f"{key}.count", source)
        base = parse(number(1e-9), space.get("base", 1), f"{key}.base", source)
        if low > high:
            raise UserError(f"{source}: the minval of {key} is above its maxval. Swap them.")
        if max(abs(low), abs(high)) * abs(math.log(base)) > 700:
            raise UserError(f"{source}: the minval and maxval of {key} are powers of its base.")
    return kind


def _distribution(space: Mapping[str, Any], grid: bool) -> BaseDistribution:
    if (kind := space["type"]) == "categorical" or grid:
        return CategoricalDistribution(list(map(json.dumps, space.get("vals") or _points(space))))
    if kind == "int":
        return IntDistribution(int(space["minval"]), int(space["maxval"]))
    ends = [float(space[end]) for end in ("minval", "maxval")]
    if kind == "log":
        ends = sorted(float(space["base"]) ** end for end in ends)
    return FloatDistribution(ends[0], ends[1], log=kind == "log")


def _points(space: Mapping[str, Any]) -> list[float]:
    """Return evenly spaced grid points, or the middle alone. Halves round away from 0."""
    low, high, count = float(space["minval"]), float(space["maxval"]), int(space["count"])
    if space["type"] == "int":
        count = min(count, int(high - low) + 1)
    points = [(low + high) / 2]
    if count > 1:
        points = [low + i * (high - low) / (count - 1) for i in range(count)]
    if space["type"] == "int":
        return [int(x + math.copysign(0.5, x)) for x in points]  # as a master rounds
    return [float(space["base"]) ** x for x in points] if space["type"] == "log" else points
