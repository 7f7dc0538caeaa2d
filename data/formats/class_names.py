"""Read lists of classes, and compare the spellings of their names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from unite.data.labels import VOID
from unite.utils.errors import UserError
from unite.utils.files import read_lines
from unite.utils.yaml_files import load_yaml

BACKGROUND, IGNORED = "background", "__ignore__"

_NUMBER_FIRST = r"(?P<number>\d+)\s*[,:;=\t]\s*(?P<name>.+)"
_NUMBER_LAST = r"(?P<name>.+?)\s*[,;=\t]\s*(?P<number>\d+)"
_NUMBER_AND_SPACE = r"(?P<number>\d+)[.)]? +(?P<name>.+)"
_HEADER = re.compile(r"(?i)((id|idx|index|number|value|pixel|class|label|name)[\W_]*){2,}")
_VOID_NAME = re.compile(r"(?i)_*(void|ignored?|unlabell?ed)_*")


def tidy_names(names: Iterable[str]) -> tuple[str, ...]:
    """Normalise class names. LabelMe's `_background_` is renamed, and `__ignore__` is dropped."""
    return tuple(tidy_name(name) for name in names if name != IGNORED)


def tidy_name(name: object) -> str:
    """Normalise a class name's accents and outer spaces, and LabelMe's `_background_`."""
    text = unicodedata.normalize("NFC", str(name)).strip()
    return BACKGROUND if text.strip("_") == BACKGROUND else text


def name_of_class(name: object, number: object) -> str:
    """Return the name that a file gives a class, or `class_NUMBER` if it gives none."""
    return ("" if name is None else str(name).strip()) or f"class_{number}"


def as_unquoted(name: str) -> str:
    """Return what a class name becomes where YAML reads it unquoted, as a master does: 007 is 7."""
    if re.fullmatch(r"class_\d+", name):  # it had no name
        return "None"
    if re.fullmatch(r"(?i)[-+.]?\d[\w.+-]{0,30}|true|false|null|~", name):
        with suppress(ValueError):
            return str(load_yaml(name, "A class name"))
    return name


def places_of_classes(names: Iterable[str], among: Sequence[str]) -> list[int | None]:
    """Return each name's index in `among`, or None. Match exactly first, then loosely.

    A stored run may hold the lines of a numbered list, whose numbers then give the order.
    """
    names = list(names)
    if set(among).isdisjoint(names):
        among = list(numbered_classes(among).values()) or among
    exact = {tidy_name(name): place for place, name in enumerate(among)}
    tidy = list(map(tidy_name, names))
    places = [exact.get(name) for name in tidy]
    for respell, respell_among in ((str.casefold,) * 2, (as_unquoted, str), (str, as_unquoted)):
        taken = set(places)
        free = {respell_among(name): at for name, at in exact.items() if at not in taken}
        places = [
            free.pop(respell(name), None) if place is None else place
            for name, place in zip(tidy, places, strict=True)
        ]
    return places


def listed_names(path: Path) -> tuple[str, ...]:
    """Return the class names in a file, one per line, or nothing if there is no such file."""
    return tuple(listed_classes(path).values())


def listed_classes(path: Path) -> dict[int, str]:
    """Return the classes in a file by their numbers, which are their positions unless stated."""
    if not path.exists():
        return {}
    lines = list(read_lines(path).values())
    if not (classes := numbered_classes(lines) or dict(enumerate(tidy_names(lines)))):
        raise UserError(f"{path} is empty. It needs one class name a line.")
    return classes


def numbered_classes(lines: Sequence[str]) -> dict[int, str]:
    """Return the classes of lines such as `2,pallet` in order, or nothing if they are not so."""
    if lines and _HEADER.fullmatch(lines[0]):
        lines = lines[1:]
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST, _NUMBER_AND_SPACE):
        rows = [row for line in lines if (row := re.fullmatch(pattern, line))]
        classes = {int(row["number"]): tidy_name(row["name"].strip("\"'")) for row in rows}
        if not rows or len(set(classes.values())) < len(lines):
            continue
        classes = {
            number: name
            for number, name in sorted(classes.items())
            if name != IGNORED and not (number == VOID and _VOID_NAME.fullmatch(name))
        }
        # In `10 mph` and `50 cents` the number is part of the name.
        if pattern != _NUMBER_AND_SPACE or 0 in classes or max(classes, default=0) == len(classes):
            return classes
    return {}
