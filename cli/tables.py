"""The terminal's text for a check, an audit, the cache and a quantised file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from unite.utils.cache_folder import as_size
from unite.utils.text import short


def in_columns(rows: Sequence[Sequence[str]]) -> str:
    """Align rows of text, which stays as it is even where it looks like a number."""
    return tabulate(rows, tablefmt="plain", disable_numparse=True)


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
    rows = [[key, *(short(figures[key]) for figures in files.values())] for key in files["int8"]]
    yield "\n" + in_columns([["", *files], *rows])
    yield f"Scored on {found['scored_on']} validation frames, and timed at {found['timed_on']}."
