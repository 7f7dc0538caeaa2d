"""Writes the manual's tables of settings from the schema: python docs/write_settings.py"""

import re
from collections.abc import Iterable
from pathlib import Path

from unite.settings.schema import SCHEMA, SECTIONS
from unite.tasks import KINDS

# These settings are listed in the first and the last table, and not under their schema's section.
_MAIN_KEYS = [
    "DATASET_NAME",
    "DATASET_DIR",
    "MTL.TASKS",
    "MTL.BACKBONE_TYPE",
    "MODEL.FROZEN_STAGES",
    "INPUT_SHORT_SIDE",
    "TRAIN.OUTPUT_SIZE",
    "BASE_LR",
    "MTL.LOSS_FACTORS",
    "TRAIN.HOLDOUT",
]
_PAPER_KEYS = [
    "NORMAL_PROTOCOL",
    "TEST.RANDOM_SCALE",
    "TEST.RANDOM_MIRROR",
    "TEST.RANDOM_CROP",
    "TEST.RANDOM_JITTER",
    "MODEL.FIT_INPUT",
    "MODEL.RECONSTRUCT_SRC",
    "MODEL.BN_BEFORE_ACTIVATION",
    "HEAD_FACTOR",
    "FC8_W_FACTOR",
    "FC8_B_FACTOR",
]

_TABLE = r"(?ms)(^## {}\n.*?)^\| (?:Key|Kind) \|.*?\n(?=\n|\Z)"


def _shown(value: object) -> str:
    if value in ("", []):
        return "none"
    text = str(value).lower() if isinstance(value, bool) else str(value).replace("'", "")
    return "`" + re.sub(r"\.0\b", "", text) + "`"


def _settings(keys: Iterable[str]) -> list[str]:
    rows = [f"| `{key}` | {_shown(SCHEMA[key].default)} | {SCHEMA[key].meaning} |" for key in keys]
    return ["| Key | Default | Meaning |", "|---|---|---|", *rows]


def _settings_tables() -> dict[str, list[str]]:
    """Return the rows of each table of settings.md, by its heading. A setting has one row."""
    tables = {"The ten main settings": _settings(_MAIN_KEYS)}
    for title, section in SECTIONS.items():
        tables[title] = _settings(key for key in section if key not in _MAIN_KEYS + _PAPER_KEYS)
    tables["Only for reproducing the papers"] = _settings(_PAPER_KEYS)
    return tables


def _options() -> list[str]:
    rows = ["| Kind | Option | Meaning |", "|---|---|---|"]
    for name, kind in KINDS.items():
        for option in kind.options:
            meaning = option.meaning
            if option.default:
                meaning += f". Default: {_shown(option.default)}"
            rows.append(f"| `{name}` | `{option.name}` | {meaning or f'As `{option.overrides}`'} |")
    return rows


def pages() -> dict[Path, str]:
    """Return each page's text, with its tables written again from the schema."""
    tables = {
        "settings.md": _settings_tables(),
        "tasks.md": {"Options": _options()},
    }
    texts = {}
    for name, by_title in tables.items():
        text = (page := Path(__file__).with_name(name)).read_text(encoding="utf-8")
        for title, rows in by_title.items():
            if not (match := re.search(_TABLE.format(title), text)):
                raise LookupError(f"{page} has no table under the heading {title}.")
            text = text[: match.end(1)] + "\n".join(rows) + "\n" + text[match.end() :]
        texts[page] = text
    return texts


if __name__ == "__main__":
    for path, content in pages().items():
        if content != path.read_text(encoding="utf-8"):
            path.write_text(content, encoding="utf-8")
