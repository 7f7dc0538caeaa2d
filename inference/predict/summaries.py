"""The files that are about all images, and the record of each image that they are made from."""

import json
from functools import cache
from typing import Any, NamedTuple

from unite.inference.predict.journal import Journal, Origin
from unite.inference.writers.base import RECORDS, Writer
from unite.utils.errors import UserError
from unite.utils.logs import log


class Record(NamedTuple):
    """A record is what a writer keeps of one image. It holds for as long as `file` does."""

    name: str  # of the image
    file: str  # one of the image's files
    key: str  # of that file's origin
    version: str  # a digest of the writer's version
    content: Any

    def as_json(self) -> str:
        return json.dumps(self, default=_as_list)


def record_file(writer: Writer, name: str) -> str:
    """Return the file of one image's record."""
    return f"{RECORDS}/{writer.summary_files[0]}/{name}.json"


def write_summaries(journal: Journal, writer: Writer, version: str, replaces_users: bool) -> None:
    """Write a writer's `summary_files`, from the records of its present `version`."""
    if not (records := _records(journal, writer, version)):
        return
    texts = writer.summarise(records, journal.folder)
    for file, text in zip(writer.summary_files, texts, strict=True):
        if replaces_users or not journal.is_users(file):
            journal.write_text(file, text, Origin())
            continue
        path = journal.folder / file
        if not isinstance(text, str):
            log.warning("%s is yours, so it stays. Move it away, and run the command again.", path)
            continue
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        if lacking := ", ".join(line for line in text.splitlines() if line not in lines):
            log.warning("%s is yours, so it stays. Add %s to it.", path, lacking)


def _records(journal: Journal, writer: Writer, version: str) -> dict[str, Any]:
    """Return the records of the images whose predictions were not deleted or replaced."""
    contents, n_outdated = {}, 0
    start = record_file(writer, "").removesuffix(".json")
    origin_of = cache(journal.origin)  # since a video's frames share its file
    for file in journal.in_order(start):
        if journal.wrote(file):
            record = Record(*json.loads((journal.folder / file).read_bytes()))
            origin = origin_of(record.file)
            holds = origin.key == record.key if origin else (journal.folder / record.file).exists()
            if holds and record.version == version:
                contents[record.name] = record.content
            elif holds:
                n_outdated += 1
    if n_outdated:
        log.warning(
            "%s leaves out %d images that %s. To have them in it, predict them again.",
            *(journal.folder / writer.summary_files[0], n_outdated, writer.why_outdated),
        )
    return contents


def _as_list(value: Any) -> Any:
    """Convert a number or an array of NumPy or torch, for JSON."""
    if not hasattr(value, "tolist"):
        raise UserError(f"An output format's record holds {value!r}, which JSON cannot hold.")
    return value.tolist()
