"""Give each scene of a folder its labels, and the area in which they count."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from unite.data.formats.class_names import listed_names
from unite.data.formats.shapes import LINE_WIDTH
from unite.data.marks import UNTOUCHED, untouched_message
from unite.data.marks.maps import is_untouched
from unite.data.scenes.area import labelled_area
from unite.data.scenes.blocks import IN_PIXELS, Block, Scene, outline, reprojected
from unite.data.scenes.files import SceneFiles, is_area, pair_by_name, split_of
from unite.data.scenes.masks import MapMask
from unite.data.scenes.shapes import Geometry, MapShapes, burn
from unite.data.sources import source_at
from unite.utils.errors import UserError
from unite.utils.files import optional
from unite.utils.progress import track

LEAST_TILES, LARGEST_TILE = 4, 1536  # that many images of at most this side are tiles

_SPLITS = ("", "train", "val", "test")
_AOI = "To choose the area yourself, draw it in a file aoi.geojson"


@dataclass
class LabelledScene:
    """This is a scene with its labels. All geometry is in the scene's ground coordinates."""

    scene: Scene
    split: str
    file: str  # of its labels, or the first of several
    area: Any = None  # outside which nothing counts. None is the whole scene
    masks: Sequence[MapMask] = ()
    objects: Mapping[str, MapMask] = field(default_factory=dict)  # masks of objects, by file
    shapes: Sequence[Geometry] = field(default=(), repr=False)
    # Each shape's split, if the files of one scene name several, as train.gpkg and val.gpkg do.
    shape_splits: Sequence[str] = field(default=(), repr=False)

    @cached_property
    def splits(self) -> set[str]:
        return {self.split, *self.shape_splits}

    def split_at(self, block: Block) -> str:
        """Return a block's split. It is not trained on if a held-out shape reaches it."""
        near = {self.shape_splits[i] for i in self._near(block)} if self.shape_splits else ()
        return next((split for split in ("test", "val") if split in near), self.split)

    @cached_property
    def extent(self) -> Any:
        """Return the part of the scene that may have labels."""
        import shapely

        parts = [shapely.box(*self.scene.bounds(self.scene.whole))]
        parts += [] if self.area is None else [self.area]
        parts += [shapely.union_all([mask.area() for mask in self.masks])] if self.masks else []
        return shapely.intersection_all(parts)

    @cached_property
    def _tree(self) -> Any:
        import shapely

        return shapely.STRtree([shape.polygon for shape in self.shapes])

    def _near(self, block: Block) -> np.ndarray:
        import shapely

        box = shapely.box(*self.scene.bounds(block.window))
        return np.sort(self._tree.query(box, "intersects"))

    def counting(self, block: Block) -> np.ndarray:
        """Return which pixels of a block are valid, and inside the labelled area."""
        import shapely

        counts = block.valid()
        if self.area is not None:
            area = shapely.transform(self.area, block.to_pixels)
            counts &= burn([(area, 1)], np.zeros(block.size, np.uint8)) > 0
        return counts

    def shapes_on(self, block: Block) -> list[Geometry]:
        """Return the shapes that reach a block, in its pixels. The smaller ones come last."""
        import shapely

        near = self._near(block)
        polygons = shapely.transform(self._tree.geometries[near], block.to_pixels)
        order = np.argsort(-shapely.area(polygons), kind="stable")
        return [replace(self.shapes[near[i]], polygon=polygons[i]) for i in order]


class SceneLabels:
    """This opens the scenes of a folder, and finds the labels of each by name or by place.

    Args:
        files: The folder's files.
        attribute: The shapes' attribute that holds their class, or "" for one with a usual name.
        line_width: The width of lines in metres, or 0 for their attribute `width` or 10 pixels.
    """

    def __init__(self, files: SceneFiles, attribute: str, line_width: float) -> None:
        self.root: Path = files.root
        self.warnings, self.missing = list[str](), list[str]()
        self.files = files = self._without_untouched(files)
        self.left_out = dict(files.left_out)
        self.listed = listed_names(files.root / files.class_list)
        optional("shapely", self.root / files.labels[0])
        scenes = self._open(files.images)
        self.pixel_size = median(scene.pixel_size for scene in scenes)
        areas = list(filter(is_area, files.shapes))
        names = [scene.name for scene in scenes]
        self._image_of = pair_by_name(files.labels, names) | pair_by_name(areas, names)
        self._image_of |= pair_by_name(files.objects, names)
        self._has_splits = any(split_of(name) in ("train", "") for name in names)
        self._is_alone = len(scenes) == 1
        self.are_photos = not self._is_alone and all(map(_is_photo, scenes))
        self.used = set[str]()

        self._shapes = None
        if shape_files := [*areas, *(files.labels if files.has_shapes else ())]:
            self._shapes = MapShapes(self.root, shape_files, self._image_of, attribute, self.listed)
            self.warnings += self._shapes.warnings
        placed = self._place(scenes, line_width)
        if files.has_shapes:
            labelled = self._with_shapes(placed, files.labels)
            self.left_out |= dict.fromkeys(files.masks, "masks, since the shapes are the labels")
        else:
            labelled = self._with_masks(scenes, files.labels)
        if files.objects:
            objects = self._masks_on([one.scene for one in labelled], files.objects)
            for one in labelled:
                one.objects = dict(objects.get(one.scene, ()))
                self.used.update(one.objects)
        self.scenes = self._within_areas(labelled, placed)
        self._report(scenes, list(dict.fromkeys([*files.labels, *files.objects])))

    def _without_untouched(self, files: SceneFiles) -> SceneFiles:
        names = (*files.shapes, *files.masks, *files.objects)
        if not (untouched := {name for name in names if is_untouched(self.root / name)}):
            return files
        if not (files := files.without(untouched, UNTOUCHED)).labels:
            raise UserError(untouched_message(self.root, untouched, "No other label is left. "))
        self.warnings.append(untouched_message(self.root, untouched))
        return files

    def _open(self, names: Sequence[str]) -> list[Scene]:
        scenes = []
        for name in track(names, "opening", "image") if len(names) > 100 else names:
            try:
                scenes.append(Scene(name, source_at(self.root / name)))
            except UserError as error:
                self.missing.append(str(error))
        if not scenes:
            raise UserError(self.missing[0])
        placed = [scene for scene in scenes if scene.georeference != IN_PIXELS] or scenes
        for scene in set(scenes) - set(placed):
            self.left_out[scene.name] = "images that have no place on the map"
        return placed

    def _split(self, name: str) -> str:
        return split_of(name) if self._has_splits else ""

    def _may_label(self, file: str, scene: Scene) -> bool:
        """Return whether a file's name lets it label a scene that it lies on."""
        if file in self._image_of:
            return self._image_of[file] == scene.name
        if not (self._is_alone or scene.georeference != IN_PIXELS):
            return False
        splits = {self._split(file), self._split(scene.name)}
        return "" in splits or len(splits) == 1

    def _place(
        self, scenes: Sequence[Scene], line_width: float
    ) -> dict[Scene, tuple[np.ndarray, np.ndarray]]:
        """Return each scene's shapes: their indices, and their polygons on its ground."""
        import shapely

        if (shapes := self._shapes) is None:
            return {}
        default = LINE_WIDTH * self.pixel_size
        widths = np.where(shapes.widths, shapes.widths, default)
        if line_width:
            widths[:] = line_width
        if not line_width and (shapes.is_line & (shapes.widths == 0)).any():
            self.warnings.append(
                f"Lines are drawn {default:.3g} {'m' if scenes[0].metres else 'pixels'} wide. Set "
                "LABELS.LINE_WIDTH to their true width, or give each an attribute `width`."
            )
        placed = {}
        for scene, near, geometries in shapes.on_scenes(scenes):
            polygons, is_line = shapely.transform(geometries, scene.from_map), shapes.is_line[near]
            radii = widths[near[is_line]] / 2
            polygons[is_line] = shapely.buffer(polygons[is_line], radii, quad_segs=4)
            is_on = shapely.intersects(polygons, shapely.box(*scene.bounds(scene.whole)))
            placed[scene] = near[is_on], polygons[is_on]

        # A name may fit by chance, and then the place decides.
        totals, by_name = Counter(shapes.files), {scene.name: scene for scene in scenes}
        for file, image in list(self._image_of.items()):
            scene = by_name[image]
            n_on_it = np.count_nonzero(shapes.files[placed[scene][0]] == file)
            if scene.metres and 2 * n_on_it < totals[file] and len(totals) < len(scenes):
                del self._image_of[file]
        for scene, (near, polygons) in placed.items():
            allowed = {file: self._may_label(file, scene) for file in set(shapes.files[near])}
            is_kept = np.array([allowed[file] for file in shapes.files[near]], bool)
            placed[scene] = near[is_kept], polygons[is_kept]
        # A corrected prediction is all the labels of its scene, whatever an earlier flight had.
        files_on = {scene: set(shapes.files[near]) for scene, (near, _) in placed.items()}
        of_others = set().union(*(on for on in files_on.values() if not on & shapes.complete))
        for scene, (near, polygons) in placed.items():
            if files_on[scene] & shapes.complete:
                is_kept = shapes.is_area[near] | ~np.isin(shapes.files[near], list(of_others))
                placed[scene] = near[is_kept], polygons[is_kept]
        return placed

    def _with_shapes(
        self, placed: dict[Scene, tuple[np.ndarray, np.ndarray]], files: Sequence[str]
    ) -> list[LabelledScene]:
        import shapely

        assert self._shapes
        shapes, labelled, named = self._shapes, [], defaultdict(list)
        with_shapes, has_areas = set(shapes.files), shapes.is_area.any()
        shared = [file for file in files if file not in self._image_of]
        for file in set(files) - with_shapes - set(shared):
            named[self._image_of[file]].append(file)
        for scene, (near, polygons) in placed.items():
            near, polygons = near[~shapes.is_area[near]], polygons[~shapes.is_area[near]]
            is_tile = len(placed) >= LEAST_TILES and max(scene.size) <= LARGEST_TILE
            sources = list(dict.fromkeys(shapes.files[near]))
            if not sources and (is_tile or has_areas):  # which is then labelled as empty
                sources = named[scene.name]
            if not sources and has_areas:
                sources = [file for file in shared if self._may_label(file, scene)][:1]
            if not sources:
                continue
            if len(near) and not scene.metres and shapely.area(polygons).max() < 0.01:
                raise UserError(
                    f"{scene.source} has no place on the map, and the shapes of {sources[0]} are "
                    "not in its pixels. Save it as a GeoTIFF with a CRS."
                )
            self.used.update(sources, named[scene.name])
            one = LabelledScene(scene, self._split(scene.name), sources[0])
            split_by_file = {file: one.split or self._split(file) for file in sources}
            one.split = min(split_by_file.values(), key=_SPLITS.index)
            if len(set(split_by_file.values())) > 1:
                one.shape_splits = [split_by_file[file] for file in shapes.files[near]]
            one.shapes = [
                shapes.with_polygon(index, polygon)
                for index, polygon in zip(near, polygons, strict=True)
            ]
            is_whole = is_tile or self.are_photos or shapes.complete.intersection(sources)
            if not (is_whole or has_areas):
                inside = shapely.clip_by_rect(polygons, *scene.bounds(scene.whole))
                if not len(inside := inside[~shapely.is_empty(inside)]):
                    continue
                one.area = labelled_area(inside, scene.pixel_size)
            labelled.append(one)
        if guessed := [one for one in labelled if one.area is not None]:
            total = sum(np.prod(one.scene.bounds(one.scene.whole)[2:]) for one in guessed)
            share = sum(one.extent.area for one in guessed) / total
            others = f" and {len(guessed) - 1} more scenes" if guessed[1:] else ""
            self.warnings.append(
                f"Of {guessed[0].scene.name}{others}, only the {100 * share:.3g}% among the shapes "
                f"counts as labelled, and what no shape covers there is background. {_AOI}."
            )
        return labelled

    def _masks_on(
        self, scenes: Sequence[Scene], files: Sequence[str]
    ) -> dict[Scene, list[tuple[str, MapMask]]]:
        """Return the masks that lie on each scene, with their files."""
        import shapely

        masks, by_name = defaultdict(list), {scene.name: scene for scene in scenes}
        placed = [scene for scene in scenes if scene.metres]
        trees = {}
        for file in files:
            try:
                source = source_at(self.root / file)
                if file in self._image_of and self._image_of[file] not in by_name:
                    continue
                met = [by_name[self._image_of[file]]] if file in self._image_of else []
                if not met and self._is_alone:
                    met = list(scenes)
                elif not met and (grid := source.georeference):
                    if grid.crs not in trees:
                        rings = (outline(s.georeference, s.size, -1) for s in placed)
                        trees[grid.crs] = shapely.STRtree(
                            [
                                shapely.Polygon(reprojected(ring, s.georeference.crs, grid.crs))
                                for ring, s in zip(rings, placed, strict=True)
                            ]
                        )
                    hits = trees[grid.crs].query(shapely.Polygon(outline(grid, source.size)))
                    met = [placed[hit] for hit in hits if self._may_label(file, placed[hit])]
                for scene in met:
                    masks[scene].append((file, MapMask(source, scene)))
            except UserError as error:
                self.missing += [] if str(error) in self.missing else [str(error)]
        return masks

    def _with_masks(self, scenes: Sequence[Scene], files: Sequence[str]) -> list[LabelledScene]:
        masks, labelled = self._masks_on(scenes, files), []
        for scene in filter(masks.__contains__, scenes):
            names, of_scene = zip(*masks[scene], strict=True)
            splits = [self._split(name) for name in (scene.name, *names)]
            split = max(splits, key=_SPLITS.index)  # so that no held-out mask is trained on
            one = LabelledScene(scene, split, names[0], masks=of_scene)
            if one.extent.area:
                self.used.update(names)
                labelled.append(one)
        return labelled

    def _within_areas(
        self, labelled: list[LabelledScene], placed: dict[Scene, tuple[np.ndarray, np.ndarray]]
    ) -> list[LabelledScene]:
        """Limit the scenes to the areas of interest, if the data set has any."""
        import shapely

        if (shapes := self._shapes) is None or not shapes.is_area.any():
            return labelled
        limited = []
        for one in labelled:
            near, polygons = placed[one.scene]
            if (is_inside := shapes.is_area[near]).any():
                self.used.update(shapes.files[near[is_inside]])
                area = shapely.union_all(polygons[is_inside])
                limited.append(replace(one, area=area))
            elif shapes.complete.intersection(shapes.files[near]):
                limited.append(one)
        if labelled and not limited:
            raise UserError(
                f"The area of interest in {self.root / shapes.files[shapes.is_area][0]} lies on no "
                "labelled scene. Check its CRS, or remove it."
            )
        return limited

    def _report(self, scenes: Sequence[Scene], files: Sequence[str]) -> None:
        """Tell of the scenes that no label lies on, and of the labels that lie on no scene."""
        if not self.scenes:
            first = self.missing[0] + " " if self.missing else ""
            place = "has no place on the map" if scenes[0].georeference == IN_PIXELS else "is there"
            raise UserError(
                f"{first}No label of {self.root}, such as {files[0]}, lies on an image. Check in "
                f"QGIS that {scenes[0].name} {place}, and that both files state their true CRS. "
                "Images with no CRS need labels that are named as they are."
            )
        kept = {one.scene for one in self.scenes}
        if bare := [scene.name for scene in scenes if scene not in kept]:
            self.left_out |= dict.fromkeys(bare, "images that no label or area of interest lies on")
            if bare := [name for name in bare if self._split(name) != "test"]:
                self.warnings.append(
                    f"{len(bare)} of {len(scenes)} images are left out, since no label lies on "
                    f"them, such as {bare[0]}. {_AOI}."
                )
        if astray := [file for file in files if file not in self.used]:
            self.left_out |= dict.fromkeys(astray, "labels that lie on no image of their split")
            self.warnings.append(
                f"{len(astray)} label files lie on no image of their split, such as "
                f"{self.root / astray[0]}. Check their CRS, or add their images."
            )


def _is_photo(scene: Scene) -> bool:
    """Return whether an image is an ordinary photo, which is labelled and trained on whole."""
    return scene.georeference == IN_PIXELS and not (
        scene.source.reads_windows and max(scene.size) > LARGEST_TILE
    )
