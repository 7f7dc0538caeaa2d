"""The table of data sets, and the functions that open each one from the settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unite.data.frames import Frames
from unite.data.labels import DepthMap
from unite.data.layouts import cityscapes, nyud, pascal_context, taskonomy
from unite.data.layouts.folder import Folder
from unite.data.points.masks import Footprint
from unite.data.scenes.frames import SceneOptions, Scenes
from unite.data.synthetic import rooms
from unite.utils.errors import UserError

Values = Mapping[str, Any]
Opener = Callable[[Values, str, Sequence[str]], Frames]
USUAL_AXES = "x right, y away from the camera, z up"  # of normals


@dataclass(frozen=True)
class DataSet:
    """What unite knows about one value of DATASET_NAME, and how to open that data set."""

    # The class names of a label, if the data set states any.
    class_names: Callable[[Values, str], Sequence[str]]
    # Each label's kind of task, by the label's name. None allows any label.
    labels: Mapping[str, str] | None
    # Opens the split "train", "val" or "test", with the labels to find.
    open: Opener
    has_split: Callable[[Values, str], bool] = lambda _, split: split != "test"
    # Whether a label's classes are only those that happen to be labelled.
    infers_classes: Callable[[Values, str], bool] = lambda *_: False
    # Whether its normals are known to have x right, y away and z up.
    has_usual_axes: Callable[[Values], bool] = lambda _: False
    # For a kind of task that it has no files for, the label to make one from.
    derived: Mapping[str, str] = field(default_factory=lambda: {"edge": "seg"})
    # This data set's defaults for settings that the user leaves out, by key.
    defaults: Mapping[str, Callable[[Values], Any]] = field(default_factory=dict)
    # Whether its validation split is a benchmark's test set, by which nothing should be chosen.
    tests_on_val: bool = False
    # The classes that have objects, if the data set is known to have them for only some.
    countable: Sequence[str] = ()


def root_of(values: Values) -> Path:
    """Return DATASET_DIR as a path, after checking that it is a folder."""
    if not (path := values["DATASET_DIR"]):
        raise UserError(
            f"DATASET_DIR is not set, and {values['DATASET_NAME']} needs it. "
            "Add --set DATASET_DIR=FOLDER, or put it among the hyperparameters."
        )
    if not Path(path).is_dir():
        remedy = "Unzip it, and give that folder" if path.endswith(".zip") else "Correct the path"
        raise UserError(f"DATASET_DIR {path} is not a folder. {remedy}.")
    return Path(path)


def labelled_tasks(values: Values) -> list[str]:
    """Return which of seg, normal and depth have labels. A missing `folder` has none.

    Objects are a task only where nothing else is labelled. Beside other labels, a plan adds them.
    """
    labels = DATASETS[values["DATASET_NAME"]].labels
    usual = ["seg", "normal", "depth"]
    if "depth" in values["INPUT_BANDS"]:  # which is then no label, and neither are its normals
        usual.remove("depth")
        if labels is None and _is_there(values) and own_folder(values).derives_normals():
            usual.remove("normal")
    if labels is not None:
        return [task for task in usual if task in labels]
    if not _is_there(values):
        return []
    has_labels = own_folder(values).has_labels
    return [*filter(has_labels, usual)] or [*filter(has_labels, ["instances"])]


def normal_axes(values: Values) -> str:
    """Describe in words the axes of the normals that the model predicts."""
    if values["NORMAL_PROTOCOL"] != "geometric":
        return "none: the nddr protocol's vectors are not directions"
    channel = values["LABELS.NORMAL_X_CHANNEL"]
    if not channel and DATASETS[values["DATASET_NAME"]].has_usual_axes(values):
        return USUAL_AXES
    return f"those of the training labels, with the image's horizontal in channel {channel}"


def _is_there(values: Values) -> bool:
    return bool(values["DATASET_DIR"]) and Path(values["DATASET_DIR"]).is_dir()


def own_folder(values: Values, may_cut: bool = False) -> Folder:
    """Return the reader for the user's data set, which has the DATASET_NAME `folder`."""
    unit = values.get("TASKS.depth.UNIT", values["LABELS.DEPTH_UNIT"])
    limits = values.get("TASKS.depth.RANGE", values["LABELS.DEPTH_RANGE"])
    least_scale = values["TRAIN.SCALE_RANGE"][0] if values["TRAIN.RANDOM_SCALE"] else 1.0
    return Folder(
        root_of(values),
        values["LABELS.FORMAT"],
        values["LABELS.UNCOVERED"] == "void",
        values["LABELS.ORIENTATION"],
        values["CAMERA"],
        DepthMap(unit, tuple(limits)),
        tuple(values.get("TASKS.seg.CLASS_NAMES", values["CLASS_NAMES"])),
        Footprint(values["INPUT_SHORT_SIDE"], values["LOSS.STRIDE"], least_scale),
        values["LABELS.SPREAD_POINTS"],
        SceneOptions(
            values["BLOCKS.SIDE"],
            values["BLOCKS.PIXEL_SIZE"],
            values["LABELS.ATTRIBUTE"],
            values["LABELS.LINE_WIDTH"],
            may_cut,
        ),
        values["LABELS.JOIN"],
    )


def _blocks(values: Values, may_cut: bool = False) -> tuple[int, float]:
    """Return the side and the pixel size of a folder's blocks, or zeros if it has no scenes."""
    reader = own_folder(values, may_cut).reader if _is_there(values) else None
    return (reader.side, reader.pixel_size) if isinstance(reader, Scenes) else (0, 0.0)


def _unit_of_input_depth(values: Values) -> float:
    """Return the unit that the camera's file gives, so that the model still knows it without."""
    is_input = "depth" in values["INPUT_BANDS"] and _is_there(values)
    return own_folder(values).cameras_depth_unit() if is_input else 0.0


def _in_files(open_split: Callable[[Path, str, Sequence[str]], Frames]) -> Opener:
    return lambda values, split, labels: open_split(root_of(values), split, labels)


def _open_taskonomy(values: Values, split: str, labels: Sequence[str]) -> Frames:
    column = values["TASKONOMY.EVALUATE_ON"] if split == "val" else split
    return taskonomy.open_taskonomy(root_of(values), column, labels, values["TASKONOMY.SPLIT_FILE"])


def _open_rooms(values: Values, split: str, labels: Sequence[str]) -> Frames:
    return rooms.Rooms(split, values[f"ROOMS.N_{split.upper()}"], tuple(values["ROOMS.SIZE"]))


def _plain(layout: Any, opener: Opener, **more: Any) -> DataSet:
    """Describe a data set with fixed classes, whose labels are named after their kinds."""
    labels = {task: task for task in layout.TASKS}
    return DataSet(lambda *_: layout.CLASS_NAMES, labels, opener, **more)


DATASETS = {
    "nyud": replace(
        _plain(
            nyud,
            _in_files(nyud.open_nyud),
            tests_on_val=True,
            has_usual_axes=lambda v: Path(v["DATASET_DIR"], "list").is_dir(),
        ),
        class_names=lambda v, _: nyud.class_names(root_of(v) if _is_there(v) else None),
    ),
    "cityscapes": _plain(
        cityscapes,
        _in_files(cityscapes.open_cityscapes),
        tests_on_val=True,
        countable=cityscapes.COUNTABLE,
        defaults={"LABELS.DEPTH_RANGE": lambda _: [0.0, 100.0]},
    ),
    "pascal_context": DataSet(
        lambda _, label: pascal_context.CLASSES[label],
        pascal_context.LABELS,
        _in_files(pascal_context.open_pascal_context),
        derived={"edge": "context"},
        tests_on_val=True,
    ),
    "taskonomy": _plain(taskonomy, _open_taskonomy, defaults={"SKIP_BAD_FRAMES": lambda _: True}),
    "folder": DataSet(
        lambda v, label: own_folder(v).class_names(label) if _is_there(v) else (),
        None,
        lambda v, split, labels: own_folder(v).open(split, labels),
        has_split=lambda v, split: bool(own_folder(v).splits_for(split)),
        infers_classes=lambda v, label: label == "seg" and not own_folder(v).reader.lists_classes(),
        has_usual_axes=lambda v: _is_there(v) and own_folder(v).derives_normals(),
        derived={},
        defaults={
            "BLOCKS.SIDE": lambda v: _blocks(v, may_cut=not v["TRAIN.TILES"])[0],
            "BLOCKS.PIXEL_SIZE": lambda v: _blocks(v)[1],
            "INPUT_STRETCH": lambda v: _is_there(v) and own_folder(v).has_narrow_images(),
            "LABELS.DEPTH_UNIT": _unit_of_input_depth,
        },
    ),
    "rooms": _plain(rooms, _open_rooms, has_usual_axes=lambda _: True, countable=rooms.COUNTABLE),
}
