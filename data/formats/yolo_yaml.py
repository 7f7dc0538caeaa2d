"""Find the classes, splits and images that YOLO's data.yaml names, whatever machine wrote it."""

import os
import posixpath
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unite.data.formats.base import Entry, Format
from unite.data.formats.class_names import name_of_class
from unite.data.formats.matching import ImageFinder, is_set_aside, match_labels, report_orphans
from unite.data.formats.paths import by_stem, joined, names_in, role_of, stems_under
from unite.data.formats.plain import MASK_FOLDERS, beside_images, image_folders
from unite.data.index import FileIndex
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, files_under, read_lines, read_text, reading
from unite.utils.yaml_files import read_yaml

_ROLES = ("train", "val", "test")
_TEXT_KEYS = (*_ROLES, "valid", "path", "masks_dir", "names")


def description(root: Path) -> str:
    """Return the name of the YAML file that describes the data set, or "" if there is none."""
    names = [name for name in names_in(root) if name.endswith((".yaml", ".yml"))]
    usual = [name for name in names if name.startswith("data")]
    return next(iter(usual or [n for n in names if "names:" in read_text(root / n, 2**16)]), "")


def content(root: Path) -> dict[str, Any]:
    """Return what the YAML file holds. A broken one gives nothing, and `class_names` reports it."""
    with suppress(UserError):
        if name := description(root):
            return read_yaml(root / name, _TEXT_KEYS)
    return {}


def class_names(path: Path) -> dict[int, str]:
    """Return the classes of a YAML file by their numbers, in order."""
    with reading(path, "YAML with the classes' names", "Give them as names: [cat, dog]"):
        names = read_yaml(path, _TEXT_KEYS)["names"]
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return dict(sorted((int(number), name_of_class(name, number)) for number, name in pairs))


def is_list(source: str) -> bool:
    """Return whether a split's source is a text file of image paths, and not a folder."""
    return source.lower().endswith(".txt")


def find_splits(root: Path) -> dict[str, str]:
    """Return each split's folder or list. The folders' names decide what the YAML file does not."""
    splits: dict[str, str] = {}
    for role, _, source in _stated(root):
        if source and source not in splits.values():
            words = source.removesuffix(".txt").split("/")
            names = [word for word in words if role_of(word) == role]
            names += [role, f"{role}{len(splits) + 1}", f"{role}_{len(splits) + 1}"]
            splits[next(name for name in names if name not in splits)] = source
    decided = set(map(role_of, splits))
    for name, folder in image_folders(root).items():
        if (role_of(name) or "train") not in decided and folder not in splits.values():
            splits[name] = folder
    return splits


def label_folders(root: Path, splits: Mapping[str, str], name: str) -> list[str]:
    """Return where the splits' labels would be, if their folder is called `name`."""
    folders: list[str] = []
    for source in splits.values():
        images = _listed(root, source, FileIndex(root), most=20) if is_list(source) else None
        folders += [source] if images is None else map(_top_folder, images)
    return list(dict.fromkeys(beside_images(folder, name) for folder in folders))


def stated_masks(root: Path) -> str:
    """Return the folder that the YAML file's `masks_dir` names, or "" if it has none."""
    stated = str(content(root).get("masks_dir") or "").replace("\\", "/")
    return stated and posixpath.normpath(stated).strip("/")


def masks_name(root: Path, splits: Mapping[str, str]) -> str:
    """Return the name of the folder that holds masks in place of `images`, or "" if none does."""
    stated = stated_masks(root)
    images = label_folders(root, splits, "images")
    for name in [stated] if stated else MASK_FOLDERS[1:]:
        folders = (f for f in label_folders(root, splits, name) if f not in images)
        if any(any(files_under(root / folder, IMAGE_SUFFIXES)) for folder in folders):
            return name
    return ""


def entries(
    reader: Format, split: str, index: FileIndex, name: str, suffixes: Collection[str]
) -> list[Entry]:
    """Return a split's entries, whose labels are in the folder `name` in place of `images`.

    An image that an earlier split of the role has is left out. So is a validation image from
    training, and a test image unless the YAML file names it for training.
    """
    root, role = reader.root, role_of(split) or "train"
    before = reader.splits_before(split)
    if role == "train":
        before += reader.splits_for("val")
        _note_stated(reader, index)
    taken = {image for s in before for image in _images(root, reader.splits[s], FileIndex(root))}
    source = reader.splits[split]
    images = _images(root, source, index)
    folders = dict.fromkeys(map(_top_folder, images)) if is_list(source) else [source]
    described = {*reader.description_files(), "labels.txt"}
    known: dict[str, Entry] = {}
    for folder in folders:
        by_key = stems_under(index, folder, IMAGE_SUFFIXES)
        beside = beside_images(folder, name)
        names = (
            n for n in files_under(root / beside, suffixes) if joined(beside, n) not in described
        )
        labels, orphans = match_labels(by_key, by_stem(index, beside, names))
        if role == "train" or not is_list(source):  # lists may share a folder
            report_orphans(index, [path for path in orphans if not path.endswith("/classes.txt")])
        known |= {path: Entry(path, key, labels.get(key, "")) for key, path in by_key.items()}
    for image in images:
        # If it exists, another image has its stem, which is reported.
        index.n_incomplete += image not in known and not index.require(image, f"{root / source}: ")
    return [known[image] for image in images if image in known and image not in taken]


def _note_stated(reader: Format, index: FileIndex) -> None:
    """Warn where the YAML file and the folders disagree about training or validation."""
    path = reader.root / description(reader.root)
    for role, value, source in _stated(reader.root):
        # Roboflow names all three splits, whichever it exports, so the usual paths say nothing.
        if not source and role != "test" and not value.startswith("../"):
            index.warnings.append(
                f"{path} names {value} for {role}, which is not in {reader.root}, and is not "
                "read. Write the path as it is under that folder."
            )


def _stated(root: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each role with a path that the YAML file gives it, and that path under the root."""
    stated = content(root)
    for role in _ROLES:
        values = stated.get(role) or (stated.get("valid") if role == "val" else None) or []
        for value in map(str, values if isinstance(values, list) else [values]):
            source = _under_root(root, str(stated.get("path") or ""), value)
            if source and not is_list(source):
                source = source if any(files_under(root / source, IMAGE_SUFFIXES)) else ""
            if source and (root / source / "images").is_dir():
                source = f"{source}/images"
            yield role, value, source


def _under_root(root: Path, base: str, path: str) -> str:
    """Return the longest end of `base`/`path` that exists under the root, or "" if none does.

    A split's name is never cut off: `/old/val/images` is not the folder `images`.
    """
    whole = posixpath.join(base.replace("\\", "/"), path.replace("\\", "/"))
    parts = [p for p in posixpath.normpath(whole).split("/") if p not in ("", ".", "..")]
    n_base = len(parts) - len([p for p in path.replace("\\", "/").split("/") if p.strip(".")])
    for start in range(len(parts)):
        cuts_split = start > max(n_base, 0) and role_of(parts[start - 1])
        if not cuts_split and os.path.exists(root / (end := "/".join(parts[start:]))):
            return end
    return ""


def _images(root: Path, source: str, index: FileIndex) -> list[str]:
    if is_list(source):
        return _listed(root, source, index)
    return [joined(source, name) for name in files_under(root / source, IMAGE_SUFFIXES)]


def _listed(root: Path, source: str, index: FileIndex, most: int | None = None) -> list[str]:
    """Return the images of a list as paths under the root, each once."""
    beside, _, list_name = source.rpartition("/")
    folders: dict[str, str] = {}
    paths = []
    for line in list(read_lines(root / source).values())[:most]:
        folder, _, name = line.replace("\\", "/").rpartition("/")
        if folder not in folders:
            usual = (beside, f"images/{list_name[:-4]}", "images")
            bare = (f for f in usual if not folder.strip(".") and index.exists(joined(f, name)))
            folders[folder] = next(bare, "") or _under_root(root, beside, folder) or "images"
        paths.append(joined(folders[folder], name))
    images = dict.fromkeys(map(ImageFinder(index, strict=True).as_on_disk, paths))
    return [image for image in images if not is_set_aside(index, image)]


def _top_folder(image: str) -> str:
    """Return the folder that an image's key starts at: `images`, or a split's folder in it."""
    parts = image.split("/")[:-1]
    ends = [position + 1 for position, part in enumerate(parts) if part.lower() == "images"]
    end = ends[-1] if ends else len(parts)
    return "/".join(parts[: end + 1 if parts[end:] and role_of(parts[end]) else end])
