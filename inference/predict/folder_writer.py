"""Predicting one image or video after another, and writing all their files."""

import logging
import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from unite.data.geometry.camera import given_camera
from unite.data.sources import source_at
from unite.data.sources.inputs import read_input
from unite.data.sources.video import Video
from unite.inference.predict.images import predict_image
from unite.inference.predict.inputs import is_video
from unite.inference.predict.output_folder import prediction_files
from unite.inference.predict.point_cloud import has_cloud_axes, write_cloud
from unite.inference.predict.video import VideoWriter
from unite.inference.predict.written_files import PREVIEWS, Journal, Origin, digest_of
from unite.inference.trained import Trained
from unite.tasks import Task
from unite.tasks.overlays import overlay, photo_tile
from unite.tasks.sheet import draw_sheet, with_legend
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
    """Predicts for one input at a time, and writes the requested formats into a folder."""

    def __init__(
        self, trained: Trained, journal: Journal, formats: Collection[str], frames: bool
    ) -> None:
        self._trained, self._tasks, self._journal = trained, trained.tasks, journal
        self._out = out = journal.folder
        self._frames = frames or bool({*formats} - {"overlay"})
        self._advise = not trained.cfg.INPUT_SHORT_SIDE
        self._as_png = "png" in formats
        self._kept: dict[Path, None] = {}  # the files of polygons that the user corrected
        self._suffixes = {n: ".png" if self._as_png else t.suffix for n, t in trained.tasks.items()}
        self._camera, self._polygons = None, {}
        self._derives_normals = False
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
                self._derives_normals = not has_cloud_axes(self._tasks, trained.normal_axes)
                if self._derives_normals:
                    log.info(
                        "The clouds' normals come from the depth: the model's have other axes."
                    )
                continue
            from unite.inference.predict.polygons import POLYGON_FORMATS

            if not (classes := trained.task_class_names):
                raise UserError(f"--format {form} needs a segmentation, which this model lacks.")
            for name, names in classes.items():
                place = out / form / name if len(classes) > 1 else out / form
                self._polygons[form, name] = POLYGON_FORMATS[form](place, names, journal)

    def _pictures(self, form: str) -> dict[str, str]:
        if form == "overlay":
            return {f"overlay/{name}": ".jpg" for name in self._tasks}
        if form == "confidence" and not self._trained.task_class_names:
            raise UserError("--format confidence needs a segmentation, which this model lacks.")
        names = self._trained.task_class_names if form == "confidence" else ()
        return {f"confidence/{name}": ".png" for name in names}

    def files(self, source: Path, origin: Origin) -> list[Path]:
        """Return the files that predicting for `source` might replace, but for the polygons."""
        files = list(self._videos(origin).values()) if is_video(source) else []
        for name in self._names(source, origin):
            files += prediction_files(self._out, name, self._suffixes).values()
            for writer in self._polygons.values():
                if not writer.is_corrected(name):
                    files += _copies(writer.folder / writer.images, name)
        return files

    def _names(self, source: Path, origin: Origin) -> list[str]:
        """Return an image's name, or the names of those frames of a video that have any file."""
        if not is_video(source):
            return [origin.name]
        if not self._frames:
            return []
        folders = [self._out / key for key in (*self._suffixes, PREVIEWS)]
        folders += [writer.folder / writer.images for writer in self._polygons.values()]
        files = (p for folder in folders for p in (folder / origin.name).glob(f"{'[0-9]' * 6}.*"))
        return sorted({origin.name + path.name[:6] for path in files} | {f"{origin.name}000000"})

    def has_corrections(self, name: str) -> bool:
        """Return whether the user corrected the polygons of this image, or of a video's frame."""
        for writer in self._polygons.values():
            names = [name]
            if name.endswith("/"):
                names = [
                    name + path.stem for path in (writer.folder / writer.images / name).glob("*")
                ]
            if any(map(writer.is_corrected, names)):
                return True
        return False

    def refuse_losses(self, source: Path, origin: Origin, overwrite: bool) -> None:
        """Refuse to change corrections, or without `overwrite` any file but this very prediction.

        Such a file may be a data set's label, since labels are named just as predictions are.
        """
        files = [] if overwrite else self.files(source, origin)
        for name in self._names(source, origin):
            for writer in self._polygons.values():
                writer.refuse_losses(name)
        for path in files:
            if path.exists() and not self._is_current(path, origin):
                why = "unite did not write it as it is"
                if self._journal.wrote(path):
                    why = "is from another model, other settings or another image"
                raise UserError(
                    f"{path} exists, and {why}. Give --out a new folder, or add --overwrite."
                )

    def reuse(self, source: Path, origin: Origin) -> bool:
        """Return whether an input's predictions are all there. Add the polygons that they lack.

        A COCO file is written last, so after a kill it lacks images whose masks are there.
        """
        names = [origin.name]
        if is_video(source):
            videos = [self._journal.origin(path) for path in self._videos(origin).values()]
            lengths = [video.frames if video and video.key == origin.key else 0 for video in videos]
            if not all(lengths):
                return False
            names = [f"{origin.name}{n:06d}" for n in range(lengths[0])] if self._frames else []
        return all(self._reuse_image(name, origin) for name in names)

    def _reuse_image(self, name: str, origin: Origin) -> bool:
        files = prediction_files(self._out, name, self._suffixes)
        if not all(self._is_current(path, origin) for path in files.values()):
            return False
        for (_, task_name), writer in self._polygons.items():
            if writer.is_corrected(name):
                self._kept[writer.file(name)] = None
                continue
            copies = _copies(writer.folder / writer.images, name)
            if not (copy := next((p for p in copies if self._is_current(p, origin)), None)):
                return False
            if not writer.has(name, origin):
                writer.add(
                    name, copy, self._tasks[task_name].read(files[task_name]).numpy(), origin
                )
        return True

    def _is_current(self, path: Path, origin: Origin) -> bool:
        earlier = self._journal.origin(path)
        return earlier is not None and earlier.key == self._origin_of(path, origin).key

    def _origin_of(self, path: Path, origin: Origin) -> Origin:
        """Return the origin of one of an input's files. A point cloud depends on the camera too."""
        if path.suffix != ".ply" or not (camera := self._camera):
            return origin
        lens = camera.fx, camera.fy, camera.cx, camera.cy, camera.size
        return origin._replace(model=digest_of(origin.model, lens))

    def add(self, source: Path, origin: Origin) -> None:
        """Predict for one image or video, and write its files under its origin's name."""
        if is_video(source):
            return self._add_video(source, origin)
        try:
            image = read_input(
                source_at(source), self._trained.cfg.INPUT_STRETCH, self._trained.bands
            )
            rays = self._rays(image, source)
        except UserError as error:
            raise Unreadable(str(error)) from None
        predictions = self._predict(source, image)
        self._write(origin.name, source, origin, image[:3].byte(), predictions, rays)

    def close(self) -> None:
        for writer in self._polygons.values():
            writer.close()
        if self._kept:
            log.warning(
                "Kept %d files that may hold your corrections, such as %s. To have one predicted "
                "again, delete it.",
                *(len(self._kept), next(iter(self._kept))),
            )

    def _videos(self, origin: Origin) -> dict[str, Path]:
        return {task: self._out / task / f"{origin.name[:-1]}.mp4" for task in self._tasks}

    def _add_video(self, source: Path, origin: Origin) -> None:
        """Predict each frame. If the input breaks off, the outputs keep the earlier frames."""
        if self._trained.bands:
            raise Unreadable(f"{source} is a video, which lacks this model's INPUT_BANDS.")
        try:
            video = Video(source)
        except UserError as error:
            raise Unreadable(str(error)) from None
        fault, length = None, 0
        frames, paths = iter(video), self._videos(origin)
        with ExitStack() as files, ExitStack() as stack:
            partials = {task: files.enter_context(replacing(path)) for task, path in paths.items()}
            writers = {
                task: stack.enter_context(closing(VideoWriter(partial, video.rate)))
                for task, partial in partials.items()
            }
            progress = stack.enter_context(closing(Progress(source.name, video.length, "frame")))
            while True:
                try:
                    frame = next(frames)
                    image = read_input(frame, self._trained.cfg.INPUT_STRETCH)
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
                    writers[task_name].write(frame.seconds, np.asarray(picture))
                if self._frames:
                    name = f"{origin.name}{frame.number:06d}"
                    self._write(name, source, origin, image, predictions, rays)
                length += 1
                progress.advance()
            stack.close()  # which finishes the files
            whole = origin._replace(frames=0 if fault else length)
            for task_name, partial in partials.items():
                self._journal.note(paths[task_name], partial, whole)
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
        origin: Origin,
        image: Tensor,
        predictions: Mapping[str, Tensor],
        rays: tuple[np.ndarray, np.ndarray] | None,
    ) -> None:
        files = prediction_files(self._out, name, self._suffixes)
        for task_name, task in self._tasks.items():
            with self._journal.writing(files[task_name], origin) as path:
                (task.write_png if self._as_png else task.write)(predictions[task_name], path)
            if file := files.get(f"overlay/{task_name}"):
                with self._journal.writing(file, origin) as path:
                    _overlaid(task, image, predictions[task_name]).save(path, quality=90)
            if file := files.get(f"confidence/{task_name}"):
                levels = (255 * predictions[f"{task_name}_confidence"]).round().byte().numpy()
                with self._journal.writing(file, origin) as path:
                    Image.fromarray(levels).save(path)
        with self._journal.writing(files[PREVIEWS], origin) as path:
            draw_sheet(self._tasks, [image], [predictions], height=360).save(path)
        if rays:
            with self._journal.writing(files["ply"], self._origin_of(files["ply"], origin)) as path:
                write_cloud(path, self._tasks, image, predictions, rays, self._derives_normals)
        for (_, task_name), polygons in self._polygons.items():
            if polygons.is_corrected(name):
                self._kept[polygons.file(name)] = None
                continue
            copy = self._copy(source, origin, image, polygons.folder / polygons.images / name)
            mask = self._tasks[task_name].as_array(predictions[task_name])
            polygons.add(name, copy, mask, origin)

    def _copy(self, source: Path, origin: Origin, image: Tensor, stem: Path) -> Path:
        """Save the image for an annotation tool, unchanged if every tool would show it alike."""
        suffix = source.suffix.lower()
        plain = suffix in _PLAIN and source_at(source).header[1:3] == (1, False)
        suffix = suffix if plain else ".png" if self._trained.cfg.INPUT_STRETCH else ".jpg"
        with self._journal.writing(copy := stem.with_name(stem.name + suffix), origin) as path:
            if plain:
                shutil.copyfile(source, path)
            else:
                photo_tile(image).save(path, quality=95)
        for other in _copies(stem.parent, stem.name):
            if other != copy and self._journal.origin(other):  # of an image that had this name
                other.unlink()
        return copy


def _copies(folder: Path, name: str) -> list[Path]:
    """Return the paths that an image's copy for an annotation tool may have."""
    return [folder / f"{name}{suffix}" for suffix in _PLAIN]


def _overlaid(task: Task, image: Tensor, prediction: Tensor) -> Image.Image:
    return with_legend(overlay(task, image, prediction), task.legend(prediction))
