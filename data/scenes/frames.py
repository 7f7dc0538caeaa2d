"""Present a folder of scenes as frames, each of which is a block with its labels."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from statistics import median, median_low
from typing import NamedTuple
from zlib import crc32

import numpy as np

from unite.data.formats.base import Entry, Format
from unite.data.formats.class_names import BACKGROUND, IGNORED
from unite.data.formats.shapes import object_numbers
from unite.data.frames import Frames
from unite.data.index import FileIndex
from unite.data.labels import OBJECTS, ClassMap, LabelKind, ObjectMap
from unite.data.labels.object_map import renumbered
from unite.data.scenes.blocks import Block
from unite.data.scenes.files import is_area, scene_files
from unite.data.scenes.labels import LARGEST_TILE, LEAST_TILES, LabelledScene, SceneLabels
from unite.data.scenes.shapes import Geometry, burn
from unite.data.sources import FileSource, Size
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call

_SIDES = (1024, 512, 256, 128, 64)
_WANTED_BLOCKS = 8
_LEAST_SHARE = 0.05  # of a block that must be labelled, unless it has a shape


class SceneOptions(NamedTuple):
    """These are the settings for reading scenes. With 0 or "", the data decides."""

    side: int = 0  # of a block, in pixels
    pixel_size: float = 0.0  # in metres
    attribute: str = ""
    line_width: float = 0.0
    may_cut: bool = False  # whether images with masks in plain folders may be cut, with no `side`


@cached_for_the_call  # since a command opens a folder many times
def _labels(root: Path, attribute: str, line_width: float) -> SceneLabels:
    return SceneLabels(scene_files(root), attribute, line_width)


class Scenes(Format):
    """This reads scenes with shapes or masks that lie on them. Its entries are blocks."""

    title = "scenes with labels on the map"

    def __init__(self, root: Path, options: SceneOptions) -> None:
        super().__init__(root)
        self.labels = _labels(root, options.attribute, options.line_width)
        self._options, self._files = options, self.labels.files
        self._has_shapes = self._files.has_shapes
        self.has_classes = self._has_shapes or bool(self._files.masks)

    @cached_property
    def pixel_size(self) -> float:
        """Return the side of the blocks' pixels in metres, or 0 if the scenes have no such size."""
        sizes = [one.scene.pixel_size for one in self._trained if one.scene.metres]
        return self._options.pixel_size or float(f"{median_low(sizes or [0]):.4g}")

    @cached_property
    def side(self) -> int:
        """Return the blocks' side: a tile's, or else the largest that gives enough blocks."""
        scenes = [one.scene for one in self._trained]
        if self.labels.are_photos:
            return 0
        if self._options.side:
            return self._options.side
        longer = median_low(max(scene.lengths(self.pixel_size)) for scene in scenes)
        if len(scenes) >= LEAST_TILES and longer <= LARGEST_TILE:
            return max(round(longer), _SIDES[-1])
        pixels = sum(
            one.extent.area / ((self.pixel_size if one.scene.metres else 0) or 1) ** 2
            for one in self._trained
        )
        side = next((side for side in _SIDES if pixels >= _WANTED_BLOCKS * side**2), _SIDES[-1])
        return max(math.ceil(longer / math.ceil(longer / side)), _SIDES[-1])  # with little padding

    @cached_property
    def _trained(self) -> list[LabelledScene]:
        scenes = self.labels.scenes
        return [one for one in scenes if one.splits & {"train", ""}] or scenes

    @cached_property
    def blocks(self) -> dict[str, tuple[LabelledScene, Block]]:
        """Return the blocks that have labels and pixels, by their names."""
        import shapely

        blocks = {}
        for one in self.labels.scenes:
            cut = list(one.scene.blocks(self.side, self.pixel_size))
            boxes = shapely.box(*np.array([one.scene.bounds(block.window) for block in cut]).T)
            for index in np.sort(shapely.STRtree(boxes).query(one.extent, "intersects")):
                block, box = cut[index], boxes[index]
                labelled = box.intersection(one.extent).area
                is_enough = labelled >= _LEAST_SHARE * min(box.area, one.extent.area)
                if labelled and (is_enough or one.masks or one.shapes_on(block)):
                    with suppress(UserError):  # reported later, when the frame is read
                        if block.is_empty():
                            continue
                    blocks[one.scene.name + block.place] = one, block
        return blocks

    def find_splits(self) -> Mapping[str, str]:
        return {split: one.file for one in self.labels.scenes for split in one.splits}

    def entries(self, split: str, index: FileIndex) -> list[Entry]:
        return [
            Entry(name, name, one.file)
            for name, (one, block) in self.blocks.items()
            if one.split_at(block) == split
        ]

    def lists_classes(self) -> bool:
        return bool(self.labels.listed)

    def stated_classes(self) -> Sequence[str]:
        if self.labels.listed or not self._files.has_shapes:
            return self.labels.listed
        in_use = [one for one in self.labels.scenes if one.splits & {*self.splits_in_use}]
        names = {shape.name for one in in_use for shape in one.shapes} - {IGNORED}
        background = min((n for n in names if n.lower() == BACKGROUND), default=BACKGROUND)
        return [background, *sorted(names - {background})]

    def description_files(self) -> list[str]:
        used = [*sorted(self.labels.used), *(one.scene.name for one in self.labels.scenes)]
        images = {one.scene.name for one in self.labels.scenes}
        names = [name for name in self._files.with_sidecars(used) if name not in images]
        return [self._files.class_list, *names]

    def shapes(self, image: str) -> list[Geometry]:
        """Return a block's shapes in its pixels, from the lowest to the topmost."""
        one, block = self.blocks[image]
        return one.shapes_on(block)

    def mask(
        self, image: str, label: FileSource | None, kind: ClassMap, size: Size, void: bool
    ) -> np.ndarray:
        return self.mask_on(*self.blocks[image], kind, void)

    def mask_on(self, one: LabelledScene, block: Block, kind: ClassMap, void: bool) -> np.ndarray:
        """Return the classes of any block of a scene."""
        mask = np.full(block.size, kind.invalid)
        if not one.masks:
            mask = self._painted(one, block, kind, void)
        for stored in one.masks:
            mask = np.where(mask == kind.invalid, stored.classes(block, kind), mask)
        return kind.masked(mask, one.counting(block))

    def has_object_masks(self) -> bool:
        return bool(self._files.objects)

    def has_objects(self) -> bool:
        return self._has_shapes or self.has_object_masks()

    def object_files(self, entry: Entry, index: FileIndex | None = None) -> list[str]:
        if self.has_object_masks():
            return list(self.blocks[entry.image][0].objects)
        return [entry.label] if self._has_shapes else []

    def objects(
        self, image: str, labels: Sequence[FileSource], size: Size, void: bool
    ) -> np.ndarray:
        one, block = self.blocks[image]
        ids = np.full(size, -1 if void or one.objects else 0, np.int32)
        for stored in one.objects.values():
            more = stored.classes(block, ObjectMap())
            ids = np.where(ids < 0, np.where(more > 0, more + max(ids.max(), 0), more), ids)
        if not one.objects:
            shapes = self.shapes(image)
            polygons = (shape.polygon for shape in shapes)
            ids = burn(list(zip(polygons, object_numbers(shapes), strict=True)), ids)
        return renumbered(np.where(one.counting(block), ids, -1))

    def grouping(self, image: str, path: Path) -> bytes:
        one, block = self.blocks[image]
        content = b"".join(mask.content(block) for mask in one.objects.values())
        return b"%d" % crc32(content or repr(object_numbers(self.shapes(image))).encode())

    def _painted(self, one: LabelledScene, block: Block, kind: ClassMap, void: bool) -> np.ndarray:
        if kind.offset or kind.value_map or kind.colours:
            raise UserError(
                f"{self.root / one.file} names its classes, so LABELS.OFFSET, LABELS.VALUE_MAP and "
                "LABELS.COLORS cannot apply. Set them back to 0, [] and []."
            )
        uncovered = int(kind.invalid) if void or self.background is None else self.background
        numbers = {name: number for number, name in enumerate(self.class_names)}
        numbers = {BACKGROUND: uncovered} | numbers | {IGNORED: int(kind.invalid)}
        shapes, image = one.shapes_on(block), one.scene.name + block.place
        if unknown := [shape.name for shape in shapes if shape.name not in numbers]:
            raise UserError(
                f"A shape on {image}, as in {self.root / one.file}, has the class {unknown[0]!r}, "
                "which the list of classes lacks. Correct it, or add it to class_names.txt."
            )
        polygons = [(shape.polygon, numbers[shape.name]) for shape in shapes]
        return burn(polygons, np.full(block.size, uncovered, kind.invalid.dtype))

    def part(self, image: str, path: Path) -> bytes:
        import shapely

        one, block = self.blocks[image]
        content = [mask.content(block) for mask in one.masks]
        polygons = [(shape.name, shape.polygon) for shape in self.shapes(image)]
        if one.area is not None:
            inside = shapely.clip_by_rect(one.area, *one.scene.bounds(block.window))
            polygons.append(("", shapely.transform(inside, block.to_pixels)))
        for name, polygon in polygons:  # rounded, since converting a CRS differs between machines
            points = shapely.get_coordinates(polygon).round(1) + 0.0
            content += [name.encode(), points.tobytes()]
        return b"%d" % crc32(b"".join(content))

    def doubts(self) -> list[str]:
        """Return warnings about the whole data set."""
        warnings = list(self.labels.warnings)
        sizes = [one.scene.pixel_size for one in self.labels.scenes if one.scene.metres]
        if sizes and not self.pixel_size / 2 < median(sizes) < 2 * self.pixel_size:
            warnings.append(
                f"The scenes' pixels of {median(sizes):.3g} m are resampled to "
                f"{self.pixel_size:.3g} m, which is BLOCKS.PIXEL_SIZE."
            )
        if not self._files.has_shapes and not all(map(is_area, self._files.shapes)):
            warnings.append(f"{self.root} has masks and shapes. Only the masks are the labels.")
        return warnings


class BlockFrames(Frames):
    """These frames are the blocks of one split. Only classes and objects lie on the map."""

    has_blocks = encoded_as_set = True

    def __init__(self, scenes: Scenes, role: str, tasks: Sequence[str], void: bool) -> None:
        self._scenes, self._void, self._tasks = scenes, void, tasks
        self.root, self.left_out = scenes.root, scenes.labels.left_out
        index = FileIndex(scenes.root)
        self._entries = [e for s in scenes.splits_for(role) for e in scenes.entries(s, index)]
        if not self._entries:
            raise UserError(
                f"{self.root} has no {role} image with both labels and valid pixels. Check in QGIS "
                "that the labels lie on the images, and not on their no-data."
            )
        self.description_files, self.format = scenes.description_files(), scenes.title
        if scenes.side:
            scale = f" of {scenes.pixel_size:.3g} m" if scenes.pixel_size else ""
            self.format += f", in blocks of {scenes.side}×{scenes.side} pixels{scale}"
        if role == "train" or not scenes.splits_for("train"):
            self.warnings = scenes.doubts()
        self.missing, self.n_incomplete = scenes.labels.missing, len(scenes.labels.missing)
        present = {"seg": scenes.has_classes, OBJECTS: scenes.has_objects()}
        labels = " and ".join(f"`{task}`" for task, is_there in present.items() if is_there)
        self.problems = [
            f"{self.root} is read as {scenes.title}, which give only {labels}, and no "
            f"{task}. Leave it out of MTL.TASKS, or give images and labels of one size in plain "
            "folders, with LABELS.FORMAT=masks."
            for task in tasks
            if not present.get(task)
        ]

    def __len__(self) -> int:
        return len(self._entries)

    def name(self, index: int) -> str:
        return self._entries[index].image

    def labelled(self, index: int) -> Mapping[str, str]:
        entry = self._entries[index]
        labels = {"seg": entry.label} if self._scenes.has_classes else {}
        if OBJECTS in self._tasks and (files := self._scenes.object_files(entry)):
            labels[OBJECTS] = files[0]
        return {task: name for task, name in labels.items() if task in self._tasks}

    def source(self, index: int) -> Block:
        return self._scenes.blocks[self.name(index)][1]

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        if task == OBJECTS:
            if not isinstance(kind, ObjectMap):
                raise UserError(
                    f"{self.root} is read as {self._scenes.title}, whose {task} are objects. "
                    f"Remove TASKS.{task}.KIND, or read plain folders with LABELS.FORMAT=masks."
                )
            return self._scenes.objects(self.name(index), (), self.source(index).size, self._void)
        if not isinstance(kind, ClassMap):
            raise UserError(f"The labels of {self.root} are classes. Read them as the kind seg.")
        return self._scenes.mask(self.name(index), None, kind, self.source(index).size, self._void)

    def label_files(self, index: int) -> dict[str, list[Path]]:
        return {task: [self.root / name] for task, name in self.labelled(index).items()}

    def files(self, index: int) -> list[Path]:
        return [self.source(index).scene.source.file, self.root / self._entries[index].label]

    def parts(self, index: int) -> dict[Path, bytes]:
        path = self.root / self._entries[index].label
        paths = [path, *(self.root / name for name in self.labelled(index).values())]
        return dict.fromkeys(paths, self._scenes.part(self.name(index), path))

    def grouping(self, index: int) -> bytes:
        return self._scenes.grouping(self.name(index), self.root / self._entries[index].label)
