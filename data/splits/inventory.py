"""A list of images with checksums of their labels, in the form that a checkpoint stores."""

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from unite.data.frames import Frames
from unite.data.labels import OBJECTS
from unite.data.splits.contents import LOOK, contents_of, nearest_looks

# A row has 44 bytes. `stem` is a hash of the file's name, less what a second export changes in it.
_ROW = np.dtype([("digest", "<u8"), ("look", "<i2", LOOK), ("stem", "<u4")])
_ROBOFLOW_ENDING = re.compile(r"_\w{3,4}\.rf\.[0-9a-z]+$", re.I)


class Match(NamedTuple):
    """For each image, the row of an inventory that it corresponds to, or -1."""

    itself: np.ndarray  # the same file, or else the one image that is most like that row
    copy: np.ndarray  # also any further copies of that row
    alike: np.ndarray  # also images that cannot be told from it, as a fixed camera's


@dataclass(frozen=True)
class Inventory:
    """This identifies images and their labels, wherever the files lie."""

    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, _ROW))
    labels: Mapping[str, np.ndarray] = field(default_factory=dict)  # 0 where there is no label

    @staticmethod
    def of(frames: Frames, with_labels: bool = False) -> "Inventory":
        """List the frames' images, in order."""
        contents, rows = contents_of(frames), np.zeros(len(frames), _ROW)
        rows["digest"], rows["look"] = contents.digests, contents.looks
        paths = (PurePosixPath(frames.name(index)) for index in range(len(frames)))
        stems = (path.name if frames.has_blocks else path.stem for path in paths)
        rows["stem"] = [crc32(os.fsencode(_ROBOFLOW_ENDING.sub("", stem))) for stem in stems]
        return Inventory(rows, _label_checksums(frames) if with_labels else {})

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "Inventory":
        labels = {k: np.frombuffer(b64decode(text), "<u4") for k, text in record["labels"].items()}
        return Inventory(np.frombuffer(b64decode(record["rows"]), _ROW), labels)

    def as_record(self) -> dict[str, Any]:
        labels = {name: b64encode(sums.tobytes()).decode() for name, sums in self.labels.items()}
        return {"rows": b64encode(self.rows.tobytes()).decode(), "labels": labels}

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, images: "Inventory") -> Match:
        """Find each of `images` in this inventory, by its bytes or else by its look."""
        row_of = {digest: row for row, digest in enumerate(self.rows["digest"].tolist())}
        row = np.array([row_of.get(digest, -1) for digest in images.rows["digest"].tolist()], int)
        distance, is_sure = np.full(len(row), -1.0), row >= 0
        unknown, distinct = np.flatnonzero(~is_sure), np.array(list(row_of.values()), int)
        a, b = images.rows[unknown], self.rows[distinct]
        nearest, distance[unknown], is_sure[unknown] = nearest_looks(
            a["look"], b["look"], a["stem"], b["stem"]
        )
        row[unknown] = np.append(distinct, -1)[nearest]
        copy, least = np.where(is_sure, row, -1), np.full(len(self) + 1, np.inf)
        np.minimum.at(least, copy, distance)
        return Match(np.where(distance <= least[copy], copy, -1), copy, row)

    def with_looks_of(self, images: "Inventory") -> "Inventory":
        """Return a copy in which the files that are among `images` have their looks and stems."""
        rows, places = self.rows.copy(), images.find(self).itself
        unknown = (places >= 0) & ~rows["look"].any(1)
        rows[unknown] = images.rows[places[unknown]]
        return Inventory(rows, self.labels)

    def listing(self) -> str:
        """Return a hash of the images' names and order, and of which labels each has."""
        return short_hash(self.rows["stem"], *(self.labels[k] > 0 for k in sorted(self.labels)))


def short_hash(*columns: np.ndarray) -> str:
    return sha256(b"".join(column.tobytes() for column in columns)).hexdigest()[:12]


def _label_checksums(frames: Frames) -> dict[str, np.ndarray]:
    """Return each label's checksum by frame. Of a shared file, only the frame's part counts."""
    checksums, of_file = dict[str, np.ndarray](), cache(_file_checksum)
    for index in range(len(frames)):
        parts = {os.path.normpath(path): part for path, part in frames.parts(index).items()}
        for name, paths in frames.label_files(index).items():
            points = frames.point_rows(index) if name == "seg" else ()
            content = repr([tuple(row.point) for row in points]).encode()
            content += frames.grouping(index) if name == OBJECTS else b""
            for path in map(os.path.normpath, paths):
                content += parts.get(path) or of_file(path)
            if name not in checksums:
                checksums[name] = np.zeros(len(frames), "<u4")
            checksums[name][index] = crc32(content) or 1
    return checksums


def _file_checksum(path: str) -> bytes:
    try:
        return b"%d " % crc32(Path(path).read_bytes())
    except OSError:  # reported later, when the frame is read
        return b""
