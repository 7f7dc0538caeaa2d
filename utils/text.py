"""Results as JSON and as text."""

import json
import math
from collections.abc import Mapping
from typing import Any


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a metric with nothing to measure is null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False, allow_nan=False)


def with_protocol(metrics: Mapping[str, float], normal_protocol: str) -> dict[str, Any]:
    """Angles mean nothing without their protocol, so every result states it."""
    return {**metrics, "normal_protocol": normal_protocol}


def as_line(results: Mapping[str, Any]) -> str:
    return "  ".join(f"{name}={short(value)}" for name, value in results.items())


def short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
