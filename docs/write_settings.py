"""Writes the manual's tables of settings from the schema: python docs/write_settings.py"""

import re
from collections.abc import Mapping
from pathlib import Path

from unite.settings.schema import SECTIONS, Setting
from unite.tasks import KINDS

_TABLE = r"(?ms)(^## {}\n.*?)^\| (?:Key|Kind) \|.*?\n(?=\n|\Z)"


def _shown(value: object) -> str:
    if value in ("", []):
        return "none"
    text = str(value).lower() if isinstance(value, bool) else str(value).replace("'", "")
    return "`" + re.sub(r"\.0\b", "", text) + "`"


def _settings(section: Mapping[str, Setting]) -> list[str]:
    rows = [f"| `{key}` | {_shown(own.default)} | {own.meaning} |" for key, own in section.items()]
    return ["| Key | Default | Meaning |", "|---|---|---|", *rows]


def _options() -> list[str]:
    rows = ["| Kind | Option | Meaning |", "|---|---|---|"]
    for name, kind in KINDS.items():
        for own in kind.options:
            meaning = own.meaning + f". Default: {_shown(own.default)}" * bool(own.default)
            rows.append(f"| `{name}` | `{own.name}` | {meaning or f'As `{own.overrides}`'} |")
    return rows


def pages() -> dict[Path, str]:
    """Each page's text, with the table under each of the schema's headings written anew."""
    tables = {
        "settings.md": {title: _settings(section) for title, section in SECTIONS.items()},
        "tasks.md": {"Options": _options()},
    }
    texts = {}
    for name, by_title in tables.items():
        text = (page := Path(__file__).with_name(name)).read_text(encoding="utf-8")
        for title, rows in by_title.items():
            if not (found := re.search(_TABLE.format(title), text)):
                raise LookupError(f"{page} has no table under the heading {title}.")
            text = text[: found.end(1)] + "\n".join(rows) + "\n" + text[found.end() :]
        texts[page] = text
    return texts


if __name__ == "__main__":
    for path, content in pages().items():
        path.write_text(content, encoding="utf-8")
