"""Reading, predicting and writing, all at the same time.

One thread reads the next image, one or two run the network, and each writer has a thread.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from unite.data.sources import FileSource, Source
from unite.data.sources.inputs import read_input
from unite.data.sources.video import Video
from unite.inference.predict.images import predict_image
from unite.inference.predict.journal import Origin
from unite.inference.predict.output_folder import OutputFolder, frame_name
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage, Writer
from unite.inference.writers.overlay import overlaid
from unite.inference.writers.video import VideoWriter
from unite.utils.atomic import replacing
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import Progress, track

_LARGE = 4_000_000  # pixels
_MOST_WAITING = 1  # images that are predicted and not yet written
T = TypeVar("T")


class _Job(NamedTuple):
    """A job is an image that has been read, with the writers that wait for it."""

    name: str
    source: Any
    origin: Origin
    pixels: Tensor
    writers: Sequence[Writer]


class Pipeline:
    """Predicts for images and videos, and notes those that were done already or cannot be read."""

    def __init__(self, trained: Trained, folder: OutputFolder) -> None:
        self._trained, self._folder = trained, folder
        self._warns_of_size = not (trained.cfg.INPUT_SHORT_SIDE or trained.cfg.TRAIN.TILES)
        self.n_done = 0
        self.unreadable: list[FileSource] = []

    def add_images(self, origins: Mapping[FileSource, Origin]) -> None:
        with closing(_Threads()) as threads:
            for job, image in self._predicted(_read_ahead(self._read_images(origins))):
                threads.submit(self._writing(job, image))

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
        jobs = _read_ahead(self._read_frames(video, source, origin))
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
                writers[task].write(seconds, np.asarray(overlaid(self._trained.tasks[task], image)))

            threads = writing.enter_context(closing(_Threads()))
            for job, image in self._predicted(jobs):
                length += 1
                frames = {t: partial(add_frame, t, image, job.source.seconds) for t in files}
                threads.submit(self._writing(job, image) | frames)
            writing.close()  # which finishes the files
            whole = origin._replace(frames=0 if source in self.unreadable else length)
            for task, file in files.items():
                self._folder.journal.note(file, partials[task], whole)

    def _read_images(self, origins: Mapping[FileSource, Origin]) -> Iterator[_Job]:
        for source, origin in track(list(origins.items()), "predicting", "image"):
            if not (writers := self._folder.writers_due(origin.name, source, origin)):
                self.n_done += 1
                continue
            try:
                yield self._read(origin.name, source, origin, writers)
            except UserError as error:
                self._skip(source, error)

    def _read_frames(self, video: Video, source: FileSource, origin: Origin) -> Iterator[_Job]:
        with closing(Progress(source.file.name, video.length, "frame")) as progress:
            try:
                for frame in video:
                    name = frame_name(origin.name, frame.number)
                    writers = self._folder.writers_due(name, frame, origin)
                    yield self._read(name, frame, origin, writers)
                    progress.advance()
            except UserError as error:
                self._skip(source, error)

    def _read(self, name: str, source: Source, origin: Origin, writers: Sequence[Writer]) -> _Job:
        pixels = read_input(source, self._trained.cfg.INPUT_STRETCH, self._trained.bands)
        for writer in writers:
            writer.check(source)
        if self._warns_of_size and pixels[0].numel() > _LARGE:
            self._warns_of_size = False
            log.warning(
                "%s is predicted at its full size. If the training images were smaller, it is "
                "faster and better to add --set INPUT_SHORT_SIDE=N, with their shorter side.",
                source,
            )
        return _Job(name, source, origin, pixels, writers)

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
        model, confidence = self._trained, any(writer.needs_confidence for writer in job.writers)
        if job.pixels[0].numel() <= _LARGE:  # for a larger image, it raises the peak by a fifth
            reuse_freed_memory(model.device.type)
        outputs = predict_image(model.predictor, model.tasks, job.pixels, model.device, confidence)
        return PredictedImage(job.name, job.source, job.pixels[:3].byte(), outputs)

    def _writing(self, job: _Job, image: PredictedImage) -> dict[object, Callable[[], None]]:
        return {w: partial(self._folder.write, w, image, job.origin) for w in job.writers}


def _read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, while a thread fetches the next one."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


class _Threads:
    """Runs each writer's calls in a thread of its own, and raises their errors in the caller's."""

    def __init__(self) -> None:
        self._threads: dict[object, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._waiting: deque[list[Future[None]]] = deque()

    def submit(self, calls: Mapping[object, Callable[[], None]]) -> None:
        """Start one image's calls, by writer. Wait while the writers are too far behind."""
        self._waiting.append([self._threads[writer].submit(call) for writer, call in calls.items()])
        self._wait_until(_MOST_WAITING)

    def _wait_until(self, n_left: int) -> None:
        while len(self._waiting) > n_left:
            for future in self._waiting.popleft():
                if error := future.exception():
                    self._waiting.clear()  # so that `close` does not raise a later one in its place
                    raise error

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()
        self._wait_until(0)
