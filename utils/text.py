"""Results as JSON and as text."""

import json
import math
from collections.abc import Mapping
from typing import Any


def to_json(value: Any, indent: int | None = None) -> str:
    """Return `value` as strict JSON, in which NaN and infinite numbers become null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False, allow_nan=False)


def with_protocol(metrics: Mapping[str, float], normal_protocol: str) -> dict[str, Any]:
    """Return the metrics with `normal_protocol` added, since angles mean nothing without it."""
    return {**metrics, "normal_protocol": normal_protocol}


def as_line(results: Mapping[str, Any]) -> str:
    """Format results as one line of name=value pairs."""
    return "  ".join(f"{name}={short(value)}" for name, value in results.items())


def short(value: Any) -> str:
    """Format a float with four significant digits, and any other value with `str`."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def interval_in_words(ends: Mapping[str, float] | None) -> str:
    """Describe an interval, or say why there is none."""
    if ends is None:
        return "no interval was stored"
    if math.isnan(ends["low"]):
        return "too few differing images for an interval"
    return f"95% interval {short(ends['low'])} to {short(ends['high'])}"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
