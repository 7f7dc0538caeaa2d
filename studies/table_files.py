"""Writing a study's comparison.json, table.csv, table.tex and table.md."""

import csv
import io
import math
import re
from pathlib import Path
from typing import Any

from tabulate import tabulate

from unite.studies.comparison import compare_rows
from unite.studies.latex import as_latex
from unite.studies.results import read_results
from unite.studies.table import Cell, Comparison, tables
from unite.utils.atomic import write_text
from unite.utils.text import to_json

# An underscore inside a word means nothing to Markdown, and the terminal reads better with it bare.
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
# What pandas or Excel would take for a formula, a number, a truth value or a missing value.
_NOT_TEXT = re.compile(r"[\W\d].*|(?i:nan|n/?a|null|true|false|inf|infinity)|None", re.DOTALL)


def write_tables(folder: Path) -> dict[str, Any]:
    """Write the tables and comparison.json of the study in `folder`, and return the latter."""
    comparison = compare_rows(read_results(folder))
    write_text(folder / "comparison.json", to_json(comparison, indent=2))
    write_text(folder / "table.csv", as_csv(comparison))
    write_text(folder / "table.tex", as_latex(tables(comparison), comparison["warnings"]))
    write_text(folder / "table.md", f"{as_markdown(comparison)}\n")
    return comparison


def as_markdown(comparison: Comparison) -> str:
    """Return each table with its caption, and then the warnings."""
    blocks = []
    for table in tables(comparison):
        headings = [_escaped(" ".join(heading)) for heading in table.headings]
        lines = [[_markdown_cell(cell) for cell in line] for line in table.lines]
        blocks.append(tabulate(lines, headings, "github", disable_numparse=True))
        blocks.append(_escaped(table.caption))
    if warnings := comparison["warnings"]:
        blocks.append("\n".join(f"- {_escaped(warning)}" for warning in warnings))
    return "\n\n".join(blocks)


def _markdown_cell(cell: Cell) -> str:
    text = f"**{_escaped(cell.text)}**" if cell.bold else _escaped(cell.text)
    return f"{text} {cell.detail}".strip()


def _escaped(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", " ".join(text.split()))


def as_csv(comparison: Comparison) -> str:
    """Return a line for each row, with every figure unrounded. An unknown figure is left empty."""
    lines = [_csv_line(comparison, name) for name in comparison["rows"]]
    writer = csv.DictWriter(content := io.StringIO(), lines[0], lineterminator="\n")
    writer.writerow({key: _csv_value(key) for key in lines[0]})
    writer.writerows({key: _csv_value(value) for key, value in line.items()} for line in lines)
    text = content.getvalue()
    return text if text.isascii() else f"\ufeff{text}"  # Excel reads UTF-8 only after this mark


def _csv_line(comparison: Comparison, name: str) -> dict[str, Any]:
    row, against = (comparison["rows"][key] for key in (name, comparison["against"]))
    line = {"row": name, "seeds": len(row["seeds"])}
    line["pairs"] = len({*row["seeds"]} & {*against["seeds"]}) if row["paired"] else None
    line |= {key: row[key] for key in ("parameters", "trained_parameters", "flops")}
    line |= dict(zip(("flops_height", "flops_width"), row["size"] or [None, None], strict=True))
    for key, column in comparison["columns"].items():
        prefix = f"{column['task']}_" if column["task"] else ""
        title = prefix + key.removeprefix(prefix)
        score, difference = row["metrics"].get(key, {}), row["paired"].get(key, {})
        line |= {title: score.get("mean"), f"{title}_sd": score.get("sd")}
        line[f"{title}_diff"] = difference.get("mean")
        line |= {
            f"{title}_{part}": difference.get(part) for part in ("low", "high", "seeds_needed")
        }
    left_out = [f"Seed {seed}: {why['state']}." for seed, why in row["left_out"].items()]
    mismatch = [f"Not compared: {row['mismatch']}"] if row["mismatch"] else []
    versions = (f"{package} {' and '.join(of)}" for package, of in row["versions"].items() if of)
    return line | {"versions": ", ".join(versions), "note": " ".join(left_out + mismatch)}


def _csv_value(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _NOT_TEXT.fullmatch(value) else value
    return value if value is not None and math.isfinite(value) else ""
