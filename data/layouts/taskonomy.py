"""Read Taskonomy, stored by building or by domain, and split by a CSV file of buildings."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unite.data.frames import FileFrames, Frames
from unite.data.index import FileIndex
from unite.data.labels import ClassMap, DepthMap, LabelKind
from unite.data.labels.depth_map import read_depth_values
from unite.data.sources import FileSource, Size, source_at
from unite.data.sources.photos import read_rgb
from unite.utils.errors import UserError
from unite.utils.files import files_under, read_lines

TASKS = ("seg", "normal", "depth")
CLASS_NAMES = (
    "background", "bottle", "chair", "couch", "potted plant", "bed", "dining table", "toilet", "tv",
    "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase",
)  # fmt: skip

_CLASSES = ClassMap(len(CLASS_NAMES), ignore_label=0, offset=1)
_DOMAIN_OF_TASK = {"seg": "segment_semantic", "normal": "normal", "depth": "depth_zbuffer"}
_FILE_ENDS = {"segment_semantic": "segmentsemantic", "mask_valid": "depth_zbuffer"}
_IMAGE_END = "_domain_rgb.png"
_DEPTH_UNIT, _NO_DEPTH = 1 / 512, 2**16 - 1


def open_taskonomy(root: Path, split: str, tasks: Sequence[str], split_file: str = "") -> Frames:
    """Open the buildings that are marked in the column `split` of the CSV file."""
    index, path = FileIndex(root), _find_split_file(root, split_file)
    absent = [name for name in _buildings(path, split) if not _add_building(index, name, tasks)]
    if not (len(index) or index.problems or index.missing):
        raise UserError(
            f"{root} holds no building that {path.name} marks for {split}, as BUILDING/rgb or "
            "rgb/taskonomy/BUILDING. Correct DATASET_DIR or TASKONOMY.SPLIT_FILE."
        )
    if absent:
        index.warnings.append(
            f"{len(absent)} {split} buildings of {path.name} are not in {root}, and are left out: "
            f"{', '.join(absent)}."
        )
    return _Taskonomy(index, _CLASSES)


def _find_split_file(root: Path, name: str) -> Path:
    if name:
        return root / Path(name).expanduser()
    paths = [path for path in root.glob("[!.]*") if path.suffix.lower() == ".csv"]
    if len(paths) != 1:
        raise UserError(
            f"{root} holds {len(paths)} CSV files, not one. "
            "Name the one with the columns id,train,val,test in TASKONOMY.SPLIT_FILE."
        )
    return paths[0]


def _buildings(path: Path, split: str) -> list[str]:
    lines = read_lines(path)
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines.values())]
    header = [cell.lower() for cell in rows[0]] if rows else []
    if "id" not in header or split not in header:
        raise UserError(f"{path} must start with the line id,train,val,test, with commas.")
    buildings = set()
    for number, row in zip(list(lines)[1:], rows[1:], strict=False):
        cells = dict(zip(header, row, strict=False))
        if any(row) and (cells.get(split) not in ("0", "1") or not cells.get("id")):
            raise UserError(f"{path}, line {number}: expected a building, and 0 or 1 for {split}.")
        if cells.get(split) == "1":
            buildings.add(cells["id"])
    return sorted(buildings)


def _add_building(index: FileIndex, building: str, tasks: Sequence[str]) -> bool:
    """Add a building's frames to `index`, and return whether it has any images."""
    by_building = (index.root / building / "rgb").is_dir()

    def folder(domain: str) -> str:
        return f"{building}/{domain}" if by_building else f"{domain}/taskonomy/{building}"

    domains = {task: [_DOMAIN_OF_TASK[task]] for task in tasks}
    names = [n for n in files_under(index.root / folder("rgb"), {".png"}) if "_domain_" in n]
    for task in tasks:
        if names and not index.listing(wanted := folder(_DOMAIN_OF_TASK[task])):
            index.problems.append(
                f"{index.root / wanted} is missing or empty. Download it, drop {task} from "
                f"MTL.TASKS, or drop {building} from the split file."
            )
            del domains[task]
        elif index.listing(folder("mask_valid")):
            domains[task].append("mask_valid")
    for name in names:
        key = name[: -len(_IMAGE_END)]
        labels = {
            task: [
                index.first_of(f"{folder(d)}/{key}_domain_{_FILE_ENDS.get(d, d)}.png")
                for d in task_domains
            ]
            for task, task_domains in domains.items()
        }
        index.add(key, f"{folder('rgb')}/{name}", labels)
    index.forget_listings()
    return bool(names)


class _Taskonomy(FileFrames):
    def read_label(
        self, index: int, task: str, kind: LabelKind, source: FileSource, size: Size | None
    ) -> np.ndarray:
        if isinstance(kind, ClassMap):
            label = kind.read(source)
        elif isinstance(kind, DepthMap):
            stored = read_depth_values(source)
            label = kind.masked((stored * _DEPTH_UNIT).astype(np.float32), stored != _NO_DEPTH)
        else:
            label = kind.read(source).astype(np.float32) / 127 - 1
        for path in self.companions(index, task):
            valid = np.asarray(read_rgb(source_at(path)).convert("L")) > 0
            if valid.shape != label.shape[:2]:
                raise UserError(f"{path} and {source} differ in size. Save both at one size.")
            label = kind.masked(label, valid)
        return label
