"""Filling in a page's template, which escapes everything."""

import math
from itertools import count
from pathlib import Path
from typing import Any

import jinja2


def render_in(folder: Path, template: str, /, **values: Any) -> str:
    """Return the HTML of a template in `folder`, which may include this folder's head.html."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    environment.globals["next_number"] = count().__next__  # for the ids of elements
    return environment.get_template(template).render(**values)


def _number(value: float | None, form: str = "") -> str:
    if value is None or not math.isfinite(value):
        return "−"
    return format(value, form or (".2f" if abs(value) >= 10 else ".3f"))
