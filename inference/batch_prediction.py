"""Predicting for files of images and videos, into a folder."""

import logging
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from torch import Tensor

from unite.data.camera import given_camera
from unite.data.photos import read_header
from unite.inference.images import predict_image, read_input
from unite.inference.output_folder import PREVIEWS, find_images, name_predictions, prediction_files
from unite.inference.point_cloud import write_cloud
from unite.inference.trained import Trained
from unite.inference.video import VIDEO_SUFFIXES, Video, VideoWriter
from unite.tasks.sheet import draw_sheet, overlay, photo_tile, with_legend
from unite.utils.errors import UserError, unknown
from unite.utils.progress import Progress, track
from unite.utils.whole_files import replacing

log = logging.getLogger("unite")

FORMATS = ("coco", "labelme", "ply")

_LARGE = 4_000_000  # pixels


class _Unreadable(UserError):
    """An input's fault, after which the others are still predicted."""


def predict_files(
    trained: Trained,
    inputs: Sequence[Path],
    out: Path,
    overwrite: bool = False,
    formats: Collection[str] = (),
    frames: bool = False,
) -> list[Path]:
    """Returns the inputs. Those that cannot be read are logged, and raise an error at the end."""
    if not inputs or out.is_file():
        raise UserError(f"Give images, and a folder for --out. It is {out}.")
    sources = find_images(inputs, out, [*trained.tasks, *formats])
    if trained.cfg.NORMAL_PROTOCOL != "geometric":
        log.warning("This model's normals follow the nddr protocol: they are not true directions.")
    folder, unreadable = _Folder(trained, out, formats, frames), []
    named = list(zip(sources, name_predictions(sources), strict=True))
    # A data set's own labels are named just as predictions are.
    files = (path for source, name in named for path in folder.files(source, name))
    if not overwrite and (taken := next(filter(Path.exists, files), None)):
        raise UserError(f"{taken} exists. Give --out a new folder, or add --overwrite.")
    with closing(folder):
        for source, name in track(named, "predicting", "file"):
            try:
                folder.add(source, name)
            except _Unreadable as error:
                log.error("Skipped: %s", error)
                unreadable.append(source)
    if unreadable:
        raise UserError(
            f"{len(unreadable)} of {len(sources)} images could not be read, such as "
            f"{unreadable[0]}. Mend them, and predict them alone.",
            [source for source in sources if source not in unreadable],
        )
    return sources


class _Folder:
    def __init__(self, trained: Trained, out: Path, formats: Collection[str], frames: bool) -> None:
        self._trained, self._tasks, self._out = trained, trained.tasks, out
        self._frames, self._advise = frames or bool(formats), not trained.predictor.short_side
        self._suffixes = {name: task.suffix for name, task in trained.tasks.items()}
        self._camera, self._polygons, self._added = None, {}, False
        for form in formats:
            if form not in FORMATS:
                raise unknown("--format", form, FORMATS)
            if form == "ply":
                self._camera, self._suffixes["ply"] = given_camera(trained.cfg.CAMERA), ".ply"
                if not (self._camera and any(task.makes_points for task in self._tasks.values())):
                    raise UserError(
                        "--format ply needs a model with a depth task, and the camera: add "
                        "--set CAMERA=camera.json, or --set 'CAMERA=[fx, fy, cx, cy]'."
                    )
                continue
            from unite.inference.polygons import POLYGON_FORMATS

            if not (classes := trained.task_class_names):
                raise UserError(f"--format {form} needs a segmentation, which this model lacks.")
            for name, names in classes.items():
                place = out / form / name if len(classes) > 1 else out / form
                self._polygons[form, name] = POLYGON_FORMATS[form](place, names)

    def files(self, source: Path, name: str) -> list[Path]:
        """What it would write, or for a video's frames the first."""
        if source.suffix.lower() in VIDEO_SUFFIXES:
            first = self.files(Path(), f"{name}/{0:06d}") if self._frames else []
            return [*self._videos(name).values(), *first]
        polygons = [path for own in self._polygons.values() for path in own.files(name)]
        return [*prediction_files(self._out, name, self._suffixes).values(), *polygons]

    def add(self, source: Path, name: str) -> None:
        if source.suffix.lower() in VIDEO_SUFFIXES:
            return self._add_video(source, name)
        try:
            image = read_input(source, self._trained.cfg.INPUT_STRETCH)
            rays = self._rays(image, source)
        except UserError as error:
            raise _Unreadable(str(error)) from None
        self._write(name, source, image, self._predict(source, image), rays)

    def close(self) -> None:
        for own in self._polygons.values() if self._added else ():
            own.close()

    def _videos(self, name: str) -> dict[str, Path]:
        return {task: self._out / task / f"{name}.mp4" for task in self._tasks}

    def _add_video(self, source: Path, name: str) -> None:
        """If it breaks off, the videos keep the frames before that."""
        try:
            video = Video(source)
        except UserError as error:
            raise _Unreadable(str(error)) from None
        fault, frames = None, enumerate(video)
        with ExitStack() as stack:
            writers = {
                task: stack.enter_context(
                    closing(VideoWriter(stack.enter_context(replacing(path)), video.rate))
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
                    fault = _Unreadable(str(error))
                    if not progress.done:
                        raise fault from None
                    break
                found = self._predict(source, image)
                for own, task in self._tasks.items():
                    picture = with_legend(overlay(task, image, found[own]), task.legend(found[own]))
                    writers[own].write(seconds, np.asarray(picture))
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
        return predict_image(self._trained.predictor, self._tasks, image, self._trained.device)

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
            with replacing(files[own]) as path:
                task.write(found[own], path)
        with replacing(files[PREVIEWS]) as path:
            draw_sheet(self._tasks, [image], [found], height=360).save(path)
        if rays:
            with replacing(files["ply"]) as path:
                write_cloud(path, self._tasks, image, found, rays)
        for (_, own), polygons in self._polygons.items():
            copy = self._copy(source, image, polygons.folder / polygons.images / name)
            polygons.add(name, copy, self._tasks[own].as_array(found[own]))
            self._added = True

    def _copy(self, source: Path, image: Tensor, stem: Path) -> Path:
        """For the annotation tool. It is the file itself if every tool would show that alike."""
        suffix = source.suffix.lower()
        plain = suffix in (".jpg", ".jpeg", ".png") and read_header(source)[1:] == (1, False)
        suffix = suffix if plain else ".png" if self._trained.cfg.INPUT_STRETCH else ".jpg"
        with replacing(copy := stem.with_name(stem.name + suffix)) as path:
            if plain:
                shutil.copyfile(source, path)
            else:
                photo_tile(image).save(path, quality=95)
        return copy
