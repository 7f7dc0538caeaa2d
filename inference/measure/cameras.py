"""Find an image's camera for true sizes, and tell whether a model's depth holds for it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from PIL import ExifTags

from unite.building.datasets import USUAL_AXES
from unite.data.geometry.camera import CAMERA_SUFFIXES, Camera, read_camera
from unite.data.labels import DepthMap, LabelKind, NormalMap
from unite.data.sources import Source
from unite.data.sources.bands import files_beside
from unite.data.sources.pictures import PictureFile
from unite.inference.trained import Trained
from unite.tasks import Task
from unite.utils.errors import UserError

_N_FOLDERS = 3  # in which a camera.json counts: the image's own, its split's and its data set's
_OFF_CENTRE = 0.07  # of a side. Lenses are within it, and cameras for other sizes seldom are
_SAME_VIEW = 0.05  # the share by which two views' widths may differ. Surfaces differ by twice that
_SAME_AS_EXIF = 0.1  # EXIF's focal lengths are nominal, and rounded
_FILM_DIAGONAL = 43.27  # millimetres, of the frame that EXIF's equivalent focal length is for
_SENSOR = "Put a sensor's depth beside it, or train on frames of its camera."


class DepthCondition(NamedTuple):
    """This says which task gives a model's depth, and which images that holds for.

    A folder of predictions keeps it.
    """

    task: str = ""
    normals: str = ""  # the task whose normals are known to have the camera's axes
    fields_of_view: Sequence[Sequence[float]] = ()  # of the training cameras, across and down
    short_side: int = 0  # that an image must have, if the model does not resize it
    is_rescaled: bool = False  # whether the user has changed how large the model sees an image

    @classmethod
    def of(cls, trained: Trained) -> "DepthCondition":
        cfg, fields = trained.cfg, trained.record["fields_of_view"]
        sizes = None if cfg.INPUT_SHORT_SIDE or not fields else trained.image_sizes
        is_rescaled = trained.has_another_short_side or cfg.INPUT_SCALE not in ("auto", "photo")
        has_usual_axes = trained.normal_axes == USUAL_AXES
        normals = first_task(trained.tasks, NormalMap) if has_usual_axes else ""
        if normals and trained.tasks[normals].label_kind.x_channel:  # type: ignore[attr-defined]
            normals = ""
        task = first_task(trained.tasks, DepthMap)
        return cls(task, normals, fields, sizes.typical_side if sizes else 0, is_rescaled)

    def check_model(self) -> None:
        """Raise a UserError if the model's depth gives true sizes for no image."""
        if not self.fields_of_view:
            raise UserError(
                "Predicted depth holds only for the training camera, which is not known for this "
                "model. Put a sensor's depth beside the image, or train with a camera.json."
            )
        if self.is_rescaled:
            raise UserError(
                "Predicted depth holds only at the training images' scale. Leave out INPUT_SCALE "
                "and INPUT_SHORT_SIDE."
            )

    def check(self, camera: Camera, image: Source) -> None:
        """Raise a UserError unless the model's depth holds for an image from this camera."""
        field = camera.field_of_view(image.size, image)
        if not any(_is_same_view(field, known) for known in self.fields_of_view):
            raise UserError(
                f"Its field of view is {_in_words(field)}, and predicted depth holds only for the "
                f"training camera's {self.views}. {_SENSOR}"
            )
        stated, length = _exif_focal_length(image), math.sqrt(camera.fx * camera.fy)
        if stated and abs(stated / length - 1) > _SAME_AS_EXIF:
            raise UserError(
                f"Its EXIF data gives a focal length of {stated:.0f} pixels, and {camera.source} "
                f"has {length:.0f}, so it is from another lens, or a crop. {_SENSOR}"
            )
        if self.short_side and abs(min(image.size) / self.short_side - 1) > _SAME_VIEW:
            raise UserError(
                "This model does not resize images, so its depth holds only for a shorter side of "
                f"{self.short_side} pixels. Resize the image and its camera."
            )

    @property
    def views(self) -> str:
        return " or ".join(map(_in_words, self.fields_of_view))


def first_task(tasks: Mapping[str, Task], kind: type[LabelKind]) -> str:
    """Return the name of the first task whose labels are of this kind, or ""."""
    return next((name for name, task in tasks.items() if isinstance(task.label_kind, kind)), "")


def camera_beside(image: Source) -> Camera | None:
    """Return the camera in camera/STEM.json beside an image's folder, or in a camera.json above."""
    if not image.file:
        return None
    folders = image.file.absolute().parents[:_N_FOLDERS]
    shared = (folder / f"camera{suffix}" for folder in folders for suffix in CAMERA_SUFFIXES)
    files = [*files_beside(image.file, "camera", CAMERA_SUFFIXES), *shared]
    return next((read_camera(file) for file in files if file.is_file()), None)


def fitted_to(camera: Camera, image: Source) -> Camera:
    """Return the camera with the image's size, or raise a UserError if it may be for another.

    Directions hardly depend on whether an image was resized or cropped a little, but sizes do.
    """
    height, width = size = image.size
    if camera.size not in (None, size):
        assert camera.size
        down, across = height / camera.size[0], width / camera.size[1]
        cx, cy = (camera.cx + 0.5) * across - 0.5, (camera.cy + 0.5) * down - 0.5
        numbers = ", ".join(f"{n:.1f}" for n in (camera.fx * across, camera.fy * down, cx, cy))
        is_alike = abs(down / across - 1) < 0.01
        resized = f" If it was only resized, that is --set 'CAMERA=[{numbers}]'."
        raise UserError(
            f"It is {height}×{width}, but {camera.source} is for {camera.size[0]}×{camera.size[1]} "
            f"pixels. Give the image's own camera.{resized if is_alike else ''}"
        )
    offsets = (camera.cx + 0.5) / width - 0.5, (camera.cy + 0.5) / height - 0.5
    if not camera.size and max(map(abs, offsets)) > _OFF_CENTRE:
        raise UserError(
            f"It is {height}×{width}, but {camera.source} has its centre at x={camera.cx:g}, "
            f"y={camera.cy:g}. Give the image's own camera, in a file with its width and height."
        )
    return replace(camera, size=size)


def _is_same_view(field: Sequence[float], other: Sequence[float]) -> bool:
    widths = ([math.tan(math.radians(angle / 2)) for angle in f] for f in (field, other))
    return all(abs(a / b - 1) <= _SAME_VIEW for a, b in zip(*widths, strict=True))


def _in_words(field: Sequence[float]) -> str:
    return f"{field[0]:.0f}° across and {field[1]:.0f}° down"


def _exif_focal_length(image: Source) -> float:
    """Return the focal length in pixels that an uncropped photo's EXIF data gives, or 0."""
    if isinstance(image, PictureFile):
        with suppress(UserError, TypeError, ValueError), image.opened() as picture:
            details = picture.getexif().get_ifd(ExifTags.IFD.Exif) if "exif" in picture.info else {}
            millimetres = float(details.get(ExifTags.Base.FocalLengthIn35mmFilm, 0))
            return millimetres * math.hypot(*image.size) / _FILM_DIAGONAL
    return 0.0
