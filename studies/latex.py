"""A study's tables as LaTeX, in plain ASCII, so that every engine and font encoding takes them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from unite.studies.table import Cell, Table

_SYMBOLS = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after a line's end, they would be its options
    **{sign: f"${sign}$" for sign in "<>|"},
    **{sign: f"\\texttt{{\\char{ord(sign)}}}" for sign in '"`'},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "-": "-{}",  # two would make a dash
    "“": "``",
    "”": "''",
    "−": "$-$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "≤": r"$\leq$",
    "°": r"$^\circ$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "æ": r"\ae{}",
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0307\u0308\u030a\u030c\u0327", "`'^~=.\"rvc", strict=True)
)
_GREEK = "ΓΔΘΛΞΠΣΦΨΩαβγδεζηθικλμνξπρστυφχψω"  # the letters that TeX has a command for


def as_latex(tables: Sequence[Table], warnings: Sequence[str]) -> str:
    """Return a float for each table. The first one's caption ends with the warnings."""
    lines = [r"% Needs \usepackage{booktabs, graphicx}."]
    for table in tables:
        notes = warnings if table is tables[0] else []
        lines += [
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{escaped(' '.join([table.caption, *notes]))}}}",
            rf"\label{{tab:unite-{table.name}}}",
            r"\smallskip\small\setlength{\tabcolsep}{3pt}",
            r"\providecommand{\resizebox}[3]{#3}% without graphicx, it keeps its size",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *_tabular(table),
            "}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _tabular(table: Table) -> Iterator[str]:
    """Yield the lines of one table. To save width, a spread or an interval's end gets a line."""
    yield rf"\begin{{tabular}}{{@{{}}l{'c' * (len(table.headings) - 1)}@{{}}}}"
    yield r"\toprule"
    spans, rules, last = [], [], 0
    for task, width in table.groups():
        spans.append(rf"\multicolumn{{{width}}}{{c}}{{{escaped(task)}}}")
        if task:
            rules.append(rf"\cmidrule(lr){{{last + 1}-{last + width}}}")
        last += width
    if rules:
        yield rf"{' & '.join(spans)} \\ {' '.join(rules)}"
    # A heading's unit and arrow, or else its last word, go on a second line.
    halves = [re.split(r" (?=\(|\S+$)", heading, maxsplit=1) for _, heading in table.headings]
    yield _line([escaped(first) for first, *_ in halves])
    yield _line([escaped("".join(rest)) for _, *rest in halves])
    yield r"\midrule"
    for cells in table.lines:
        if cells is not table.lines[0]:
            yield r"\addlinespace[2pt]"
        yield _line([_text(cell) for cell in cells])
        for parts in zip_longest(*(re.findall(r"[^,]+,?", cell.detail) for cell in cells)):
            yield _line([rf"\scriptsize {escaped(part)}" if part else "" for part in parts])
    yield r"\bottomrule"
    yield r"\end{tabular}%"


def _line(cells: Sequence[str]) -> str:
    return rf"{' & '.join(cells)} \\"


def _text(cell: Cell) -> str:
    return rf"\textbf{{\boldmath {escaped(cell.text)}}}" if cell.bold else escaped(cell.text)


def escaped(text: str) -> str:
    """Return LaTeX that prints `text`. A character that TeX's fonts lack becomes its code point."""
    letters = unicodedata.normalize("NFC", " ".join(text.split()))
    return re.sub(r"-\{\}(?!-)", "-", "".join(map(_character, letters)))


def _character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if character.isascii() and character.isprintable():
        return character
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{name.title() if character.isupper() else name}$"
    parts = unicodedata.normalize("NFD", character)  # a letter, and then its accents
    if parts[0].isascii() and (accent := _ACCENTS.get(parts[1:])):
        return f"\\{accent}{{{parts[0]}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"
