"""Reading, predicting and writing, all at the same time.

One thread reads the next image, one or two run the network, and each writer has a thread.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unite.data.sources import FileSource, Source
from unite.data.sources.inputs import InputReader, read_photo
from unite.data.sources.video import Video
from unite.inference.predict.flags import Flag, flags_of
from unite.inference.predict.images import predict_image, take_objects
from unite.inference.predict.journal import Origin
from unite.inference.predict.output_folder import OutputFolder, frame_name
from unite.inference.predict.parts import Parts, PredictedRaster, is_in_parts
from unite.inference.predict.threads import Threads, read_ahead
from unite.inference.scale import Scale, is_mosaic, predictor_for, raster_scale
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage, Writer
from unite.inference.writers.overlay import video_frame
from unite.inference.writers.video import VideoWriter
from unite.utils.atomic import replacing
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import Progress, track
from unite.utils.slots import Slot

_LARGE = 4_000_000  # pixels


class _Job(NamedTuple):
    """A job is an image that has been read, with the writers that wait for it."""

    name: str
    source: Any
    origin: Origin
    pixels: Tensor
    writers: Sequence[Writer]
    valid: Tensor | None
    scale: Scale | None  # None for a photo


class _LargeJob(NamedTuple):
    """This job is a raster that is read and predicted in parts."""

    source: FileSource
    origin: Origin
    writers: Sequence[Writer]
    scale: Scale


class Pipeline:
    """Predicts for images and videos. It notes those that were done, unreadable or unfamiliar."""

    def __init__(self, trained: Trained, folder: OutputFolder, slot: Slot) -> None:
        self._trained, self._folder, self._slot = trained, folder, slot
        self.n_done = 0
        self.unreadable: list[FileSource] = []
        self.flags: list[Flag] = []

    def add_images(self, origins: Mapping[FileSource, Origin]) -> None:
        jobs: Any
        for kind, jobs in groupby(read_ahead(self._read_images(origins)), type):
            if kind is _LargeJob:
                for job in jobs:
                    self._add_raster(job)
                continue
            with closing(Threads()) as threads:
                for job, image in self._predicted(jobs):
                    threads.submit(self._writing(job, image))

    def _add_raster(self, job: _LargeJob) -> None:
        """Predict the parts that are missing, and then let the writers read them all."""
        try:
            parts = self._parts(job)
            for doubt in parts.reader.doubts():
                log.warning("%s: %s.", job.source, doubt)
            parts.predict(self._slot.alone())
        except UserError as error:
            return self._skip(job.source, error)
        log.info("Writing the files of %s.", job.source)
        image: PredictedImage = PredictedRaster(job.origin.name, parts)
        self.flags += flags_of(job.source, image.familiarity)
        whole = image
        if any(writer.needs_whole(job.source) for writer in job.writers):
            whole = image.shrunk(max(image.size))
        with closing(Threads()) as threads:
            for writer in job.writers:
                given = whole if writer.needs_whole(job.source) else image
                threads.submit({writer: partial(self._folder.write, writer, given, job.origin)})
        self._folder.delete_parts(job.origin.name)

    def add_parts(self, source: FileSource, origin: Origin) -> None:
        """Predict this slot's share of a large raster. `add_images` then finds those parts done."""
        with suppress(UserError):  # which `add_images` reports
            writers = self._folder.writers_due(origin.name, source, origin)
            scale = raster_scale(self._trained, source) if writers else None
            if scale and is_in_parts(source, scale):
                self._parts(_LargeJob(source, origin, writers, scale)).predict(self._slot)

    def _parts(self, job: _LargeJob) -> Parts:
        for writer in job.writers:
            writer.check(job.source)
        model, confidence = self._trained, self._folder.needs_confidence
        reader = InputReader(job.source, model.cfg.INPUT_STRETCH, model.bands)
        folder = self._folder.parts_folder(job.origin.name)
        return Parts(folder, job.origin, model, reader, job.scale, confidence)

    def add_video(self, source: FileSource, origin: Origin) -> None:
        """Predict each frame. If the video breaks off, the outputs keep the earlier frames."""
        if self._folder.has_video(source, origin):
            self.n_done += 1
            return
        try:
            if self._trained.bands:
                raise UserError(f"{source} is a video, which lacks this model's INPUT_BANDS.")
            video = Video(source.file)
        except UserError as error:
            return self._skip(source, error)
        jobs = read_ahead(self._read_frames(video, source, origin))
        if first := next(jobs, None):
            self._write_video(chain([first], jobs), video, source, origin)

    def _write_video(
        self, jobs: Iterable[_Job], video: Video, source: FileSource, origin: Origin
    ) -> None:
        files, length = self._folder.video_files(origin), 0
        with ExitStack() as appearing, ExitStack() as writing:
            partials, writers = {}, {}
            for task, file in files.items():
                partials[task] = appearing.enter_context(replacing(self._folder.path / file))
                writer = VideoWriter(partials[task], video.rate)
                writers[task] = writing.enter_context(closing(writer))

            def add_frame(task: str, image: PredictedImage, seconds: float) -> None:
                picture = video_frame(self._trained.tasks[task], image)
                writers[task].write(seconds, np.asarray(picture))

            threads = writing.enter_context(closing(Threads()))
            for job, image in self._predicted(jobs):
                length += 1
                frames = {t: partial(add_frame, t, image, job.source.seconds) for t in files}
                threads.submit(self._writing(job, image) | frames)
            writing.close()  # which finishes the files
            whole = origin._replace(frames=0 if source in self.unreadable else length)
            for task, file in files.items():
                self._folder.journal.note(file, partials[task], whole)

    def _read_images(self, origins: Mapping[FileSource, Origin]) -> Iterator[_Job | _LargeJob]:
        label = "predicting" if self._slot.size == 1 else f"slot {self._slot.rank}, predicting"
        for source, origin in track(list(origins.items()), label, "image"):
            if not (writers := self._folder.writers_due(origin.name, source, origin)):
                self._folder.delete_parts(origin.name)  # which a kill may have left
                self.n_done += 1
                continue
            try:
                scale = raster_scale(self._trained, source)
                if scale and is_in_parts(source, scale):
                    yield _LargeJob(source, origin, writers, scale)
                else:
                    yield self._read(origin.name, source, origin, writers, scale)
            except UserError as error:
                self._skip(source, error)

    def _read_frames(self, video: Video, source: FileSource, origin: Origin) -> Iterator[_Job]:
        has_scale = self._trained.cfg.INPUT_SCALE != "auto"  # a frame is never a mosaic
        with closing(Progress(source.file.name, video.length, "frame")) as progress:
            try:
                for frame in video:
                    name = frame_name(origin.name, frame.number)
                    writers = self._folder.writers_due(name, frame, origin)
                    scale = raster_scale(self._trained, frame) if has_scale else None
                    yield self._read(name, frame, origin, writers, scale)
                    progress.advance()
            except UserError as error:
                self._skip(source, error)

    def _read(
        self,
        name: str,
        source: Source,
        origin: Origin,
        writers: Sequence[Writer],
        scale: Scale | None = None,
    ) -> _Job:
        model, as_mosaic = self._trained, is_mosaic(self._trained, source, scale)
        image = read_photo(source, model.cfg.INPUT_STRETCH, model.bands, is_mosaic=as_mosaic)
        for writer in writers:
            writer.check(source)
        valid = None if image.valid.all() else torch.tensor(image.valid)
        return _Job(name, source, origin, image.tensor(), writers, valid, scale)

    def _skip(self, source: FileSource, error: UserError) -> None:
        log.error("Skipped: %s", error)
        self.unreadable.append(source)

    def _predicted(self, jobs: Iterable[_Job]) -> Iterator[tuple[_Job, PredictedImage]]:
        """Yield the predictions in order. A CPU makes two at a time, on half of its threads each.

        Torch's threads wait for each other in every layer, so a writer would hold them all up.
        """
        model, n_threads = self._trained, torch.get_num_threads()
        # Only unite's own layers are known to keep no state between calls.
        is_own = not (model.record.get("plugins") or "probe" in model.record)
        has_room = model.cfg.INPUT_SHORT_SIDE and model.device.type == "cpu" and n_threads > 1
        first_two = deque(islice(jobs := iter(jobs), 2))
        n_small = sum(job.pixels[0].numel() <= _LARGE for job in first_two)
        jobs = chain((first_two.popleft() for _ in range(len(first_two))), jobs)  # which frees them
        if not (is_own and has_room and n_small == 2):
            yield from ((job, self._predict(job)) for job in jobs)
            return
        running: deque[tuple[_Job, Future[PredictedImage]]] = deque()
        try:
            with ThreadPoolExecutor(2, "", torch.set_num_threads, (n_threads // 2,)) as pool:
                for job in jobs:
                    running.append((job, pool.submit(self._predict, job)))
                    if len(running) > 2:
                        oldest, future = running.popleft()
                        yield oldest, future.result()
                yield from ((job, future.result()) for job, future in running)
        finally:
            torch.set_num_threads(n_threads)

    def _predict(self, job: _Job) -> PredictedImage:
        self._slot.check_others()
        model, confidence = self._trained, any(writer.needs_confidence for writer in job.writers)
        if job.pixels[0].numel() <= _LARGE:  # for a larger image, it raises the peak by a fifth
            reuse_freed_memory(model.device.type)
        predictor = predictor_for(model, job.source.size, job.scale).summarising()
        outputs = predict_image(
            predictor, model.tasks, job.pixels, model.device, confidence, job.valid
        )
        rgb, objects = job.pixels[:3].byte(), take_objects(outputs, model.tasks)
        familiarity = model.training_features.judge_seen(predictor)
        self.flags.extend(flags_of(job.source, familiarity))
        return PredictedImage(
            job.name, job.source, rgb, outputs, job.valid, objects, familiarity, job.scale
        )

    def _writing(self, job: _Job, image: PredictedImage) -> dict[object, Callable[[], None]]:
        return {w: partial(self._folder.write, w, image, job.origin) for w in job.writers}
