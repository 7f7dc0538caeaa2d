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
    """One input cannot be read. The remaining inputs are still predicted."""


class FolderWriter:
    """Predicts for one input at a time, and writes the requested formats into `out`."""

    def __init__(self, trained: Trained, out: Path, formats: Collection[str], frames: bool) -> None:
        self._trained, self._tasks, self._out = trained, trained.tasks, out
        self._frames = frames or bool({*formats} - {"overlay"})
        self._advise = not trained.cfg.INPUT_SHORT_SIDE
        self._as_png = "png" in formats
        self._written: list[Path] = []
        self._suffixes = {n: ".png" if self._as_png else t.suffix for n, t in trained.tasks.items()}
        self._camera, self._polygons, self._added = None, {}, False
        for form in formats:
            if form not in FORMATS:
                raise unknown("--format", form, FORMATS)
            if form in ("png", "overlay", "confidence"):
                self._suffixes |= self._pictures(form)
                continue
            if form == "ply":
                self._camera = given_camera(trained.cfg.CAMERA)
                self._suffixes["ply"] = ".ply"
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
        """Return every file that predicting for `source` might write."""
        if source.suffix.lower() in VIDEO_SUFFIXES:
            keys = [*self._suffixes, PREVIEWS] if self._frames else []
            folders = [
                *(self._out / key for key in keys),
                *(writer.folder / writer.images for writer in self._polygons.values()),
            ]
            frames = [
                path for folder in folders for path in (folder / name).glob(f"{'[0-9]' * 6}.*")
            ]
            return [*self._videos(name).values(), *frames, *self._listings()]
        polygons = self._listings()
        for writer in self._polygons.values():
            polygons += [
                *writer.files(name),
                *(writer.folder / writer.images / f"{name}{end}" for end in _PLAIN),
            ]
        return [*prediction_files(self._out, name, self._suffixes).values(), *polygons]

    def _listings(self) -> list[Path]:
        return [path for writer in self._polygons.values() for path in writer.listings()]

    def add(self, source: Path, name: str) -> None:
        """Predict for one image or video, and write its files under `name`."""
        if source.suffix.lower() in VIDEO_SUFFIXES:
            return self._add_video(source, name)
        try:
            image = read_input(source, self._trained.cfg.INPUT_STRETCH)
            rays = self._rays(image, source)
        except UserError as error:
            raise Unreadable(str(error)) from None
        self._write(name, source, image, self._predict(source, image), rays)

    def close(self) -> None:
        if self._added:
            for writer in self._polygons.values():
                writer.close()
        note_written(self._out, self._written)

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        with replacing(path) as partial:
            yield partial
        self._written.append(path)

    def _videos(self, name: str) -> dict[str, Path]:
        return {task: self._out / task / f"{name}.mp4" for task in self._tasks}

    def _add_video(self, source: Path, name: str) -> None:
        """Predict each frame. If the input breaks off, the outputs keep the earlier frames."""
        try:
            video = Video(source)
        except UserError as error:
            raise Unreadable(str(error)) from None
        fault = None
        frames = enumerate(video)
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
                predictions = self._predict(source, image)
                for task_name, task in self._tasks.items():
                    picture = _overlaid(task, image, predictions[task_name])
                    writers[task_name].write(seconds, np.asarray(picture))
                if self._frames:
                    self._write(f"{name}/{number:06d}", source, image, predictions, rays)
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
        trained = self._trained
        confidence = any(key.startswith("confidence/") for key in self._suffixes)
        return predict_image(trained.predictor, self._tasks, image, trained.device, confidence)

    def _write(
        self,
        name: str,
        source: Path,
        image: Tensor,
        predictions: Mapping[str, Tensor],
        rays: tuple[np.ndarray, np.ndarray] | None,
    ) -> None:
        files = prediction_files(self._out, name, self._suffixes)
        for task_name, task in self._tasks.items():
            with self._replacing(files[task_name]) as path:
                (task.write_png if self._as_png else task.write)(predictions[task_name], path)
            if file := files.get(f"overlay/{task_name}"):
                with self._replacing(file) as path:
                    _overlaid(task, image, predictions[task_name]).save(path, quality=90)
            if file := files.get(f"confidence/{task_name}"):
                levels = (255 * predictions[f"{task_name}_confidence"]).round().byte().numpy()
                with self._replacing(file) as path:
                    Image.fromarray(levels).save(path)
        with self._replacing(files[PREVIEWS]) as path:
            draw_sheet(self._tasks, [image], [predictions], height=360).save(path)
        if rays:
            with self._replacing(files["ply"]) as path:
                write_cloud(path, self._tasks, image, predictions, rays)
        for (_, task_name), polygons in self._polygons.items():
            copy = self._copy(source, image, polygons.folder / polygons.images / name)
            polygons.add(name, copy, self._tasks[task_name].as_array(predictions[task_name]))
            self._added = True

    def _copy(self, source: Path, image: Tensor, stem: Path) -> Path:
        """Save the image for an annotation tool, unchanged if every tool would show it alike."""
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
