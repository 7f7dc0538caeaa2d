"""Predicting one image or video after another, and writing all their files."""

import logging
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from unite.data.camera import given_camera
from unite.data.photos import read_header
from unite.inference.predict.images import predict_image, read_input
from unite.inference.predict.output_folder import prediction_files
from unite.inference.predict.point_cloud import write_cloud
from unite.inference.predict.video import VIDEO_SUFFIXES, Video, VideoWriter
from unite.inference.predict.written_files import PREVIEWS, note_written
from unite.inference.trained import Trained
from unite.tasks import Task
from unite.tasks.sheet import draw_sheet, overlay, photo_tile, with_legend
from unite.utils.atomic import replacing
from unite.utils.errors import UserError, unknown
from unite.utils.progress import Progress

log = logging.getLogger("unite")

FORMATS = ("png", "overlay", "confidence", "coco", "labelme", "ply")

_PLAIN = (".jpg", ".jpeg", ".png")
_LARGE = 4_000_000  # pixels


class Unreadable(UserError):
    """An input's fault, after which the others are still predicted."""


class FolderWriter:
    def __init__(self, trained: Trained, out: Path, formats: Collection[str], frames: bool) -> None:
        self._trained, self._tasks, self._out = trained, trained.tasks, out
        self._frames, self._advise = (
            frames or bool({*formats} - {"overlay"}),
            not trained.cfg.INPUT_SHORT_SIDE,
        )
        self._as_png, self._written = "png" in formats, list[Path]()
        self._suffixes = {n: ".png" if self._as_png else t.suffix for n, t in trained.tasks.items()}
        self._camera, self._polygons, self._added = None, {}, False
        for form in formats:
            if form not in FORMATS:
                raise unknown("--format", form, FORMATS)
            if form in ("png", "overlay", "confidence"):
                self._suffixes |= self._pictures(form)
                continue
            if form == "ply":
                self._camera, self._suffixes["ply"] = given_camera(trained.cfg.CAMERA), ".ply"
                if not (self._camera and any(task.makes_points for task in self._tasks.values())):
                    raise UserError(
                        "--format ply needs a model with a depth task, and the camera: add "
                        "--set CAMERA=camera.json, or --set 'CAMERA=[fx, fy, cx, cy]'."
                    )
                continue
            from unite.inference.predict.polygons import POLYGON_FORMATS

            if not (classes := trained.task_class_names):
                raise UserError(f"--format {form} needs a segmentation, which this model lacks.")
            for name, names in classes.items():
                place = out / form / name if len(classes) > 1 else out / form
                self._polygons[form, name] = POLYGON_FORMATS[form](place, names)

    def _pictures(self, form: str) -> dict[str, str]:
        if form == "overlay":
            return {f"overlay/{name}": ".jpg" for name in self._tasks}
        if form == "confidence" and not self._trained.task_class_names:
            raise UserError("--format confidence needs a segmentation, which this model lacks.")
        names = self._trained.task_class_names if form == "confidence" else ()
        return {f"confidence/{name}": ".png" for name in names}

    def files(self, source: Path, name: str) -> list[Path]:
        """What it would write, or might."""
        if source.suffix.lower() in VIDEO_SUFFIXES:
            keys = [*self._suffixes, PREVIEWS] * self._frames
            folders = [
                *(self._out / key for key in keys),
                *(own.folder / own.images for own in self._polygons.values()),
            ]
            frames = [
                path for folder in folders for path in (folder / name).glob(f"{'[0-9]' * 6}.*")
            ]
            return [*self._videos(name).values(), *frames, *self._listings()]
        polygons = self._listings()
        for own in self._polygons.values():
            polygons += [
                *own.files(name),
                *(own.folder / own.images / f"{name}{end}" for end in _PLAIN),
            ]
        return [*prediction_files(self._out, name, self._suffixes).values(), *polygons]

    def _listings(self) -> list[Path]:
        return [path for own in self._polygons.values() for path in own.listings()]

    def add(self, source: Path, name: str) -> None:
        if source.suffix.lower() in VIDEO_SUFFIXES:
            return self._add_video(source, name)
        try:
            image = read_input(source, self._trained.cfg.INPUT_STRETCH)
            rays = self._rays(image, source)
        except UserError as error:
            raise Unreadable(str(error)) from None
        self._write(name, source, image, self._predict(source, image), rays)

    def close(self) -> None:
        for own in self._polygons.values() if self._added else ():
            own.close()
        note_written(self._out, self._written)

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        with replacing(path) as partial:
            yield partial
        self._written.append(path)

    def _videos(self, name: str) -> dict[str, Path]:
        return {task: self._out / task / f"{name}.mp4" for task in self._tasks}

    def _add_video(self, source: Path, name: str) -> None:
        """If it breaks off, the videos keep the frames before that."""
        try:
            video = Video(source)
        except UserError as error:
            raise Unreadable(str(error)) from None
        fault, frames = None, enumerate(video)
        with ExitStack() as stack:
            writers = {
                task: stack.enter_context(
                    closing(VideoWriter(stack.enter_context(self._replacing(path)), video.rate))
                )
                for task, path in self._videos(name).items()
            }
            progress = stack.enter_context(closing(Progress(source.name, video.length, "frame")))
            while True:
                try:
                    number, (seconds, pixels) = next(frames)
                    image = read_input(pixels, self._trained.cfg.INPUT_STRETCH)
                    rays = self._rays(image, source)
                except StopIteration:
                    break
                except UserError as error:
                    fault = Unreadable(str(error))
                    if not progress.done:
                        raise fault from None
                    break
                found = self._predict(source, image)
                for own, task in self._tasks.items():
                    writers[own].write(seconds, np.asarray(_overlaid(task, image, found[own])))
                if self._frames:
                    self._write(f"{name}/{number:06d}", source, image, found, rays)
                progress.advance()
        if fault:
            raise fault

    def _rays(self, image: Tensor, source: Path) -> tuple[np.ndarray, np.ndarray] | None:
        return self._camera.rays((image.shape[1], image.shape[2]), source) if self._camera else None

    def _predict(self, source: Path, image: Tensor) -> dict[str, Tensor]:
        if self._advise and image[0].numel() > _LARGE and not self._trained.cfg.TRAIN.TILES:
            self._advise = False
            log.warning(
                "%s is predicted at its full size. If the training images were smaller, it is "
                "faster and better to add --set INPUT_SHORT_SIDE=N, with their shorter side.",
                source.name,
            )
        own, sure = self._trained, any(key.startswith("confidence/") for key in self._suffixes)
        return predict_image(own.predictor, self._tasks, image, own.device, sure)

    def _write(
        self,
        name: str,
        source: Path,
        image: Tensor,
        found: Mapping[str, Tensor],
        rays: tuple[np.ndarray, np.ndarray] | None,
    ) -> None:
        files = prediction_files(self._out, name, self._suffixes)
        for own, task in self._tasks.items():
            with self._replacing(files[own]) as path:
                (task.write_png if self._as_png else task.write)(found[own], path)
            if file := files.get(f"overlay/{own}"):
                with self._replacing(file) as path:
                    _overlaid(task, image, found[own]).save(path, quality=90)
            if file := files.get(f"confidence/{own}"):
                levels = (255 * found[f"{own}_confidence"]).round().byte().numpy()
                with self._replacing(file) as path:
                    Image.fromarray(levels).save(path)
        with self._replacing(files[PREVIEWS]) as path:
            draw_sheet(self._tasks, [image], [found], height=360).save(path)
        if rays:
            with self._replacing(files["ply"]) as path:
                write_cloud(path, self._tasks, image, found, rays)
        for (_, own), polygons in self._polygons.items():
            copy = self._copy(source, image, polygons.folder / polygons.images / name)
            polygons.add(name, copy, self._tasks[own].as_array(found[own]))
            self._added = True

    def _copy(self, source: Path, image: Tensor, stem: Path) -> Path:
        """For the annotation tool. It is the file itself if every tool would show that alike."""
        suffix = source.suffix.lower()
        plain = suffix in _PLAIN and read_header(source)[1:] == (1, False)
        suffix = suffix if plain else ".png" if self._trained.cfg.INPUT_STRETCH else ".jpg"
        with self._replacing(copy := stem.with_name(stem.name + suffix)) as path:
            if plain:
                shutil.copyfile(source, path)
            else:
                photo_tile(image).save(path, quality=95)
        return copy


def _overlaid(task: Task, image: Tensor, prediction: Tensor) -> Image.Image:
    return with_legend(overlay(task, image, prediction), task.legend(prediction))
