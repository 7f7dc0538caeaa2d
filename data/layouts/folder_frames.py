"""Read the frames of the user's folder, each label with the reader of its own format."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unite.data.formats import overhang
from unite.data.formats.label_format import LabelFormat
from unite.data.formats.object_masks import joined_masks
from unite.data.formats.paths import joined, names_in
from unite.data.frames import FileFrames, spread
from unite.data.geometry.camera import CAMERA_SUFFIXES, Camera, given_camera, read_camera
from unite.data.geometry.derived_normals import normals_from_depth
from unite.data.index import FileIndex
from unite.data.labels import OBJECTS, ClassMap, DepthMap, LabelKind, NormalMap, ObjectMap
from unite.data.layouts.further_label import FurtherLabel
from unite.data.points import table as points
from unite.data.points.masks import Cell, cells_of, paint
from unite.data.points.masks import spread as spread_points
from unite.data.sources import FileSource, Size, source_at
from unite.data.sources.arrays import upright
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call

if TYPE_CHECKING:
    from unite.data.layouts.folder import Folder

GEOMETRY = ("normal", "depth")

_cached_extent = cached_for_the_call(overhang.extent_of)  # a command opens a split many times


class FolderFrames(FileFrames):
    """These are the frames of one split, as `Folder.open` has indexed them."""

    def __init__(
        self,
        index: FileIndex,
        folder: "Folder",
        derived: bool,
        clicked: Mapping[str, list[points.Row]],
    ) -> None:
        super().__init__(index)
        self._clicked, self._points_file = clicked, folder.points_file
        self._further = (mixture := folder.mixture).labels
        self.may_hold_points = bool(clicked) or folder.reader.may_hold_points or mixture.has_points
        self._classes = folder.classes or (
            folder.class_names("seg") if self.may_hold_points or mixture.in_use else ()
        )
        self._folder, self._reader, self._derived = folder, folder.reader, derived
        self._derived |= self.may_hold_points and folder.spreads_points and folder.derives_normals()
        self._camera = given_camera(folder.camera) if self._derived else None
        places = (*self._reader.splits_for("train"), "")
        names = (joined(at, f"camera{suffix}") for at in places for suffix in CAMERA_SUFFIXES)
        self._cameras = [name for name in names if (index.root / name).is_file()]
        lists = (name for name in names_in(index.root) if name.endswith("_class_names.txt"))
        self.description_files = [*self._reader.description_files(), *lists, *self._cameras]
        self.description_files += mixture.description_files()
        self._reader_gives_objects = folder.reader_gives_objects()
        self.format = self._reader.title
        if clicked:
            has_others = self._reader.has_masks or folder.has_mask_files()
            self.format = f"{self.format}, and {points.FILE}" if has_others else points.FILE
        self.format += mixture.titles()
        if derived:
            self.format += ", with normals derived from depth"
        extents = self._sampled_extents() if isinstance(self._reader, LabelFormat) else []
        self._has_uncut_shapes = overhang.are_uncut(extents)
        self.problems = [*self.problems, *overhang.problems_of_split(extents)]

    def _sampled_extents(self) -> list[overhang.Extent]:
        extents = []
        for index in spread(self, min(overhang.N_TRIED, len(self))):
            labels = self.labelled(index)
            label = labels.get("seg") or (self._reader_gives_objects and labels.get(OBJECTS))
            with suppress(UserError):  # reported when the frame is read
                if label and not label.endswith(points.FILE) and not self._further_label(index):
                    size, orientation, *_ = self.source(index).header
                    if self._folder.orientation == "stored" and orientation > 4:
                        size = size[::-1]
                    name = self.name(index)
                    extents.append(_cached_extent(self._reader, name, self.root / label, size))
        return [extent for extent in extents if extent]

    def _further_label(self, index: int, task: str = "") -> FurtherLabel | None:
        """Return the further label that gives a frame's label for `task`, or for any task."""
        if not (label := self._further.get(self.name(index))):
            return None
        files = self.labelled(index)
        return label if label.file in ([files.get(task)] if task else files.values()) else None

    def files(self, index: int) -> list[Path]:
        files = super().files(index)
        return [*files, self._points_file] if self.name(index) in self._clicked else files

    def parts(self, index: int) -> dict[Path, bytes]:
        image, paths = self.name(index), super().files(index)[1:]
        parts = {path: part for path in paths if (part := self._reader.part(image, path))}
        if (label := self._further_label(index)) and (part := label.part):
            parts[self.root / label.file] = part
        if image in self._clicked:
            parts[self._points_file] = json.dumps([r.point for r in self._clicked[image]]).encode()
        return parts

    def grouping(self, index: int) -> bytes:
        if label := self._further_label(index, OBJECTS):
            return label.reader.grouping(label.entry.image, label.path)
        return self._reader.grouping(self.name(index), self.root / self.labelled(index)[OBJECTS])

    def point_rows(self, index: int) -> Sequence[points.Row]:
        return points.standing(self._clicked.get(self.name(index), ()))

    def camera(self, index: int) -> Camera | None:
        names = self.index.labels(index).get("normal", [])[1:] or self._cameras
        return self._camera or (read_camera(self.index.root / names[0]) if names else None)

    def doubts(self, index: int) -> list[str]:
        unsure = self._folder.orientation == "auto" and not self._reader.surely_upright
        further = self._further_label(index)
        sure = (points.FILE, further.file) if further and further.is_upright else points.FILE
        drawn = any(not name.endswith(sure) for name in self.labelled(index).values())
        if unsure and drawn and self.source(index).header.orientation != 1:
            return [
                "the photo has an EXIF rotation, and its labels are taken as upright. Set "
                "LABELS.ORIENTATION to upright, or to stored if they were drawn without it"
            ]
        return []

    def read_label(
        self, index: int, task: str, kind: LabelKind, source: FileSource, size: Size | None
    ) -> np.ndarray:
        turn = self.source(index).header.orientation if self._folder.orientation == "stored" else 1
        if (further := self._further_label(index, task)) and further.is_upright:
            turn = 1
        if task == "normal" and self._derived and isinstance(kind, NormalMap):
            return self._normals(source, self.companions(index, task), turn, kind)
        if isinstance(kind, NormalMap) and turn != 1:
            raise UserError(
                f"{source} holds directions, which LABELS.ORIENTATION cannot turn. Save the "
                "photo and all its labels upright, or derive normals from depth."
            )
        if task == "seg" and isinstance(kind, ClassMap):
            return self._mask(index, source, kind, size or self.source(index).size, turn)
        if task == OBJECTS and isinstance(kind, ObjectMap):
            return self._objects(index, size, turn)
        if task == "depth" and isinstance(kind, DepthMap) and not kind.unit:
            cameras = self.companions(index, task)
            camera = read_camera(cameras[0]) if cameras else given_camera(self._folder.camera)
            kind = replace(kind, camera_unit=camera.depth_unit) if camera else kind
        label = kind.read(source)
        return label if turn == 1 else upright(label, turn)

    def _objects(self, index: int, size: Size | None, turn: int) -> np.ndarray:
        sources = [source_at(self.root / name) for name in self.index.labels(index)[OBJECTS]]
        first = sources[0].file
        if further := self._further_label(index, OBJECTS):
            size = size or self.source(index).size
            ids = further.objects(size[::-1] if turn > 4 else size, self._folder.void_uncovered)
        elif self._reader_gives_objects:
            image, size = self.name(index), size or self.source(index).size
            stored = size[::-1] if turn > 4 else size
            ids = self._reader.objects(image, sources, stored, self._folder.void_uncovered)
            if not self._has_uncut_shapes:
                overhang.refuse_far(overhang.extent_of(self._reader, image, first, stored))
        elif sources[1:] or first.parent.name == Path(self.name(index)).stem != first.stem:
            ids = joined_masks(sources)  # from instances/STEM/
        else:
            ids = ObjectMap().read(sources[0])
        return ids if turn == 1 else upright(ids, turn)

    def _mask(
        self, index: int, label: FileSource, kind: ClassMap, size: Size, turn: int
    ) -> np.ndarray:
        image, path, folder = self.name(index), label.file, self._folder
        mask = np.full(size, kind.invalid)
        source = f"{self._points_file}, for {image},"
        clicked = [row.point for row in self._clicked.get(image, ())]
        cells = cells_of(clicked, self._classes, size, source)
        if path.name != points.FILE:
            stored = size[::-1] if turn > 4 else size
            if further := self._further_label(index, "seg"):
                mask = further.mask(self._classes, kind, stored, folder.void_uncovered)
            else:
                mask = self._reader.mask(image, label, kind, stored, folder.void_uncovered)
                if not self._has_uncut_shapes:
                    overhang.refuse_far(overhang.extent_of(self._reader, image, path, stored))
            mask = mask if turn == 1 else upright(mask, turn)
            in_file = further.reader.points(further.path) if further else self._reader.points(path)
            drawn = cells_of(in_file, self._classes, stored, str(path))
            if drawn and turn != 1:
                turned = upright(paint(np.full(stored, kind.invalid), drawn, 1), turn)
                drawn = [Cell(r, c, turned[r, c]) for r, c in np.argwhere(turned != kind.invalid)]
            cells[:0] = drawn
        if not cells or mask.shape != size:  # the caller refuses a mask of the wrong size
            return mask
        if folder.spreads_points:
            try:
                normals, depth = (
                    self.label(index, task, reader, size) if task in self.labelled(index) else None
                    for task, reader in zip(GEOMETRY, (NormalMap(), folder.depth), strict=True)
                )
            except UserError as error:
                off = "Points spread by it, unless LABELS.SPREAD_POINTS is false."
                raise UserError(f"{error} {off}") from None
            mask = spread_points(mask, kind.invalid, cells, normals, depth)
        return paint(mask, cells, folder.footprint.side(size))

    def _normals(
        self, source: FileSource, cameras: list[Path], turn: int, kind: NormalMap
    ) -> np.ndarray:
        camera: Camera = self._camera or read_camera(cameras[0])
        reader = replace(self._folder.depth, camera_unit=camera.depth_unit)
        depth = reader.decode(reader.read(source))
        right, up = camera.rays((depth.shape[0], depth.shape[1]), source)
        if turn != 1:  # the rays turn with the pixels, and then the axes do
            x, z = (upright(np.broadcast_to(rays, depth.shape), turn) for rays in (right, up))
            right, up = (z[0], x[:, :1]) if turn > 4 else (x[0], z[:, :1])
            right, up = right * np.sign(right[-1] - right[0]), up * np.sign(up[0] - up[-1])
        normals = normals_from_depth(upright(depth, turn), right, up)
        return np.roll(normals, kind.x_channel, 2) if kind.x_channel else normals
