"""Results as JSON and as text."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from unite.utils.cache_folder import as_size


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


def in_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def survey_lines(found: Mapping[str, Any]) -> Iterator[str]:
    shares: dict[str, dict[str, float]] = {}
    if found["format"]:
        yield f"Format: {found['format']}"
    for split, summary in found["splits"].items():
        yield f"{split}: {summary['images']} images"
        for task, own in summary["tasks"].items():
            yield (
                f"  {task:<8} {own['labelled_images']} labelled, "
                f"{own['valid_pixel_percent']:.1f}% of all pixels valid"
            )
            if own.get("absent_classes"):
                yield f"  {'':<8} absent: {', '.join(own['absent_classes'])}"
            for name, share in own.get("class_percent", {}).items():
                shares.setdefault(name, {})[split] = share
    if shares:
        yield "\n" + "".join(f"{split + ' %':>8}" for split in next(iter(shares.values())))
        for name, by_split in shares.items():
            yield "".join(f"{share:8.2f}" for share in by_split.values()) + f"  {name}"
    yield ""
    yield from (f"Warning: {warning}" for warning in found["warnings"])
    yield from (f"Problem: {problem}" for problem in found["problems"])
    if not found["problems"]:
        yield "No problems."


def audit_lines(found: Mapping[str, Any]) -> Iterator[str]:
    for task, frames in found.items():
        yield f"{task}, the most suspect first"
        yield from (f"{own['score']:7.2f}  {own['image']}  {own['finding']}" for own in frames)
        yield ""


def cache_lines(found: Mapping[str, Any]) -> Iterator[str]:
    for name, own in found["models"].items():
        size = f"{own['views']:>8} views {as_size(own['bytes']):>10}"
        yield f"{name:<30}{size}   last used {own['last_used']}"
    size = as_size(found["bytes"])
    yield (
        f"Removed {size} from {found['folder']}."
        if found["cleared"]
        else f"{found['folder']} holds {size}."
    )


def quantised_lines(found: Mapping[str, Any]) -> Iterator[str]:
    files = found["files"]
    width = max(map(len, files["int8"]))
    yield "\n" + " " * width + "".join(f"{name:>10}" for name in files)
    for key in files["int8"]:
        yield f"{key:<{width}}" + "".join(f"{short(own[key]):>10}" for own in files.values())
    yield f"Scored on {found['scored_on']} validation frames, and timed at {found['timed_on']}."
